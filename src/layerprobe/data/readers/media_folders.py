"""Folders of images or clips: `[split/]class/file`, or any layout with a metadata table."""

import os
from collections.abc import Iterator
from pathlib import Path

from layerprobe.data.corpus import Split, Text
from layerprobe.data.readers.guess.file_format import format_by_name
from layerprobe.data.readers.guess.file_names import is_paperwork
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.split_names import SPLITS, split_of_file
from layerprobe.errors import LayerprobeError, listing
from layerprobe.media.file import MediaFile, medium_of

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.tsv", "metadata.parquet")


def media_sources(folder: Path, reading_log: ReadingLog) -> dict[Split | None, list[Path]] | None:
    """For each split, its metadata table or its folder. None where this is not a folder of images or clips."""
    entries, table = _entries(folder), _metadata_in(folder)
    data = [path for path in entries if path.is_file() and not (is_paperwork(path) or medium_of(path.name))]
    if any(split_of_file(path.name) or (format_by_name(path) and not table) for path in data):
        return None
    holders = [entry for entry in entries if _holds_media(entry)]
    if holders and table:
        return {None: [table]}
    # Texts may have figures beside them, and class folders a list of the classes.
    if not holders or (data and len(data) >= sum(holder.is_dir() for holder in holders)):
        return None
    named = {entry: split for entry in holders if (split := _split_of(entry))}
    if len(named) < min(2, len(holders)):  # beside `car` and `ship`, `train` is a class
        return {None: [folder]}
    if others := [entry.name for entry in holders if entry not in named]:
        reading_log.warnings.append(
            f"{folder.name}: left out {listing(others, 5)}, since only folders named train, dev or test are read."
        )
    sources: dict[Split | None, list[Path]] = {}
    for entry, split in named.items():
        sources.setdefault(split, []).append(_metadata_in(entry) or entry)
    return sources


def folder_texts(place: Path, name: str, reading_log: ReadingLog) -> list[Text]:
    """A row for each file at any depth, labelled by the first folder on the way to it; or for a lone file."""
    root, paths = (place, _files_under(place)) if place.is_dir() else (place.parent, iter([place]))
    texts, others = [], []
    for path in paths:
        relative = path.relative_to(root)
        if medium := medium_of(path.name):
            columns = {"file_name": relative.as_posix()}
            columns |= {"label": relative.parts[0]} if len(relative.parts) > 1 else {}
            origin, file = f"{root.name}/{relative.as_posix()}", MediaFile(str(path), medium)
            texts.append(Text(relative.as_posix(), origin, relative.as_posix(), columns=columns, file=file))
        elif not is_paperwork(path):
            others.append(relative.as_posix())
    if others:
        reading_log.warnings.append(
            f"{name}: left out {len(others):,} files in no known image or sound format: {listing(others, 3)}."
        )
    return texts


def _split_of(entry: Path) -> Split | None:
    is_a_language_code = len(entry.name) == 2  # tr, te
    return SPLITS.get(entry.name.lower()) if entry.is_dir() and not is_a_language_code else None


def _metadata_in(folder: Path) -> Path | None:
    return next((path for path in _entries(folder) if path.name.lower() in _METADATA), None)


def _holds_media(entry: Path) -> bool:
    return any(medium_of(path.name) for path in (_files_under(entry) if entry.is_dir() else [entry]))


def _files_under(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """In order of name. Links are followed, unless they lead back to a folder on the way here."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files_under(entry, above | {real})
        else:
            yield entry


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise LayerprobeError(f"Cannot read {folder}: {error.strerror}.") from None
