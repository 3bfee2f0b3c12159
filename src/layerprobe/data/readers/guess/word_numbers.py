"""The column that numbers each sentence's words. The words themselves usually follow it."""

import re
from itertools import groupby

NOT_A_WORD = re.compile(r"\d+[-.]\d+")
"""In that column, a multiword token's range or an empty node."""

_MOST_COLUMNS_BEFORE = 2  # OntoNotes has a document and a part


def counting_column(rows: list[list[str]]) -> int | None:
    """Its index, given each line's cells, with no cells for the empty line after a sentence."""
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
