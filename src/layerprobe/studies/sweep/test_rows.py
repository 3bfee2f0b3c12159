"""The test rows that a reader gets to see: all of them in a table, and a few in their texts."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from layerprobe.data.targets.targets import Targets
from layerprobe.evidence.task import Task
from layerprobe.results.examples import Example, ExampleRow
from layerprobe.results.outcome import Table
from layerprobe.seeds import generator
from layerprobe.studies.sweep.records import row_texts

_EXAMPLES = 12
_LONGEST_EXAMPLE = 400


def prediction_table(targets: Targets, task: Task, predicted: Mapping[int, np.ndarray]) -> Table:
    """`predicted` holds each layer's task predictions for the test rows."""
    rows = task.test
    columns = {"id": targets.ids[rows].tolist(), "text": row_texts(targets, rows)}
    columns |= {"group": targets.groups[rows].tolist(), "sentence": targets.sentences[rows].tolist()}
    answers = {"gold": task.heads[0, rows]} | {f"layer_{layer}": guess for layer, guess in predicted.items()}
    for name, values in answers.items():
        if task.is_regression:
            columns |= {f"{name}_{output}": values[:, i].tolist() for i, output in enumerate(targets.outputs)}
        else:
            columns[name] = [task.classes[number] for number in values]
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def examples(
    targets: Targets, task: Task, predicted: Mapping[int, np.ndarray], best: int, seed: int
) -> list[Example]:
    """A seeded draw of test texts, two thirds of them with an error at the best layer."""
    if not targets.passages:
        return []
    places = targets.span_owners()[targets.spans[task.test]]
    rows_of = defaultdict(list)
    for row, passage in enumerate(places[:, 0, 0].tolist()):
        rows_of[passage].append(row)
    gold = task.heads[0, task.test]
    wrong = (predicted[best] != gold).reshape(len(gold), -1).any(1)
    drawn = generator(seed, "examples").permutation(list(rows_of)).tolist()
    drawn.sort(key=lambda passage: not 30 <= len(targets.passages[passage].text) <= _LONGEST_EXAMPLE)
    with_errors = [passage for passage in drawn if wrong[rows_of[passage]].any()][: 2 * _EXAMPLES // 3]

    def name(value: np.ndarray) -> str:
        return (
            ", ".join(f"{number:.4g}" for number in value) if task.is_regression else task.classes[int(value)]
        )

    found = []
    for index in list(dict.fromkeys(with_errors + drawn))[:_EXAMPLES]:
        passage, rows = targets.passages[index], rows_of[index]
        is_pair = targets.unit == "text_pair"
        text = row_texts(targets, task.test[rows[:1]])[0] if is_pair else passage.text
        shown = []
        for row in rows:
            start, end = (0, len(text)) if is_pair else passage.spans[places[row, 0, 1]]
            guesses = [name(layer[row]) for layer in predicted.values()]
            shown.append(ExampleRow(start=start, end=end, gold=name(gold[row]), predicted=guesses))
        found.append(Example(text=text, rows=shown))
    return found
