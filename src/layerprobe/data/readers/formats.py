"""One file to its texts, by the reader that its name and content call for."""

import re
from dataclasses import replace
from pathlib import Path

from layerprobe.data.corpus import Split, Text
from layerprobe.data.readers.conll import looks_like_conll, read_conll
from layerprobe.data.readers.conllu import read_conllu
from layerprobe.data.readers.decoding import check_line_lengths, decode, read_bytes
from layerprobe.data.readers.frames import parquet_records
from layerprobe.data.readers.grid import read_grid
from layerprobe.data.readers.held_out import in_split, settings_for
from layerprobe.data.readers.json_files import json_tables
from layerprobe.data.readers.objects import object_tables
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.rows import table_texts
from layerprobe.data.readers.split_column import row_splits
from layerprobe.data.readers.table import Row, Table
from layerprobe.errors import LayerprobeError
from layerprobe.settings.base import flag
from layerprobe.settings.data import ReadSettings

_SUFFIXES = {
    **{f".{kind}": kind for kind in ("conllu", "conll", "csv", "tsv", "json", "jsonl", "parquet")},
    **dict.fromkeys((".bio", ".iob", ".iob2", ".conll03", ".conllx"), "conll"),
    ".ndjson": "jsonl",
    ".tab": "tsv",
}
_CONLLU_START = re.compile(
    r"(?:[ \t]*+(?:#.*+)?\n)*+(?:1|1-\d+|0\.1)(?:\t[^\t\n]*+){5}\t(?:\d+|_)(?:\t[^\t\n]*+){3}\t?$",
    re.MULTILINE,
)
_JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|\[\s*["\[\d]|"[^"\n]*"\s*[,\]]))')


def format_by_name(path: Path) -> str | None:
    """The format that a file's suffix names."""
    return _SUFFIXES.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_file(path: Path, name: str, settings: ReadSettings, reading_log: ReadingLog) -> list[Text]:
    """The texts of one file, which messages call `name`."""
    raw = read_bytes(path)
    kind = settings.format or format_by_name(path)
    if kind == "parquet" or raw[:4] == raw[-4:] == b"PAR1":
        tables = object_tables(parquet_records(raw, name), name, settings, reading_log)
        return texts_of_tables(tables, settings, reading_log)
    content = decode(raw, name, settings.encoding, reading_log)
    del raw
    if not content.strip():
        return []
    kind = settings.format or _by_content(content, kind, settings)
    if kind in ("json", "jsonl"):
        return texts_of_tables(
            json_tables(content, name, kind == "jsonl", settings, reading_log), settings, reading_log
        )
    check_line_lengths(content, name)
    if kind not in ("conllu", "conll"):
        return table_texts(read_grid(content, name, kind, settings, reading_log), settings, reading_log)
    for option in ("system", "user", "assistant"):
        if getattr(settings, option):
            raise LayerprobeError(f"{name} has one word a line, so {flag(option)} cannot apply. Give --chat.")
    if kind == "conllu" and settings.text:
        reading_log.note(name, "--text does not apply to CoNLL-U, whose text is its words.")
    texts = (
        read_conllu(content, name, reading_log)
        if kind == "conllu"
        else read_conll(content, name, settings, reading_log)
    )
    return _split_by_comment(texts, name, settings.split, reading_log)


def texts_of_tables(
    tables: dict[Split | None, Table], settings: ReadSettings, reading_log: ReadingLog
) -> list[Text]:
    """The texts of one table, or of a table for each split."""
    texts = []
    for split in (None, "train", "dev", "test"):
        if split in tables:
            texts += in_split(
                table_texts(tables[split], settings_for(split, settings), reading_log), split, reading_log
            )
    return texts


def _by_content(content: str, by_name: str | None, settings: ReadSettings) -> str | None:
    if by_name in ("conllu", "json", "jsonl"):
        return by_name
    if _JSON_START.match(content) and by_name is None:
        return "json"
    if by_name == "csv":
        return by_name
    if _CONLLU_START.match(content):
        return "conllu"
    if by_name == "conll" or (settings.delimiter is None and looks_like_conll(content, 3 if by_name else 2)):
        return "conll"
    return by_name


def _split_by_comment(
    texts: list[Text], name: str, option: str | None, reading_log: ReadingLog
) -> list[Text]:
    columns = list(dict.fromkeys(key for text in texts for key in text.columns))
    rows = [Row(text.origin, {key: text.columns.get(key, "") for key in columns}) for text in texts]
    splits = row_splits(Table(name, columns, rows), option, reading_log)
    return [replace(text, split=split) for text, split in zip(texts, splits, strict=True)]
