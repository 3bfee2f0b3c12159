"""A patching run in the terminal."""

from rich.console import Group, RenderableType

from layerprobe.report import patch_maps, wording
from layerprobe.report.patch_maps import PatchMap
from layerprobe.report.tables.patching import chosen_cells
from layerprobe.report.terminal.layout import empty_table, plain, spaced, table
from layerprobe.results.result import Result

_COLUMNS_AT_ONCE = 7
_LONGEST_HEADING = 9


def patching_summary(result: Result, full: bool) -> RenderableType:
    """The finding and the whole state's map. `full` adds every other map."""
    summary = patch_maps.summary_of(result)
    groups = wording.counted(result.method.resample_count, "group")
    about = f"\n{result.data.name}: {wording.counted(summary.pairs, 'pair')} in {groups}, each run both ways"
    maps = patch_maps.sentence_maps(result, with_controls=True)
    key = f"{patch_maps.UNIT}, toward the other side. * Best on dev."
    if full and any(heat_map.flagged for heat_map in maps):
        key += " ! Outdoes the whole state."
    return spaced(
        plain(wording.title(result), "bold") + plain(about, "not bold"),
        plain(result.verdict.text),
        *map(plain, result.findings.values()),
        *(_map_table(result, heat_map) for heat_map in (maps if full else maps[:1])),
        plain(key, "dim"),
        table(chosen_cells(result), {"Effect"}),
    )


def _map_table(result: Result, heat_map: PatchMap) -> RenderableType:
    parts: list[RenderableType] = [plain(heat_map.title, "bold")]
    for first in range(0, len(heat_map.columns), _COLUMNS_AT_ONCE):
        columns, drawn = heat_map.columns[first : first + _COLUMNS_AT_ONCE], empty_table()
        drawn.add_column(heat_map.y_label)
        for column in columns:
            words = [_short(text) for text in patch_maps.region_words(result, int(column))]
            drawn.add_column(plain("\n".join([*words[::-1], column])), justify="right", no_wrap=True)
        for row in reversed(heat_map.rows):
            drawn.add_row(row, *(_square(heat_map, (row, column)) for column in columns))
        parts.append(drawn)
    return Group(*parts)


def _short(text: str) -> str:
    """Its end, where the patched token is."""
    text = wording.printable(text)
    return text if len(text) <= _LONGEST_HEADING else f"…{text[1 - _LONGEST_HEADING :]}"


def _square(heat_map: PatchMap, square: tuple[str, str]) -> str:
    marks = ("* " if square in heat_map.outlined else "") + ("! " if square in heat_map.flagged else "")
    return f"{marks}{heat_map.values[square].value:z.2f}"
