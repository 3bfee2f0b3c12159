"""Which columns look like two sides of a contrast or like scored answers, and which like the prompt that they share."""

import re
import shlex
from collections.abc import Sequence
from itertools import permutations
from typing import Any

from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.column_names import name_key
from layerprobe.data.readers.table import Table, is_number
from layerprobe.errors import LayerprobeError, listing

_OPPOSITES = {
    "chosen": "rejected",
    "good": "bad",
    "true": "false",
    "right": "wrong",
    "correct": "wrong",
    "positive": "negative",
    "pos": "neg",
    "more": "less",
}
_NEGATIONS = ("not", "non", "un", "in", "dis")
_RIGHT_OR_WRONG = {"0", "1", "0.0", "1.0", "true", "false"}
# The first tier that the table has decides.
_PROMPTS = (
    ("prompt",),
    ("question", "instruction", "query", "input", "context", "prefix", *names.TEXT),
    names.MESSAGES,
)


def contrast_advice(columns: Sequence[str]) -> str:
    """A sentence, with a leading space, that offers --contrast where two names are opposites."""
    for first, second in permutations(columns[:100], 2):
        if _are_opposites(first, second):
            return (
                f" To make two columns the two classes, give `--contrast {shlex.quote(f'{first},{second}')}`."
            )
    return ""


def shared_prompt(table: Table, free: Sequence[str], within: str = "") -> str | None:
    """The one column that is named like a prompt, if any. `within` is the path of a nested field."""
    for tier in _PROMPTS:
        named = table.named(*(name_key(within) + key for key in tier))
        found = [column for column in named if column in free and table.holds_text(column)]
        if len(found) > 1:
            example = ",".join(filter(None, (found[0][len(within) :], table.answers)))
            raise LayerprobeError(
                f"Cannot tell which of {listing(found)} in {table.name} is the prompt. "
                f"Name it, as in `--text {shlex.quote(example)}`, or write none in its place."
            )
        if found:
            return found[0]
    return None


def _are_opposites(first: str, second: str) -> bool:
    """Whether the second name is the first with one word turned round."""
    words, others = (re.findall(r"[^\W_]+", name.lower()) for name in (first, second))
    for at, word in enumerate(words):
        opposites = [_OPPOSITES.get(word), *(negation + word for negation in _NEGATIONS)]
        turned = ("".join([*words[:at], opposite, *words[at + 1 :]]) for opposite in opposites if opposite)
        if "".join(others) in turned:
            return True
    return False


def are_answers(field: str, cells: list[dict[str, Any]], is_named: bool) -> bool:
    """Whether a field's keys are answers and its values their scores, as in TruthfulQA and BIG-bench."""
    scores, keys = {str(score) for cell in cells for score in cell.values()}, set().union(*cells)
    if is_named or re.fullmatch(r"mc\dtargets|targetscores", name_key(field)):
        return all(is_number(score) or score in _RIGHT_OR_WRONG for score in scores)
    # Flags such as {"toxic": 1, "rude": 0} are columns: their keys are names, and recur in every row.
    are_texts = len(keys) > max(len(cells), 2 * max(map(len, cells))) or all(k[-1:] in ".!?" for k in keys)
    return len(scores) == 2 and scores <= _RIGHT_OR_WRONG and (are_texts or field in ("answers", "choices"))
