"""Every number measured at each site, flat, for CSV files."""

from layerprobe.results.layers import LayerResult
from layerprobe.results.record import AtSite, Estimate
from layerprobe.results.result import Result

FlatRow = dict[str, object]

# Present even when null, so that a script can rely on them.
_ALWAYS = ["score", "control", "selectivity", "margin"]
_WITHOUT_INTERVAL = {"dev_score", "compression", "threshold"}


def statistics(entry: LayerResult) -> dict[str, Estimate]:
    """What can be compared between sites, by its name in results.json."""
    found = _fields(entry) | entry.measures
    found.pop("threshold", None)  # a setting of one probe, on a scale of its own
    return found


def layer_rows(result: Result) -> list[FlatRow]:
    """One row a site. A measure with an interval takes three columns: NAME, NAME_low and NAME_high."""
    measured = [_fields(entry) for entry in result.layers]
    fields = dict.fromkeys([*_ALWAYS, *(name for found in measured for name in found)])
    further = dict.fromkeys(name for entry in result.layers for name in entry.measures)
    is_named = any(entry.name for entry in result.layers)
    rows = []
    for entry, found in zip(result.layers, measured, strict=True):
        row: FlatRow = {"layer": entry.layer}
        if is_named:
            row["name"] = entry.name
        for name in fields:
            row |= estimate_columns(name, found.get(name))
        row |= {"converged": entry.converged, "steps": entry.steps}
        # Newer columns come last, so that a script which counts columns keeps working.
        row |= {"site": entry.site, "index": entry.index, "offset": entry.offset}
        for name in further:
            row |= estimate_columns(name, entry.measures.get(name))
        rows.append(row)
    return rows


def cross_validation_rows(result: Result) -> list[FlatRow]:
    """What the verdict rests on when each fold is read at its own site, which is no row of `layer_rows`."""
    if result.cross_validation is None:
        return []
    return [
        {"measure": name, "value": estimate.value, "low": estimate.low, "high": estimate.high}
        for name, estimate in statistics(result.judged).items()
    ]


def slice_rows(result: Result) -> list[FlatRow]:
    """One row for each site and each value of a --by column."""
    return [
        _place(entry)
        | {"column": part.column, "value": part.value, "rows": part.rows}
        | estimate_columns("score", part.score)
        | estimate_columns("control", part.control)
        | {"below_chance": part.below_chance, "baseline": part.baseline, "majority": part.majority}
        | estimate_columns("margin", part.margin)
        for entry in result.layers
        for part in entry.slices
    ]


def sparse_rows(result: Result) -> list[FlatRow]:
    """One row for each site and each k."""
    return [
        _place(entry)
        | {"k": probe.k, "dev_score": probe.dev_score}
        | estimate_columns("score", probe.score)
        | estimate_columns("control", probe.control)
        | estimate_columns("random", probe.random)
        | estimate_columns("dense", entry.score)
        | {"features": " ".join(map(str, probe.features))}
        for entry in result.layers
        for probe in entry.sparse
    ]


def _fields(entry: LayerResult) -> dict[str, Estimate]:
    found = {}
    for name, value in [*entry, *(entry.detection or ())]:
        if isinstance(value, Estimate):
            found[name] = value
        elif isinstance(value, float):
            found[name] = Estimate(value=value)
    return found


def _place(entry: AtSite) -> FlatRow:
    return entry.model_dump(include=set(AtSite.model_fields))


def estimate_columns(name: str, estimate: Estimate | float | None) -> FlatRow:
    """NAME, NAME_low and NAME_high."""
    value, low, high = (
        (estimate.value, estimate.low, estimate.high)
        if isinstance(estimate, Estimate)
        else (estimate, None, None)
    )
    if name in _WITHOUT_INTERVAL:
        return {name: value}
    return {name: value, f"{name}_low": low, f"{name}_high": high}
