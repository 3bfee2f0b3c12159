"""CoNLL columns: one word a line, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, median

from layerprobe.data.corpus import Text
from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.conllu import NEWDOC
from layerprobe.data.readers.delimited import given_delimiter
from layerprobe.data.readers.guess.header import Record, known_names, usual_width
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.table import Table, header_names, name_key, positions
from layerprobe.data.readers.word_lists import text_of_words
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings

_DOCUMENT_START = "-DOCSTART-"
# `#a=b O` and `# SYM Case=Nom` are words with their tags.
_COMMENTS = (
    re.compile(r"#\s*([\w. -]+?) =( .*|)"),
    re.compile(r"# *(new(?:doc|par)(?:[ _]id)?) *(?:=(.*))?"),
    re.compile(r"# +([a-z][\w.-]*) *=(.*)"),
    re.compile(r"#([a-z][\w.-]*)=(\S*)"),
    re.compile(r"#(text|sent_id) *=(.*)"),
)
_SAMPLE_CHARACTERS = 100_000
_SAMPLE_LINES = 10_000
_LONGEST_USUAL_SENTENCE = 200
_LONGEST_USUAL_WORD = 9
_BIO = re.compile(r"O|[BI]-\S+")
_TAG = re.compile(r"[BIESLU]-\S+|[A-Z][A-Z$_-]*|\d\d?|_")


def looks_like_conll(content: str, fewest_sentences: int) -> bool:
    """Whether these are blocks of one-word lines, all with the same few columns."""
    sample = content[:_SAMPLE_CHARACTERS]
    blocks = [block for _, block in _blocks(sample, None) if block]
    records = [record for block in blocks for record in block]
    width = usual_width(records)
    if sample.lstrip().startswith(_DOCUMENT_START):
        return True
    if (
        width < 2
        or len(blocks) < fewest_sentences
        or not 1 < len(records) / len(blocks) < _LONGEST_USUAL_SENTENCE
    ):
        return False
    rows = [cells for _, cells in records if len(cells) == width and " " not in "".join(cells)]
    if len(rows) < 0.8 * len(records) or any(name_key(cell) in names.TEXT for cell in _header(records)):
        return False
    if "\t" in sample:  # Chinese sentences have no spaces either, but they are longer than words
        return median(len(cells[0]) for cells in rows) <= _LONGEST_USUAL_WORD
    # Short sentences of one length, with empty lines between them, have this shape too, but no tags.
    return 2 * sum(bool(_TAG.fullmatch(cells[-1]) or _BIO.fullmatch(cells[0])) for cells in rows) > len(rows)


def read_conll(content: str, name: str, settings: ReadSettings, reading_log: ReadingLog) -> list[Text]:
    """One Text for each block of lines."""
    blocks = list(_blocks(content, given_delimiter(content, settings) or None))
    records = [record for _, block in blocks for record in block if record[1][0] != _DOCUMENT_START]
    if not records:
        return []
    line, first = records[0]
    has_header = bool(_header(records)) if settings.header is None else settings.header
    columns = header_names(first, f"{name}, line {line}") if has_header else positions(usual_width(records))
    words = _word_column(Table(name, columns, [], has_header), records[has_header:], settings)
    others = [column for column in columns if column != words]
    label = others[-1] if not has_header and (len(others) == 1 or words != columns[-1]) else None
    also = f", and column {label} is also named 'label'" if label else ""
    reading_log.note(name, f"one word a line, in column {words!r}{also}.")
    texts: list[Text] = []
    document = None
    header = tuple(columns)
    for comments, block in blocks:
        for key in [key for key in comments if NEWDOC.fullmatch(key)]:
            document = comments.pop(key) or f"{name}, line {block[0][0]}"
        if block[0][1][0] == _DOCUMENT_START:
            document = f"{name}, line {block.pop(0)[0]}"
        if block := [record for record in block if not (has_header and record[0] == line)]:
            values = _transposed(block, columns, words, name)
            forms = values.pop(words)
            text = text_of_words(
                forms, values | ({"label": values[label]} if label else {}), f"{name}, line {block[0][0]}"
            )
            identity = comments.pop("sent_id", "") or str(len(texts) + 1)
            filled = {key: value for key, value in comments.items() if value}
            texts.append(replace(text, id=identity, columns=filled, document=document, header=header))
    return texts


def _blocks(content: str, delimiter: str | None) -> Iterator[tuple[dict[str, str], list[Record]]]:
    """Each sentence's `# key = value` comments and lines."""
    lines = content.split("\n")
    tabbed = ["\t" in line for line in map(str.strip, lines) if line and not line.startswith("# ")]
    if delimiter is None and 2 * sum(tabbed) > len(tabbed):
        delimiter = "\t"
    comments: dict[str, str] = {}
    block: list[Record] = []
    for number, line in enumerate([*lines, ""], 1):
        if delimiter and delimiter != " " and delimiter in line:
            cells = [cell.strip() or cell.strip(" ") for cell in line.split(delimiter)]
        else:
            cells = re.split("[ \t]+", line.strip(" \t"))
        blank = not "".join(cells).strip()
        if block and (blank or cells[0] == _DOCUMENT_START):
            yield comments, block
            comments, block = {}, []
        if blank:
            continue
        comment = _comment(line.strip(), delimiter)
        if comment is None:
            block.append((number, cells[: max(at for at, cell in enumerate(cells) if cell) + 1]))
        elif not block:
            comments |= comment
        else:  # inside a sentence: as one cell, it is refused like any broken line
            block.append((number, [line]))


def _comment(line: str, delimiter: str | None) -> dict[str, str] | None:
    """What a comment says, or None for a word, which may also start with a #."""
    head, tab, _ = line.partition("\t")
    if not line.startswith("#") or (tab and not head.startswith("# ")):
        return None
    for pattern in _COMMENTS:
        if match := pattern.fullmatch(head):
            return {match[1]: (match[2] or "").strip()}
    is_remark = delimiter == "\t" and not tab and line.startswith("# ") and not _TAG.fullmatch(line[2:])
    return {} if is_remark else None


def _header(records: list[Record]) -> list[str]:
    """The column names, if any. A file may well begin with the word "Text", but then a tag follows."""
    first = records[0][1]
    is_tag = first[-1] == first[-1].upper() or any(cells[-1] == first[-1] for _, cells in records[1:])
    return first if len(first) > 1 and known_names(first, ReadSettings()) > is_tag else []


def _word_column(table: Table, records: list[Record], settings: ReadSettings) -> str:
    if len(settings.text) > 1:
        raise LayerprobeError(f"{table.name} has one word a line, so --text takes one column.")
    if settings.text:
        return table.find(settings.text[0], "--text")
    if named := table.named(*names.SHORT_TEXT, *names.WORDS, *names.TEXT):
        return named[0]
    numbered = len(table.columns) > 2 and all(cells[0].isdigit() for _, cells in records)
    _refuse_tags_as_words(table, records, int(numbered))
    return table.columns[numbered]


def _refuse_tags_as_words(table: Table, records: list[Record], chosen: int) -> None:
    """Some files put the tag before the word."""
    rows = [cells for _, cells in records[:_SAMPLE_LINES] if len(cells) == len(table.columns)]
    if not rows:
        return
    columns = list(zip(*rows, strict=True))
    tags = [fmean(bool(_TAG.fullmatch(cell)) for cell in column) for column in columns]
    kinds = [len(set(column)) for column in columns]
    for at, column in enumerate(columns):
        by_shape = tags[chosen] > 0.9 and tags[at] < 0.5 and kinds[at] >= kinds[chosen]
        by_variety = kinds[at] > 3 * kinds[chosen] and tags[at] < 0.5
        if (by_shape or by_variety) and fmean(map(str.isalpha, column)) >= 0.5:
            raise LayerprobeError(
                f"{table.name}: column {chosen + 1} looks like tags, and column {at + 1} like words. "
                f"Name the words' column: --text {at + 1}, or --text {chosen + 1}."
            )


def _transposed(block: list[Record], columns: list[str], words: str, name: str) -> dict[str, list[str]]:
    for line, cells in block:
        if len(cells) != len(columns) or not cells[columns.index(words)]:
            raise LayerprobeError(
                f"{name}, line {line}: the file has {len(columns)} columns, "
                f"but this line fills {sum(map(bool, cells))}. "
                "Give each word all its columns, with tabs between them if a word holds a space."
            )
    return {column: [cells[at] for _, cells in block] for at, column in enumerate(columns)}
