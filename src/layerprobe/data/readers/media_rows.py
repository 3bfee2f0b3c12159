"""Rows that are images or clips: a table's `file_name` column, and the check of the files themselves."""

import json
from dataclasses import replace
from pathlib import Path

from layerprobe.data.corpus import Corpus, Text
from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.guess.text_column import has_text_beside
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.split_column import row_splits
from layerprobe.data.readers.table import Table
from layerprobe.errors import LayerprobeError, listing
from layerprobe.media.checking import inspected_files
from layerprobe.media.file import SUFFIXES, MediaFile, medium_of
from layerprobe.settings.base import flag
from layerprobe.settings.data import ReadSettings

_TEXT_OPTIONS = ("text", "contrast", "chat", "system", "user", "assistant")


def file_column(table: Table, settings: ReadSettings, reading_log: ReadingLog, as_files: bool) -> str | None:
    """The column that names each row's image or clip, unless the table is to be read for its text."""
    column = next(iter(table.named(names.FILE)), None)
    if column is None or _text_options(settings):
        return None
    cells = [str(cell).strip() for cell in table.sample(column)]
    if 2 * sum(bool(medium_of(cell)) for cell in cells) <= len(cells):
        return None
    if as_files or not has_text_beside(table, column):
        return column
    reading_log.names_files = True
    reading_log.note(table.name, f"read for its text. A model of images or sound reads {column!r} instead.")
    return None


def table_files(
    table: Table, column: str, folder: Path, settings: ReadSettings, reading_log: ReadingLog
) -> list[Text]:
    """A row for each file. Names are relative to `folder`."""
    reading_log.note(table.name, f"each row is the file in column {column!r}.")
    id_column = next(iter(table.named(*names.ID)), column)
    texts = []
    for row, split in zip(table.rows, row_splits(table, settings.split, reading_log), strict=True):
        cells = {
            key: cell.strip() if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
            for key, cell in row.cells.items()
        }
        name = cells[column]
        if not name:
            reading_log.dropped["no file name"] += 1
            reading_log.empty_rows.append(row.origin)
            continue
        if (medium := medium_of(name)) is None:
            raise LayerprobeError(
                f"{row.origin}: {name[:200]!r} is in no known image or sound format. "
                f"Convert it to one of {listing(SUFFIXES, len(SUFFIXES))}."
            )
        file, header = MediaFile(_path(folder, name), medium), tuple(table.columns)
        texts.append(
            Text(name, row.origin, cells[id_column], columns=cells, split=split, header=header, file=file)
        )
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
    files = [text.file for text in corpus.texts if text.file]
    if not files:
        return corpus
    checked = zip(corpus.texts, inspected_files(files), strict=True)
    return replace(corpus, texts=tuple(replace(text, file=file) for text, file in checked))


def _text_options(settings: ReadSettings) -> list[str]:
    return [flag(name) for name in _TEXT_OPTIONS if getattr(settings, name)]


def _path(folder: Path, name: str) -> str:
    """A table that was written on Windows has backslashes."""
    return str((folder / name.replace("\\", "/")).absolute())
