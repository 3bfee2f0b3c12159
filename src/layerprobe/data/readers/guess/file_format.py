"""A file's format, from its name and its content."""

import re
from pathlib import Path

from layerprobe.data.readers.conllu import DECLARATION
from layerprobe.data.readers.delimited import given_delimiter
from layerprobe.data.readers.guess.word_columns import looks_like_conll
from layerprobe.settings.data import ReadSettings

_SUFFIXES = {
    **{f".{kind}": kind for kind in ("conllu", "conll", "csv", "tsv", "json", "jsonl", "parquet", "xlsx")},
    **dict.fromkeys((".bio", ".iob", ".iob2", ".conll03", ".conll09", ".conllx", ".sdp"), "conll"),
    **dict.fromkeys((".conllup", ".cupt"), "conllu"),
    ".ndjson": "jsonl",
    ".tab": "tsv",
    ".xlsm": "xlsx",
}
_COMMENT_LINES = r"(?:[ \t]*+(?:#.*+)?\n)*+"
_CONLLU_START = re.compile(
    _COMMENT_LINES + r"(?:1|1-\d+|0\.1)(?:\t[^\t\n]*+){5}\t(?:\d+|_)(?:\t[^\t\n]*+){3}\t?$", re.MULTILINE
)
_JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|\[\s*["\[\d]|"[^"\n]*"\s*[,\]]))')


def format_by_name(path: Path) -> str | None:
    """The format that a file's suffix names."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return "conll" if suffix.endswith("_conll") else _SUFFIXES.get(suffix)  # OntoNotes' .v4_gold_conll


def binary_format(content: bytes, by_name: str | None) -> str | None:
    """Parquet or xlsx, if the file is one. What is named a workbook may be a CSV all the same."""
    if by_name == "parquet" or content[:4] == content[-4:] == b"PAR1":
        return "parquet"
    is_zip = content.startswith(b"PK\x03\x04")
    return "xlsx" if is_zip and (by_name == "xlsx" or b"xl/workbook.xml" in content) else None


def text_format(content: str, by_name: str | None, settings: ReadSettings) -> str | None:
    """The format of a text file; None for a table or lines whose name says nothing."""
    by_name = None if by_name == "xlsx" else by_name
    if by_name in ("conllu", "json", "jsonl", "csv"):
        return by_name
    if by_name is None and settings.delimiter is None and _JSON_START.match(content):
        return "json"
    may_have_tabs = settings.delimiter is None or given_delimiter(settings.delimiter) == "\t"
    if may_have_tabs and not settings.header and _starts_like_treebank(content):
        return "conllu"
    is_said_to_be_table = settings.delimiter is not None or settings.contrast
    if by_name != "conll" and not is_said_to_be_table and looks_like_conll(content, by_name == "tsv"):
        return "conll"
    return by_name


def _starts_like_treebank(content: str) -> bool:
    comments = re.match(_COMMENT_LINES, content)
    return bool((comments and DECLARATION.search(comments[0])) or _CONLLU_START.match(content))
