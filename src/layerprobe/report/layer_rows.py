"""Every number measured at each layer, flat, for a CSV file."""

from layerprobe.results.layers import LayerResult
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result

# Present even when null, so that a script can rely on them.
_ALWAYS = {"layer", "score", "control", "selectivity", "margin"}


def layer_rows(result: Result) -> list[dict[str, object]]:
    """One row a layer. A measure with an interval takes three columns: NAME, NAME_low and NAME_high."""
    rows: list[dict[str, object]] = [{} for _ in result.layers]
    for name in LayerResult.model_fields:
        values = [getattr(entry, name) for entry in result.layers]
        if name != "layer" and (name in _ALWAYS or any(isinstance(value, Estimate) for value in values)):
            for row, value in zip(rows, values, strict=True):
                row.update(estimate_columns(name, value))
        elif any(isinstance(value, int | float | str) for value in values):
            for row, value in zip(rows, values, strict=True):
                row[name] = value
    return rows


def estimate_columns(name: str, estimate: Estimate | None) -> dict[str, object]:
    values = (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
