"""Images and clips: a folder of `[split/]class/file`, or a table with a column of file names."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from layerprobe.data.corpus import Corpus, Split, Text
from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.guess.file_format import format_by_name, is_paperwork
from layerprobe.data.readers.guess.layout import evident_label, file_names_in, has_text_beside
from layerprobe.data.readers.splits import MAYBE_SPLIT, SPLITS, row_splits, split_of_file
from layerprobe.data.readers.table import ReadingLog, Table
from layerprobe.errors import LayerprobeError, listing, marked
from layerprobe.media.file import SUFFIXES, MediaFile, inspected_files, medium_of
from layerprobe.settings.data import ReadSettings

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.tsv", "metadata.parquet")
_TEXT_OPTIONS = ("text", "contrast", "chat", "system", "user", "assistant")


def media_sources(
    folder: Path, settings: ReadSettings, reading_log: ReadingLog
) -> dict[Split | None, Path] | None:
    """For each split, its metadata table or its folder. None where this is not a folder of images or clips."""
    entries, table = _entries(folder), _metadata_in(folder)
    data = [path for path in entries if path.is_file() and not (is_paperwork(path) or medium_of(path.name))]
    if any(split_of_file(path.name) or (format_by_name(path) and not table) for path in data):
        return None
    holders = [entry for entry in entries if _holds_media(entry)]
    if holders and table:
        return {None: table}
    # Texts may have figures beside them, and class folders a list of the classes.
    if not holders or (data and len(data) >= sum(holder.is_dir() for holder in holders)):
        return None
    if not (named := _split_folders(holders, are_classes=(settings.split or "").lower() == "none")):
        return {None: folder}
    if others := [entry.name for entry in holders if entry not in named]:
        reading_log.warnings.append(
            f"{folder.name}: left out {listing(others, 5)}, since only folders named train, dev or test are read."
        )
    return {split: _metadata_in(_unwrapped(entry)) or _unwrapped(entry) for entry, split in named.items()}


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


def _split_folders(holders: list[Path], are_classes: bool) -> dict[Path, Split]:
    """Those of the folders that are splits, or none if they are classes. `are_classes` settles a doubt."""
    inner = {folder: _entries(_unwrapped(folder)) for folder in holders if folder.is_dir()}
    classes = {folder: frozenset(e.name for e in inner[folder] if e.is_dir()) for folder in inner}
    # Names of two letters, such as tr and te, are language codes.
    worded = {folder: split for folder in inner if folder.name[2:] and (split := split_of_file(folder.name))}
    # `bullet_train` and `test_tube` hold files, where `train_images` holds classes.
    named = {f: s for f, s in worded.items() if f.name.lower() in SPLITS or classes[f] or _metadata_in(f)}
    if len(set(named.values())) == len(named) >= max(min(2, len(holders)), len(holders) / 2):
        return named
    doubtful = [folder for folder in inner if folder in worded or MAYBE_SPLIT.search(folder.name)]
    are_alike = len(inner) > 1 and len(set(classes.values())) == 1
    hold_classes = any(len(classes[folder]) > 1 for folder in (inner if are_alike else doubtful))
    if not are_classes and (hold_classes or 2 * len(doubtful) > len(inner)):
        raise LayerprobeError(
            f"Cannot tell whether the folders {listing((f.name for f in inner), 6)} in {holders[0].parent} are "
            "splits or classes. If splits, give the train folder as DATA, and others with `--dev` and `--test`. "
            "If classes, give `--split none`."
        )
    return {}


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often gives `train_set/train_set/cat`."""
    inner = [entry for entry in _entries(folder) if not is_paperwork(entry)]
    return inner[0] if [entry.name for entry in inner] == [folder.name] and inner[0].is_dir() else folder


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


def file_column(table: Table, settings: ReadSettings, reading_log: ReadingLog, as_files: bool) -> str | None:
    """The column that names each row's image or clip, unless the table is to be read for its text."""
    if _text_options(settings) or (settings.format == "lines" and not as_files):
        return None
    found = [column for column in table.columns or [""] if any(map(medium_of, file_names_in(table, column)))]
    if not (chosen := [column for column in table.named(names.FILE) if column in found] or found):
        return None
    if not as_files and has_text_beside(table, found):
        reading_log.names_files = True
        reading_log.note(table.name, f"read for its text. A model of images or sound reads {chosen[0]!r}.")
        return None
    if len(chosen) > 1:
        raise LayerprobeError(
            f"{table.name} names files in {listing(chosen)}. Rename the column to read file_name, "
            "or name a column of texts with `--text`."
        )
    return chosen[0]


def table_files(
    table: Table, column: str, folder: Path, settings: ReadSettings, reading_log: ReadingLog
) -> list[Text]:
    """A row for each file. Names are relative to `folder`."""
    reading_log.note(table.name, f"each row is the file in column {column or '1'!r}.")
    label = None if table.has_header else evident_label(table, [c for c in table.columns if c != column])
    id_column = next(iter(table.named(*names.ID)), column)
    texts = []
    for row, split in zip(table.rows, row_splits(table, settings.split, reading_log), strict=True):
        cells = {
            key: cell.strip() if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
            for key, cell in row.cells.items()
        }
        name = cells[column]
        cells |= {"label": cells[label]} if label else {}
        if not name:
            reading_log.dropped["no file name"] += 1
            reading_log.empty_rows.append(row.origin)
            continue
        if (medium := medium_of(name)) is None:
            raise LayerprobeError(
                f"{row.origin}: {name[:200]!r} is in no known image or sound format. "
                f"Convert it to one of {listing(SUFFIXES, len(SUFFIXES))}."
            )
        path = (folder / name.replace("\\", "/")).absolute()  # a table from Windows has backslashes
        file, header = MediaFile(str(path), medium), tuple(table.columns)
        row_id, columns = cells[id_column], cells if column else {"file_name": name}
        texts.append(Text(name, row.origin, row_id, columns=columns, split=split, header=header, file=file))
    return texts


def require_one_medium(texts: list[Text], settings: ReadSettings) -> None:
    firsts = {text.file.medium if text.file else "text": text.origin for text in reversed(texts)}
    if len(firsts) > 1:
        kinds = " and ".join(f"{medium}s ({origin})" for medium, origin in sorted(firsts.items()))
        raise LayerprobeError(f"The data mixes {kinds}. A model reads one kind: keep them apart.")
    if texts[0].file and (given := _text_options(settings)):
        raise LayerprobeError(f"The rows are {texts[0].file.medium}s, not texts. Leave out {listing(given)}.")


def with_checked_files(corpus: Corpus) -> Corpus:
    """Each file with its digest, or a refusal that names those that cannot be read."""
    if not (files := [text.file for text in corpus.texts if text.file]):
        return corpus
    checked = zip(corpus.texts, inspected_files(files, corpus.settings.white_level), strict=True)
    return replace(corpus, texts=tuple(replace(text, file=file) for text, file in checked))


def _text_options(settings: ReadSettings) -> list[str]:
    return [marked(name) for name in _TEXT_OPTIONS if getattr(settings, name)]
