"""The tables of a patching run."""

from layerprobe.report import patch_maps
from layerprobe.report.layer_rows import FlatRow, estimate_columns
from layerprobe.report.tables.cells import Row, filled
from layerprobe.results.result import Result

_ESTIMATES = ("effect", "random_effect", "control_effect", "selectivity")


def chosen_cells(result: Result) -> list[Row]:
    """Each method where it is best on dev."""
    return filled(
        {
            "Method": patch_maps.METHODS[chosen.method],
            "Layer": chosen.layer,
            "Head": chosen.index,
            "Position": chosen.position,
            "Effect": chosen.effect,
            "Random": chosen.random_effect,
            "Control": chosen.control_effect,
        }
        for chosen in patch_maps.summary_of(result).chosen
    )


def patching_rows(result: Result) -> list[FlatRow]:
    """One row for each cell and method, for a CSV file."""
    example, rows = patch_maps.summary_of(result).example, []
    for cell in result.patching:
        row: FlatRow = {
            name: getattr(cell, name) for name in ("layer", "site", "index", "position", "method", "pairs")
        }
        for name in _ESTIMATES:
            row |= estimate_columns(name, getattr(cell, name))
        words = {"example_base": example.base[cell.position], "example_source": example.source[cell.position]}
        rows.append(row | {"reliable": cell.reliable, "outdoes_whole": cell.outdoes_whole} | words)
    return rows
