"""One file to its texts, by the reader that its name and content call for."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from layerprobe.data.corpus import Split, Text
from layerprobe.data.inputs import table_inputs
from layerprobe.data.readers.conll import read_conll
from layerprobe.data.readers.conllu import read_conllu, with_their_words
from layerprobe.data.readers.decoding import check_line_lengths, decode
from layerprobe.data.readers.fasta import FASTA_FORMATS, read_fasta
from layerprobe.data.readers.folder import DataFile, paired_table
from layerprobe.data.readers.grid import read_grid
from layerprobe.data.readers.guess.file_format import binary_format, format_by_name, text_format
from layerprobe.data.readers.large_files import bytes_that_fit, first_part
from layerprobe.data.readers.media import file_column, folder_texts, table_files
from layerprobe.data.readers.objects import json_tables, object_tables, parquet_records
from layerprobe.data.readers.rows import table_texts
from layerprobe.data.readers.splits import in_split, row_splits, settings_for
from layerprobe.data.readers.table import ReadingLog, Row, Table
from layerprobe.data.readers.workbooks import workbook_tables
from layerprobe.errors import LayerprobeError, marked
from layerprobe.media.file import medium_of
from layerprobe.settings.data import ReadSettings

_Tables = dict[Split | None, Table]


class _WordLines(NamedTuple):
    """A file that is no table: one word a line, or FASTA."""

    content: str
    kind: str
    labels_file: tuple[str, str] | None = None  # its content and its name

    @property
    def layout(self) -> str:
        return "is FASTA" if self.kind in FASTA_FORMATS else "has one word a line"


def read_file(
    file: DataFile, name: str, settings: ReadSettings, reading_log: ReadingLog, as_files: bool
) -> list[Text]:
    """The texts of one file, which messages call `name`."""
    try:
        return _texts(file, name, settings, reading_log, as_files)
    except MemoryError:
        pass  # the refusal is raised below, once the half-read data has been let go
    raise LayerprobeError(f"{file.path} does not fit in memory. Give a sample of its rows.")


def read_tables(path: Path, name: str, settings: ReadSettings, reading_log: ReadingLog) -> _Tables:
    """A file's cells as they are written, before any column is taken for the text."""
    opened = _open(path, name, settings, reading_log)
    if isinstance(opened, _WordLines):
        raise LayerprobeError(f"{name} {opened.layout}. Give a table, such as CSV or JSONL.")
    return opened


def _texts(
    file: DataFile, name: str, settings: ReadSettings, reading_log: ReadingLog, as_files: bool
) -> list[Text]:
    if file.path.is_dir() or (medium_of(file.path.name) and not settings.format):
        return folder_texts(file.path, name, reading_log)
    if file.labels:
        texts, labels = (_half_of_pair(path, settings) for path in (file.path, file.labels))
        if format_by_name(file.path) == "fasta" or settings.format == "fasta":
            lines = _WordLines(texts, "fasta", (labels, file.labels.name))
            return _read_word_lines(lines, name, settings, reading_log)
        table = paired_table(texts, name, labels, file.labels.name, reading_log)
        return table_texts(table, settings, reading_log)
    opened = _open(file.path, name, settings, reading_log)
    if isinstance(opened, _WordLines):
        return _read_word_lines(opened, name, settings, reading_log)
    return texts_of_tables(opened, file.path.parent, settings, reading_log, as_files)


def _half_of_pair(path: Path, settings: ReadSettings) -> str:
    raw, _ = bytes_that_fit(path, "paired", None)
    content = decode(raw, path.name, settings.encoding)
    check_line_lengths(content, path.name)
    return content


def _open(path: Path, name: str, settings: ReadSettings, reading_log: ReadingLog) -> _Tables | _WordLines:
    kind = settings.format or format_by_name(path)
    raw, is_whole = bytes_that_fit(path, kind, settings.limit)
    binary = settings.format or binary_format(raw, kind)
    if binary == "parquet":
        return object_tables(parquet_records(raw, name), name, settings, reading_log)
    if binary == "xlsx":
        return workbook_tables(raw, name, settings, reading_log)
    content = decode(raw, name, settings.encoding)
    del raw
    kind = settings.format or text_format(content, kind, settings)
    if not is_whole:
        content = first_part(content, name, kind, reading_log)
    if not content.strip():
        return {}
    if kind in FASTA_FORMATS:
        return _WordLines(content, kind)
    if kind in ("json", "jsonl"):
        return json_tables(content, name, kind == "jsonl", settings, reading_log)
    check_line_lengths(content, name)
    if kind in ("conllu", "conll"):
        return _WordLines(content, kind)
    return {None: read_grid(content, name, kind, settings, reading_log)}


def _read_word_lines(
    lines: _WordLines, name: str, settings: ReadSettings, reading_log: ReadingLog
) -> list[Text]:
    content, kind, labels_file = lines
    for option in ("system", "user", "assistant"):
        if getattr(settings, option):
            raise LayerprobeError(f"{name} {lines.layout}, so {marked(option)} cannot apply. Give `--chat`.")
    if settings.contrast:
        raise LayerprobeError(f"{name} {lines.layout}, and `--contrast` needs a table. Leave it out.")
    if kind in FASTA_FORMATS:
        texts = read_fasta(content, name, settings, labels_file)
        return _split_by_comment(texts, name, settings.split, reading_log)
    if kind == "conll":
        texts = read_conll(content, name, settings, reading_log)
    else:
        texts = read_conllu(content, name, reading_log)
        if settings.text:
            reading_log.note(name, "`--text` does not apply to CoNLL-U, whose text is its words.")
    return _split_by_comment(with_their_words(texts, name, reading_log), name, settings.split, reading_log)


def texts_of_tables(
    tables: _Tables, folder: Path, settings: ReadSettings, reading_log: ReadingLog, as_files: bool
) -> list[Text]:
    """The texts of one table, or of a table for each split. Any files that they name are found from `folder`."""
    texts = []
    for split in (None, "train", "dev", "test"):
        if split in tables:
            table, own = tables[split], settings_for(split, settings)
            if inputs := table_inputs(table, own, reading_log, as_files):
                found = inputs
            elif table.rows and (column := file_column(table, own, reading_log, as_files)) is not None:
                found = table_files(table, column, folder, own, reading_log)
            else:
                found = table_texts(table, own, reading_log)
            texts += in_split(found, split, reading_log)
    return texts


def _split_by_comment(
    texts: list[Text], name: str, option: str | None, reading_log: ReadingLog
) -> list[Text]:
    columns = list(dict.fromkeys(key for text in texts for key in text.columns))
    rows = [Row(text.origin, {key: text.columns.get(key, "") for key in columns}) for text in texts]
    splits = row_splits(Table(name, columns, rows), option, reading_log)
    return [replace(text, split=split) for text, split in zip(texts, splits, strict=True)]
