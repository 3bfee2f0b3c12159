"""What the page shows for the site that the reader picks, as data for its script."""

from typing import Any

from layerprobe.report.kit import sites, wording
from layerprobe.report.kit.sections import Section
from layerprobe.results.layers import Example, LayerResult, Slice
from layerprobe.results.result import Result

# A thousand classes make up to a million pairs for each layer: the page keeps those worth reading.
_MATRIX_CLASSES = 20
_LISTED_CONFUSIONS = 200
_MOST_SITES = 200  # a large model has thousands of heads


def sections() -> list[Section]:
    return [Section("picker", lambda result: f"Inside one {sites.noun(result)}", _has_more_than_the_table)]


def _has_more_than_the_table(result: Result) -> bool:
    return bool(
        result.examples or result.trees or any(entry.per_class or entry.slices for entry in result.layers)
    )


def picker_data(result: Result) -> dict[str, Any]:
    offered = sites.at_most(result, _MOST_SITES)
    numbers = {entry.place: number for number, entry in enumerate(result.layers)}
    kept = [numbers[entry.place] for entry in offered]
    return {
        "names": [sites.name(result, entry.place) for entry in offered],
        "best": kept.index(numbers[result.verdict.place]),
        "classes": result.data.classes,
        "metric": wording.METRICS[result.metric],
        "regression": result.metric == "r2",
        "wholeTexts": result.method.unit in ("sentence", "text_pair", "input"),
        "medium": result.method.medium,
        "layers": [
            _classes(entry, result.data.classes) | {"slices": list(map(_slice, entry.slices))}
            for entry in offered
        ],
        "examples": [
            {
                "direction": wording.direction([example.text]),
                "segments": _segments(example, kept),
                "thumbnail": example.thumbnail,
            }
            for example in result.examples
        ],
        "trees": [
            {
                "words": tree.words,
                "gold": tree.gold,
                "predicted": [tree.predicted[number] for number in kept],
                "direction": wording.direction(tree.words),
            }
            for tree in result.trees
        ],
    }


def _classes(entry: LayerResult, classes: list[str]) -> dict[str, Any]:
    counts = {(gold, predicted): rows for gold, predicted, rows in entry.confusions}
    mistakes = sorted(
        (cell for cell in entry.confusions if cell[0] != cell[1] and cell[2]), key=lambda cell: -cell[2]
    )
    taken_for = {classes[gold]: predicted for gold, predicted, _ in reversed(mistakes)}
    scores = sorted(entry.per_class, key=lambda score: -score.support)
    place = {name: index for index, name in enumerate(classes)}
    commonest = scores[:_MATRIX_CLASSES] if counts else []
    shown = [place[score.name] for score in commonest]
    return {
        "scores": [
            [
                place[score.name],
                score.support,
                *(round(value, 3) for value in (score.precision, score.recall, score.f1)),
                taken_for.get(score.name),
            ]
            for score in scores
        ],
        "matrix": [[counts.get((gold, predicted), 0) for predicted in shown] for gold in shown],
        "mistakes": mistakes[:_LISTED_CONFUSIONS],
        "mistakeKinds": len(mistakes),
    }


def _slice(part: Slice) -> dict[str, Any]:
    return {
        "column": part.column,
        "value": part.value,
        "rows": part.rows,
        "score": wording.number(part.score.value),
        "interval": wording.bounds(part.score),
        "control": wording.number(part.control.value) if part.control else None,
        "baseline": None if part.baseline is None else wording.number(part.baseline),
        "belowChance": part.below_chance,
    }


def _segments(example: Example, kept: list[int]) -> list[dict[str, Any]]:
    """Cut the text into stretches, each with the rows on it. Rows that overlap share one stretch.

    The cutting is done here because offsets count code points, which JavaScript's strings do not.
    """
    stretches: list[tuple[int, int, list[dict[str, Any]]]] = [(0, 0, [])]
    for row in sorted(example.rows, key=lambda row: (row.start, -row.end)):
        labels = {"gold": row.gold, "predicted": [row.predicted[number] for number in kept]}
        start, end, rows = stretches[-1]
        if row.start < end:
            stretches[-1] = (start, max(end, row.end), [*rows, labels])
        else:
            stretches += [(end, row.start, []), (row.start, row.end, [labels])]
    stretches.append((stretches[-1][1], len(example.text), []))
    return [
        {"text": example.text[start:end], "rows": rows}
        for start, end, rows in stretches
        if rows or start < end
    ]
