"""Whether a file has one word a line, and which of its columns holds the words."""

import re
from statistics import fmean, median

from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.cells import NumberedCells, usual_width
from layerprobe.data.readers.guess.header import known_names
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.table import Table, name_key
from layerprobe.data.readers.word_lines import DOCUMENT_START, TAG, Block, read_blocks
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings

_SAMPLE_CHARACTERS = 100_000
_SAMPLE_LINES = 10_000
_LONGEST_USUAL_SENTENCE = 200
_LONGEST_USUAL_WORD = 9
_BIO = re.compile(r"O|[BI]-\S+")
_FINAL_PUNCTUATION = re.compile(r"[.!?…。！？؟।]+")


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


def warn_of_word_lines(
    records: list[NumberedCells], name: str, delimiter: str, reading_log: ReadingLog
) -> None:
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
        reading_log.warnings.append(
            f"{name}: each row was read as a text, but the rows look like the words of sentences. "
            f"If they are, save them unquoted and give --format conll --delimiter {delimiter!r}."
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
        raise LayerprobeError(f"{table.name} has one word a line, so --text takes one column.")
    if settings.text:
        return table.find(settings.text[0], "--text")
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
                f"Name the words' column: --text {at + 1}, or --text {chosen + 1}."
            )
