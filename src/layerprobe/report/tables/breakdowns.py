"""Tables that break one run's score down: by fold, by slice, by position and by number of features."""

from collections.abc import Sequence

from layerprobe.errors import listing
from layerprobe.report import sites, wording
from layerprobe.report.tables.cells import Row, filled
from layerprobe.results.layers import LayerResult, Slice
from layerprobe.results.result import Result

_MOST_NAMED_FEATURES = 8


def folds(result: Result) -> list[Row]:
    if result.cross_validation is None:
        return []
    saved = result.cross_validation.saved_fold if result.method.probe_saved else None
    return filled(
        {
            "Fold": str(number + 1),
            sites.heading(result): sites.name(result, fold.place),
            "L2": None if fold.l2 is None else f"{fold.l2:g}",
            "Training rows": fold.train_rows,
            "Test rows": fold.test_rows,
            wording.METRICS[result.metric]: fold.score,
            "Probe": "saved" if number == saved else None,
        }
        for number, fold in enumerate(result.cross_validation.folds)
    )


def slices(result: Result, parts: Sequence[Slice]) -> list[Row]:
    """Values of one --by column."""
    return filled(
        {
            f"By {part.column}": part.value,
            "Rows": part.rows,
            wording.METRICS[result.metric]: part.score,
            "Baseline": part.baseline,
            "Margin": part.margin,
            "Control": part.control,
            "Note": "below chance" if part.below_chance else None,
        }
        for part in parts
    )


def positions(result: Result) -> list[Row]:
    """The score of each layer at each position, for a run with one site in a layer."""
    rows: dict[int, Row] = {layer: {"Layer": str(layer)} for layer in sites.layer_numbers(result)}
    for offset in sites.offsets(result):
        scores = {entry.layer: entry.score for entry in sites.best_by_layer(result, offset)}
        for layer, row in rows.items():
            row[f"Word {sites.offset_name(offset)}"] = scores.get(layer)
    return list(rows.values())


def sparse(result: Result, entry: LayerResult) -> list[Row]:
    """Each k at one site, and then the dense probe."""
    metric = wording.METRICS[result.metric]
    rows: list[Row] = [
        {
            "k": str(probe.k),
            metric: probe.score,
            "Control": probe.control,
            "Random features": probe.random,
            "Chosen features": listing(probe.features, _MOST_NAMED_FEATURES) or None,
        }
        for probe in entry.sparse
    ]
    dense: Row = {"k": "All (dense)", metric: entry.score, "Control": entry.control}
    return filled([*rows, dict.fromkeys(rows[0]) | dense])
