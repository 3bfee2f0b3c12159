"""The rows of erasure.csv: one for each erasure, and one for each of its classes and slices."""

from layerprobe.report.layer_rows import FlatRow, estimate_columns
from layerprobe.results.interventions import ClassDamage, Erasure
from layerprobe.results.result import Result

_VALUES = ("base", "base_accuracy", "p_value", "beats_controls")
_ESTIMATES = (
    *("swap_increase", "swap_control_increase", "swap_accuracy_change", "swap_control_accuracy_change"),
    *("increase", "random_increase", "control_increase"),
    *("accuracy_change", "random_accuracy_change", "control_accuracy_change", "swap_kl", "kl"),
)


def erasure_rows(result: Result) -> list[FlatRow]:
    rows = []
    for entry in result.erasure:
        rows.append(_row(entry, None, None, entry.measured_rows) | _figures(entry))
        for column, parts in [(result.method.label, entry.by_class), *entry.by.items()]:
            rows += [_row(entry, column, part.name, part.rows) | _figures(part) for part in parts]
    return rows


def _row(entry: Erasure, column: str | None, value: str | None, count: int) -> FlatRow:
    return {
        "id": entry.id,
        "method": entry.method,
        "sites": " ".join(place.key for place in entry.places),
        "metric": entry.metric,
        "pairs": entry.pairs,
        "positions": entry.positions,
        "by": column,
        "slice": value,
        "rows": count,
    }


def _figures(record: Erasure | ClassDamage) -> FlatRow:
    """Under their names in results.json. A slice has fewer of them, and some without intervals."""
    figures: FlatRow = {name: getattr(record, name, None) for name in _VALUES}
    for name in _ESTIMATES:
        figures |= estimate_columns(name, getattr(record, name, None))
    return figures
