"""CoNLL columns: one word a line, and an empty line after each sentence."""

from dataclasses import replace

from layerprobe.data.corpus import Text
from layerprobe.data.readers.column_names import header_names, positions
from layerprobe.data.readers.conllu import NEWDOC
from layerprobe.data.readers.grid import given_delimiter, hinted_delimiter
from layerprobe.data.readers.guess.word_lines import (
    DOCUMENT_START,
    NOT_A_WORD,
    Block,
    evident_tags,
    header_cells,
    read_blocks,
    word_column,
)
from layerprobe.data.readers.table import NumberedCells, ReadingLog, Table, usual_width
from layerprobe.data.readers.word_lists import text_of_words
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings

_FEWEST_BEFORE_ARGUMENTS = 6  # a narrower sentence has lost a column


def read_conll(content: str, name: str, settings: ReadSettings, reading_log: ReadingLog) -> list[Text]:
    """One Text for each block of lines."""
    delimiter = given_delimiter(settings.delimiter) if settings.delimiter else hinted_delimiter(content)
    blocks, counter = read_blocks(content, delimiter or None)
    documents = _take_documents(blocks, name)
    if counter is not None:
        _leave_out_ranges(blocks, counter, name, reading_log)
    header = _take_header(blocks, name, settings)
    records = [record for block in blocks for record in block.lines]
    if not records:
        return []
    has_arguments = not header and counter is not None and _has_argument_columns(blocks, name, reading_log)
    columns = header or positions(
        min(len(cells) for _, cells in records) if has_arguments else usual_width(records)
    )
    words = word_column(Table(name, columns, [], bool(header)), records, counter, settings)
    label = None if header or has_arguments else evident_tags(records, columns, words)
    also = f", and column {label} is also named 'label'" if label else ""
    reading_log.note(name, f"one word a line, in column {words!r}{also}.")
    texts: list[Text] = []
    for block, document in zip(blocks, documents, strict=True):
        if not block.lines:
            continue
        own_columns = positions(len(block.lines[0][1])) if has_arguments else columns
        values = _transposed(block.lines, own_columns, words, name)
        if has_arguments:
            values["last"] = values[own_columns[-1]]
        if label:
            values["label"] = values[label]
        text = text_of_words(values.pop(words), values, f"{name}, line {block.lines[0][0]}")
        identity = block.comments.pop("sent_id", "") or str(len(texts) + 1)
        filled = {key: value for key, value in block.comments.items() if value}
        texts.append(replace(text, id=identity, columns=filled, document=document, header=tuple(columns)))
    return texts


def _take_documents(blocks: list[Block], name: str) -> list[str | None]:
    """Each block's document. The comments and lines that start one are taken out of the blocks."""
    documents: list[str | None] = []
    document = None
    for block in blocks:
        line, cells = block.lines[0]
        for key in list(filter(NEWDOC.fullmatch, block.comments)):
            document = block.comments.pop(key) or f"{name}, line {line}"
        if cells[0] == DOCUMENT_START:
            document = f"{name}, line {line}"
            del block.lines[0]
        documents.append(document)
    return documents


def _leave_out_ranges(blocks: list[Block], counter: int, name: str, reading_log: ReadingLog) -> None:
    """A treebank's multiword tokens and empty nodes are no words, whichever way it is read."""
    before = sum(len(block.lines) for block in blocks)
    for block in blocks:
        block.lines[:] = [
            (line, cells)
            for line, cells in block.lines
            if len(cells) <= counter or not NOT_A_WORD.fullmatch(cells[counter])
        ]
    if sum(len(block.lines) for block in blocks) < before:
        reading_log.note(
            name,
            "lines numbered like 1-2 or 2.1 are not words (`--format conllu` rebuilds the text from them).",
        )


def _take_header(blocks: list[Block], name: str, settings: ReadSettings) -> list[str]:
    """The columns' names, taken out of the first block; none if the file has no header."""
    records = [record for block in blocks for record in block.lines]
    if not records or not (header_cells(records) if settings.header is None else settings.header):
        return []
    line, cells = next(block for block in blocks if block.lines).lines.pop(0)
    return header_names(cells, f"{name}, line {line}")


def _has_argument_columns(blocks: list[Block], name: str, reading_log: ReadingLog) -> bool:
    """Semantic roles add a column for each predicate, so sentences differ in width."""
    widths = [{len(cells) for _, cells in block.lines} for block in blocks if block.lines]
    every = set().union(*widths)
    if len(every) == 1 or min(every) < _FEWEST_BEFORE_ARGUMENTS or any(len(own) > 1 for own in widths):
        return False
    reading_log.note(
        name,
        "sentences differ in their number of columns, so the later positions may not mean the same in each. "
        "The last is also named 'last'.",
    )
    return True


def _transposed(
    block: list[NumberedCells], columns: list[str], words: str, name: str
) -> dict[str, list[str]]:
    for line, cells in block:
        if len(cells) != len(columns) or not cells[columns.index(words)]:
            raise LayerprobeError(
                f"{name}, line {line}: the file has {len(columns)} columns, "
                f"but this line fills {sum(map(bool, cells))}. "
                "Give each word all its columns, with tabs between them if a word holds a space."
            )
    return {column: [cells[at] for _, cells in block] for at, column in enumerate(columns)}
