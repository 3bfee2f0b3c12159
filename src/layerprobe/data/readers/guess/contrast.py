"""Which columns look like two sides of a contrast, and which like the prompt that they share."""

import re
import shlex
from collections.abc import Sequence
from itertools import permutations

from layerprobe.data.readers import column_names as names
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
                f" To make two columns the two classes, give --contrast {shlex.quote(f'{first},{second}')}."
            )
    return ""


def shared_prompt(table: Table, free: Sequence[str]) -> str | None:
    """The one column that is named like a prompt, if any."""
    for tier in _PROMPTS:
        found = [column for column in table.named(*tier) if column in free and _holds_text(table, column)]
        if len(found) > 1:
            raise LayerprobeError(
                f"Cannot tell which of {listing(found)} in {table.name} is the prompt of both texts. "
                f"Name it, as in --text {shlex.quote(found[0])}, or give --text none."
            )
        if found:
            return found[0]
    return None


def _holds_text(table: Table, column: str) -> bool:
    return not all(is_number(str(cell)) for cell in table.sample(column))


def _are_opposites(first: str, second: str) -> bool:
    """Whether the second name is the first with one word turned round."""
    words, others = (re.findall(r"[^\W_]+", name.lower()) for name in (first, second))
    for at, word in enumerate(words):
        opposites = [_OPPOSITES.get(word), *(negation + word for negation in _NEGATIONS)]
        turned = ("".join([*words[:at], opposite, *words[at + 1 :]]) for opposite in opposites if opposite)
        if "".join(others) in turned:
            return True
    return False
