"""Every number measured at each layer, flat, for a CSV file."""

from layerprobe.results.layers import LayerResult
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result

# Present even when null, so that a script can rely on them.
_ALWAYS = ["score", "control", "selectivity", "margin"]
_WITHOUT_INTERVAL = {"dev_score", "compression", "threshold"}


def measures(entry: LayerResult) -> dict[str, Estimate]:
    """What was measured at one layer, by its name in results.json."""
    fields = [*entry, *(entry.detection or ())]
    return {
        name: value if isinstance(value, Estimate) else Estimate(value=value)
        for name, value in fields
        if isinstance(value, Estimate | float)
    }


def layer_rows(result: Result) -> list[dict[str, object]]:
    """One row a layer. A measure with an interval takes three columns: NAME, NAME_low and NAME_high."""
    measured = [measures(entry) for entry in result.layers]
    names = dict.fromkeys([*_ALWAYS, *(name for found in measured for name in found)])
    named = any(entry.name for entry in result.layers)
    rows = []
    for entry, found in zip(result.layers, measured, strict=True):
        row: dict[str, object] = (
            {"layer": entry.layer, "name": entry.name} if named else {"layer": entry.layer}
        )
        for name in names:
            estimate = found.get(name)
            row[name] = estimate and estimate.value
            if name not in _WITHOUT_INTERVAL:
                row |= {f"{name}_low": estimate and estimate.low, f"{name}_high": estimate and estimate.high}
        rows.append(row | {"converged": entry.converged, "steps": entry.steps})
    return rows
