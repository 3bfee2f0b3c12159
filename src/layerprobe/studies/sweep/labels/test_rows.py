"""The test rows that a reader gets to see: all of them in a table, and a few in their texts."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from layerprobe.data.targets.targets import Targets
from layerprobe.evidence.task import Task
from layerprobe.media.decoders import thumbnail
from layerprobe.results.examples import Example, ExampleRow
from layerprobe.results.outcome import Sheet
from layerprobe.results.provenance import MEDIA
from layerprobe.seeds import generator
from layerprobe.studies.sweep.records import row_texts

_EXAMPLES = 12
_LONGEST_EXAMPLE = 400
_CONTEXT = 60  # characters on each side of a word


def prediction_sheet(
    targets: Targets, task: Task, rows: np.ndarray, groups: np.ndarray, predicted: Mapping[str, np.ndarray]
) -> Sheet:
    """`groups`, and each column of `predicted`, are those of the tested `rows`. The sheet is in the data's order."""
    order = np.argsort(rows)
    rows = rows[order]
    columns = {"id": targets.ids[rows].tolist(), "text": row_texts(targets, rows)}
    columns |= {"group": groups[order].tolist(), "sentence": targets.sentences[rows].tolist()}
    answers = {"gold": task.gold[rows]} | {name: guesses[order] for name, guesses in predicted.items()}
    for name, values in answers.items():
        if task.is_regression:
            columns |= {f"{name}_{output}": values[:, i].tolist() for i, output in enumerate(targets.outputs)}
        else:
            columns[name] = np.array(task.classes, dtype=object)[values].tolist()
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def label_name(task: Task, value: np.ndarray) -> str:
    return ", ".join(f"{number:.4g}" for number in value) if task.is_regression else task.classes[int(value)]


def row_in_context(targets: Targets, owners: np.ndarray, row: int, offset: int) -> tuple[str, int, int]:
    """A stretch of the row's text, and where in it the state was read. `owners` is `targets.span_owners()`."""
    if not targets.passages:
        return f"row {row}" if targets.keys is None else f"{targets.keys[row]} (row {row})", 0, 0
    owner, place = owners[targets.spans_at(offset)[row, 0]]
    passage = targets.passages[owner]
    start, end = passage.spans[place]
    end = min(end, start + _LONGEST_EXAMPLE)
    first, last = max(0, start - _CONTEXT), end + _CONTEXT
    before, after = "…" if first else "", "…" if last < len(passage.text) else ""
    return before + passage.text[first:last] + after, start - first + len(before), end - first + len(before)


def examples(
    targets: Targets,
    task: Task,
    tested: np.ndarray,
    predicted: Mapping[str, np.ndarray],
    best: str,
    seed: int,
) -> list[Example]:
    """A seeded draw of tested texts, two thirds of them with an error at the best site."""
    if not targets.passages:
        return []
    places = targets.span_owners()[targets.spans[tested]]
    rows_of = defaultdict(list)
    for row, passage in enumerate(places[:, 0, 0].tolist()):
        rows_of[passage].append(row)
    gold = task.gold[tested]
    wrong = (predicted[best] != gold).reshape(len(gold), -1).any(1)
    drawn = generator(seed, "examples").permutation(list(rows_of)).tolist()
    if targets.unit not in MEDIA:
        drawn.sort(key=lambda passage: not 30 <= len(targets.passages[passage].text) <= _LONGEST_EXAMPLE)
    with_errors = [passage for passage in drawn if wrong[rows_of[passage]].any()][: 2 * _EXAMPLES // 3]

    found = []
    for index in list(dict.fromkeys(with_errors + drawn))[:_EXAMPLES]:
        passage, rows = targets.passages[index], rows_of[index]
        is_pair = targets.unit == "text_pair"
        text = row_texts(targets, tested[rows[:1]])[0] if is_pair else passage.text
        shown = []
        for row in rows:
            start, end = (0, len(text)) if is_pair else passage.spans[places[row, 0, 1]]
            guesses = [label_name(task, at_site[row]) for at_site in predicted.values()]
            shown.append(
                ExampleRow(start=start, end=end, gold=label_name(task, gold[row]), predicted=guesses)
            )
        found.append(
            Example(text=text, rows=shown, thumbnail=thumbnail(passage.file) if passage.file else None)
        )
    return found
