"""The tables of a probe over tokens."""

from collections.abc import Sequence

from layerprobe.report.tables.cells import Row, filled
from layerprobe.results.layers import LengthErrors


def errors_by_length(ranges: Sequence[LengthErrors]) -> list[Row]:
    classes = sorted({name for one in ranges for name in one.by_class})
    return filled(
        {
            "Tokens": str(one.longest) if one.shortest == one.longest else f"{one.shortest} to {one.longest}",
            "Texts": one.rows,
            "Errors": one.errors,
            **{f"Errors on {name}": one.by_class.get(name) for name in classes},
        }
        for one in ranges
    )
