"""Which columns of a table hold the text."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.split_column import obvious_split_column
from layerprobe.data.readers.table import Table, is_number
from layerprobe.data.readers.written_lists import refuse_unread_lists
from layerprobe.errors import LayerprobeError, listing
from layerprobe.settings.data import ReadSettings

_WIDE_SCRIPTS = "\u2e80"  # from here on, a character is about a word


@dataclass(frozen=True)
class Layout:
    """`columns` holds the text: two for a text pair or a minimal pair, else one."""

    kind: Literal["text", "minimal pair", "words", "messages"]
    columns: tuple[str, ...]
    label: str | None = None  # a headerless table's evident label column


def choose_layout(table: Table, settings: ReadSettings, reading_log: ReadingLog) -> Layout:
    """Follow the options, or else pick the obvious columns and say so."""
    if not table.columns and not (settings.text or settings.user):
        return Layout("text", ("",))
    if len(settings.text) > 2:
        raise LayerprobeError("--text takes one column, or two for text pairs.")
    if settings.user and settings.text:
        raise LayerprobeError("--user and --text both name the user's text. Give one of them.")
    option, given = ("--user", (settings.user,)) if settings.user else ("--text", settings.text)
    turns = {"--system": settings.system, "--assistant": settings.assistant}
    taken = {obvious_split_column(table), *(table.find(name, flag) for flag, name in turns.items() if name)}
    free = [column for column in table.columns if column not in taken]
    columns = tuple(table.find(name, option) for name in given) or _obvious_text(table, free)
    label = None if table.has_header else _evident_label(table, [c for c in free if c not in columns])
    layout = Layout(_kind(table, columns), columns, label)
    if not given:
        what = {"text": "text", "minimal pair": "good and the bad sentence", "words": "word list"}
        where = f"column{'s' * (len(columns) > 1)} {' and '.join(map(repr, columns))}"
        reading_log.note(
            table.name, f"{where} for the {what.get(layout.kind, 'conversation')} (--text changes that)."
        )
    if label:
        reading_log.note(table.name, f"column {label} is also named 'label'.")
    return layout


def _kind(table: Table, columns: tuple[str, ...]) -> Literal["text", "minimal pair", "words", "messages"]:
    if any(map(table.holds_lists, columns)):
        if len(columns) > 1:
            raise LayerprobeError(f"{table.name}: a text pair needs two columns of strings, not of lists.")
        first = next((cell[0] for cell in table.sample(columns[0]) if isinstance(cell, list)), "")
        return (
            "messages" if isinstance(first, dict) or columns[0] in table.named(*names.MESSAGES) else "words"
        )
    for column in columns:
        refuse_unread_lists(table, column)
    minimal = len(columns) == 2 and any(tuple(table.named(*pair)) == columns for pair in names.MINIMAL_PAIRS)
    return "minimal pair" if minimal else "text"


def _obvious_text(table: Table, free: list[str]) -> tuple[str, ...]:
    if table.text_column:
        return (table.text_column,)
    if named := _text_by_name(table, free):
        return named
    lists = [column for column in free if table.holds_lists(column)]
    if lists and not table.has_header:
        return (lists[0],)
    unlikely = {*lists, *table.named(*names.LABEL, *names.ID)}
    samples = {column: table.sample(column) for column in free if column not in unlikely}
    wordy = {c: cells for c, cells in samples.items() if 2 * sum(map(is_number, cells)) < len(cells)}
    found = _prose(wordy)
    found += [column for column in table.named(*names.LIKELY_TEXT) if column in wordy and column not in found]
    found = found or [column for column in table.named(*names.SHORT_TEXT) if column in wordy][:1]
    if not found and wordy:
        variety = {column: len(set(cells)) for column, cells in wordy.items()}
        found = [column for column in wordy if variety[column] == max(variety.values())]
    if len(found) == 1 or (len(found) == 2 and not table.has_header and len(_prose(wordy)) == 2):
        return tuple(found)
    example = f", such as --text {found[0]}" if found else ""
    raise LayerprobeError(
        f"Cannot tell which column of {table.name} holds the text. Its columns are {listing(table.columns)}. "
        f"Name one with --text{example}; two for text pairs; or --user and --assistant for conversations."
    )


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


def _evident_label(table: Table, others: list[str]) -> str | None:
    if "2" in others and obvious_split_column(table) == "1":
        return "2"  # SentEval
    if len(others) > 1:
        others = [column for column in others if not _identifies_rows(table.sample(column))]
    return others[0] if len(others) == 1 else None


def _identifies_rows(cells: list[object]) -> bool:
    values = [str(cell) for cell in cells]
    measured = all(map(is_number, values)) and not all(map(str.isdigit, values))
    return len(set(values)) == len(values) and not measured
