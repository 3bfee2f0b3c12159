"""A file of one word a line, cut into sentences and cells."""

import re
from dataclasses import dataclass

from layerprobe.data.readers.cells import NumberedCells
from layerprobe.data.readers.guess.word_numbers import counting_column

DOCUMENT_START = "-DOCSTART-"
TAG = re.compile(r"[BIESLU]-\S+|[A-Z][A-Z$_-]*|\d\d?|_")

# `#a=b O` and `# SYM Case=Nom` are words with their tags.
_COMMENTS = (
    re.compile(r"#\s*([\w. -]+?) =( .*|)"),
    re.compile(r"# *(new(?:doc|par)(?:[ _]id)?) *(?:=(.*))?"),
    re.compile(r"# +([a-z][\w.-]*) *=(.*)"),
    re.compile(r"#([a-z][\w.-]*)=(\S*)"),
    re.compile(r"#(text|sent_id) *=(.*)"),
)
_BEGIN_DOCUMENT = re.compile(r"#\s*begin document\s*(?:\((.*)\))?.*")  # OntoNotes
_SENTENCE_NUMBER = re.compile(r"#(\d+)")  # SDP
_SAMPLE_CHARACTERS = 100_000


@dataclass(frozen=True)
class Block:
    """One sentence's lines, and what the comments above them say."""

    comments: dict[str, str]
    lines: list[NumberedCells]


def read_blocks(content: str, delimiter: str | None) -> tuple[list[Block], int | None]:
    """The sentences, and the index of the column that numbers their words, if there is one."""
    lines = content.split("\n")
    is_told = delimiter is not None
    tabbed = ["\t" in line for line in map(str.strip, lines) if line and not line.startswith("# ")]
    if delimiter is None and 2 * sum(tabbed) > len(tabbed):
        delimiter = "\t"
    sample = content[:_SAMPLE_CHARACTERS].split("\n")
    counter = counting_column([_cells(line, delimiter, is_told) for line in sample if line[:1] != "#"])
    blocks = []
    block = Block({}, [])
    for number, line in enumerate([*lines, ""], 1):
        cells = _cells(line, delimiter, is_told)
        # Where words are numbered, none is the first cell, so a leading # always starts a comment.
        is_numbered = counter is not None
        comment = _remark(line.strip()) if is_numbered else _comment(line.strip(), delimiter)
        is_boundary = cells[:1] == [DOCUMENT_START] or line.startswith(("#begin document", "#end document"))
        if block.lines and (not cells or is_boundary):
            blocks.append(block)
            block = Block({}, [])
        if comment is not None and not block.lines:
            block.comments.update(comment)
        elif comment is not None:  # inside a sentence: as one cell, it is refused like any broken line
            block.lines.append((number, [line]))
        elif cells:
            block.lines.append((number, cells))
    return blocks, counter


def _cells(line: str, delimiter: str | None, is_told: bool) -> list[str]:
    """A line's cells up to the last filled one. A line that lacks a guessed delimiter is cut at spaces."""
    if delimiter and delimiter != " " and (delimiter in line or (is_told and DOCUMENT_START not in line)):
        cells = [cell.strip() or cell.strip(" ") for cell in line.split(delimiter)]  # a no-break space stays
    else:
        cells = re.split("[ \t]+", line.strip(" \t"))
    if not "".join(cells).strip():
        return []
    while not cells[-1]:
        cells.pop()
    return cells


def _remark(line: str) -> dict[str, str] | None:
    """What any line that starts with # says, which may be nothing."""
    if not line.startswith("#") or line.startswith("#\t"):  # a header may call the numbers #
        return None
    if match := _SENTENCE_NUMBER.fullmatch(line):
        return {"sent_id": match[1]}
    return _comment(line, None) or {}


def _comment(line: str, delimiter: str | None) -> dict[str, str] | None:
    """What a comment says, or None for a word, which may also start with a #."""
    head, tab, _ = line.partition("\t")
    if not line.startswith("#") or (tab and not head.startswith("# ")):
        return None
    if match := _BEGIN_DOCUMENT.fullmatch(head):
        return {"newdoc": match[1] or ""}
    for pattern in _COMMENTS:
        if match := pattern.fullmatch(head):
            return {match[1]: (match[2] or "").strip()}
    is_remark = delimiter == "\t" and not tab and line.startswith("# ") and not TAG.fullmatch(line[2:])
    return {} if is_remark or head == "#end document" else None
