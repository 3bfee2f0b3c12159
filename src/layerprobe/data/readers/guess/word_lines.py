"""A file of one word a line: how it is cut into sentences, and which columns hold its words and tags."""

import re
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean, median

from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.column_names import name_key
from layerprobe.data.readers.guess.grid import known_names
from layerprobe.data.readers.table import NumberedCells, Table, usual_width
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings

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
NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # among word numbers, a multiword token or an empty node
_MOST_COLUMNS_BEFORE = 2  # OntoNotes has a document and a part
_SAMPLE_LINES = 10_000
_LONGEST_USUAL_SENTENCE = 200
_LONGEST_USUAL_WORD = 9
_BIO = re.compile(r"O|[BIESLU]-\S+")
_FINAL_PUNCTUATION = re.compile(r"[.!?…。！？؟।]+")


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
    counter = _counting_column([_cells(line, delimiter, is_told) for line in sample if line[:1] != "#"])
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


def _counting_column(rows: list[list[str]]) -> int | None:
    """The index of the column that numbers each sentence's words. An empty line has no cells in `rows`."""
    sentences = [list(lines) for is_filled, lines in groupby(rows, key=bool) if is_filled]
    for column in range(_MOST_COLUMNS_BEFORE + 1):
        counted = [sentence for sentence in sentences if _counts_words(sentence, column)]
        if 2 * len(counted) > len(sentences) and any(len(sentence) > 1 for sentence in counted):
            return column
    return None


def _counts_words(sentence: list[list[str]], column: int) -> bool:
    """Whether the column counts from 0 or 1, after cells that stay the same, and before a word and a tag."""
    if any(len(cells) < column + 3 or cells[:column] != sentence[0][:column] for cells in sentence):
        return False
    numbers = [cells[column] for cells in sentence if not NOT_A_WORD.fullmatch(cells[column])]
    return any(numbers == [str(first + at) for at in range(len(numbers))] for first in (0, 1))


def looks_like_conll(content: str, is_named_tsv: bool) -> bool:
    """Whether these are blocks of one-word lines, all with the same few columns."""
    sample = content[:_SAMPLE_CHARACTERS]
    if sample.lstrip().startswith((DOCUMENT_START, "#begin document")):
        return True
    blocks, counter = read_blocks(sample, None)
    records = [record for block in blocks for record in block.lines]
    width = usual_width(records)
    if width < 2 or len(blocks) < 2 or not 1 < len(records) / len(blocks) < _LONGEST_USUAL_SENTENCE:
        return False
    # A table may have one stray empty row.
    if is_named_tsv and len(blocks) == 2 and counter is None and not _are_tagged_sentences(blocks):
        return False
    regular = [cells for _, cells in records if len(cells) == width or counter is not None]
    rows = [cells for cells in regular if " " not in "".join(cells)]
    if len(rows) < 0.8 * len(records) or any(name_key(cell) in names.TEXT for cell in header_cells(records)):
        return False
    if "\t" in sample:  # Chinese sentences have no spaces either, but they are longer than words
        return counter is not None or median(len(cells[0]) for cells in rows) <= _LONGEST_USUAL_WORD
    if counter is not None:
        return 2 * sum(any(map(TAG.fullmatch, cells[counter + 2 :])) for cells in rows) > len(rows)
    # Short sentences of one length, with empty lines between them, have this shape too, but no tags.
    return 2 * sum(bool(TAG.fullmatch(cells[-1]) or _BIO.fullmatch(cells[0])) for cells in rows) > len(rows)


def refuse_word_rows(records: list[NumberedCells], name: str, delimiter: str) -> None:
    """A spreadsheet's export may hold one word a row, with an empty row after each sentence."""
    sample = records[:_SAMPLE_LINES]
    if any(" " in cell.strip() for _, cells in sample for cell in cells):
        return
    blocks: list[Block] = []
    for line, cells in sample:
        if not blocks or line > blocks[-1].lines[-1][0] + 1:
            blocks.append(Block({}, []))
        blocks[-1].lines.append((line, cells))
    if 1 < len(blocks) < len(sample) and _are_tagged_sentences(blocks):
        raise LayerprobeError(
            f"{name}: the rows look like the words of sentences. If they are, save them unquoted and give "
            f"`--format conll` `--delimiter {delimiter!r}`. If each row is a text, give `--format csv`."
        )


def _are_tagged_sentences(blocks: list[Block]) -> bool:
    """Whether each block ends like a sentence, or the last column marks spans."""
    if all(any(map(_FINAL_PUNCTUATION.fullmatch, block.lines[-1][1])) for block in blocks):
        return True
    tags = [cells[-1] for block in blocks for _, cells in block.lines][1:]  # the first may be a header
    return "O" in tags and all(_BIO.fullmatch(tag) or tag in ("B", "I") for tag in tags)


def header_cells(records: list[NumberedCells]) -> list[str]:
    """The column names, if any. A file may well begin with the word "Text", but then a tag follows."""
    first = records[0][1]
    is_tag = first[-1] == first[-1].upper() or any(cells[-1] == first[-1] for _, cells in records[1:])
    fewest_names = 2 if is_tag else 1
    return first if len(first) > 1 and known_names(first, ReadSettings()) >= fewest_names else []


def word_column(
    table: Table, records: list[NumberedCells], counter: int | None, settings: ReadSettings
) -> str:
    """The column of words: the one that --text names, one with a familiar name, or the first after numbers."""
    if len(settings.text) > 1:
        raise LayerprobeError(f"{table.name} has one word a line, so `--text` takes one column.")
    if settings.text:
        return table.find(settings.text[0], "`--text`")
    if named := table.named(*names.SHORT_TEXT, *names.WORDS, *names.TEXT):
        return named[0]
    if counter is not None:
        chosen = counter + 1
    elif len(table.columns) > 2 and all(cells[0].isdigit() for _, cells in records):
        chosen = 1  # numbered through the whole file
    else:
        chosen = 0
    _refuse_tags_as_words(table, records, chosen)
    return table.columns[chosen]


def evident_tags(records: list[NumberedCells], columns: list[str], words: str) -> str | None:
    """The column that labels the words, unless there is doubt. It is usually the last."""
    others = columns[columns.index(words) + 1 :] if len(columns) > 2 else set(columns) - {words}
    if len(others) < 2:
        return next(iter(others), None)
    rows = [cells for _, cells in records[:_SAMPLE_LINES] if len(cells) == len(columns)]
    values = {column: [cells[int(column) - 1] for cells in rows] for column in others}
    spans = {c: set(tags) - {"O"} for c, tags in values.items() if all(map(_BIO.fullmatch, tags))}
    filled = {c: [tag for tag in tags if tag not in ("_", "-")] for c, tags in values.items()}
    tagged = [c for c, tags in filled.items() if 2 * len(list(filter(TAG.fullmatch, tags))) > len(rows)]
    last = columns[-1]
    if last in spans:  # entities follow chunks, but a second column of the same entities holds nested ones
        return None if any(spans[last] & spans[column] for column in spans if column != last) else last
    if spans:  # what follows them may be the annotator's name
        return next(iter(spans)) if len(spans) == 1 and last not in tagged else None
    return last if last in tagged or (2 * len(filled[last]) > len(rows) and not tagged) else None


def _refuse_tags_as_words(table: Table, records: list[NumberedCells], chosen: int) -> None:
    """Some files put the tag before the word."""
    rows = [cells for _, cells in records[:_SAMPLE_LINES] if len(cells) == len(table.columns)]
    if not rows:
        return
    columns = list(zip(*rows, strict=True))
    tags = [fmean(bool(TAG.fullmatch(cell)) for cell in column) for column in columns]
    kinds = [len(set(column)) for column in columns]
    for at, column in enumerate(columns):
        by_shape = tags[chosen] > 0.9 and tags[at] < 0.5 and kinds[at] >= kinds[chosen]
        by_variety = kinds[at] > 3 * kinds[chosen] and tags[at] < 0.5
        if (by_shape or by_variety) and fmean(map(str.isalpha, column)) >= 0.5:
            raise LayerprobeError(
                f"{table.name}: column {chosen + 1} looks like tags, and column {at + 1} like words. "
                f"Name the words' column: `--text {at + 1}`, or `--text {chosen + 1}`."
            )
