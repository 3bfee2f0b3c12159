"""Which sheets of a workbook hold the data."""

from layerprobe.data.corpus import Split
from layerprobe.data.readers.guess.header import known_names
from layerprobe.data.readers.split_names import SPLITS
from layerprobe.settings.data import ReadSettings


def data_sheets(tops: dict[str, list[list[str]]], settings: ReadSettings) -> dict[Split | None, str]:
    """The titles to read, given each sheet's first rows. A cover sheet is short and has no header."""
    by_split: dict[Split | None, str] = {}
    for title in tops:
        if split := SPLITS.get(title.strip().lower()):
            by_split.setdefault(split, title)
    if len(by_split) > 1 or not tops:
        return by_split
    for title, rows in tops.items():
        if any(known_names(cells, settings) >= 2 for cells in rows):
            return {None: title}
    return {None: max(tops, key=lambda title: len(tops[title]))}
