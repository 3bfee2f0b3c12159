"""Which columns of a table hold the text, by their names or else by their cells."""

from statistics import fmean

from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.table import Table, is_number, name_key

_WIDE_SCRIPTS = "\u2e80"  # from here on, a character is about a word


def likely_text(table: Table, free: list[str]) -> tuple[tuple[str, ...], bool]:
    """The columns among `free` that may hold the text, and whether they can be used without asking."""
    if table.text_column:
        return (table.text_column,), True
    if named := _text_by_name(table, free):
        return named, True
    lists = [column for column in free if table.holds_lists(column)]
    if lists and not table.has_header:
        return (lists[0],), True
    unlikely = {*lists, *table.named(*names.LABEL, *names.ID)}
    samples = {column: table.sample(column) for column in free if column not in unlikely}
    wordy = {c: cells for c, cells in samples.items() if 2 * sum(map(is_number, cells)) < len(cells)}
    found = _prose(wordy)
    found += [column for column in table.named(*names.LIKELY_TEXT) if column in wordy and column not in found]
    found = found or [column for column in table.named(*names.SHORT_TEXT) if column in wordy][:1]
    if not found and wordy:
        variety = {column: len(set(cells)) for column, cells in wordy.items()}
        found = [column for column in wordy if variety[column] == max(variety.values())]
    is_text_pair = len(found) == 2 and not table.has_header and len(_prose(wordy)) == 2
    return tuple(found), len(found) == 1 or is_text_pair


def has_text_beside(table: Table, files: str) -> bool:
    """Whether a table with this column of file names also has an evident text, such as a transcript."""
    columns, is_settled = likely_text(table, table.columns)
    if not is_settled or files in columns or not (cells := table.sample(columns[0])):
        return False
    if name_key(columns[0]) in names.KNOWN:
        return True
    phrases = list(map(str, cells))
    return bool(_prose({columns[0]: phrases})) and 2 * len(set(phrases)) > len(
        phrases
    )  # else they are classes


def _text_by_name(table: Table, free: list[str]) -> tuple[str, ...]:
    def named(*keys: str) -> tuple[str, ...]:
        return tuple(column for column in table.named(*keys) if column in free)

    if messages := named(*names.MESSAGES[:1]) or tuple(filter(table.holds_lists, named(*names.MESSAGES))):
        return messages[:1]
    words = tuple(filter(table.holds_lists, named(*names.WORDS)))[:1]
    if words and sum(map(table.holds_lists, free)) > 1:
        return words
    for pair in (*names.MINIMAL_PAIRS, *names.TEXT_PAIRS):
        columns = named(*pair)
        if len(columns) == 2 and not any(all(map(is_number, map(str, table.sample(c)))) for c in columns):
            return columns
    # `sentence` may number the sentences, beside a `text` or `word` column.
    plain = [
        c
        for c in named(*names.TEXT)
        if not (cells := table.sample(c)) or not all(is_number(str(x)) for x in cells)
    ]
    return tuple(plain[:1]) or words


def _prose(samples: dict[str, list[str]]) -> list[str]:
    """The columns of running text, leaving out short or repetitive ones when there are better."""

    def words(cell: str) -> float:
        return len(cell.split()) + sum(character >= _WIDE_SCRIPTS for character in cell) / 2

    lengths = {column: fmean(map(words, cells)) for column, cells in samples.items()}
    prose = [column for column, length in lengths.items() if length >= max(2, min(3, max(lengths.values())))]
    return [column for column in prose if len(set(samples[column])) * 10 > len(samples[column])] or prose
