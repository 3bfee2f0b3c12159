"""How a table's columns become texts: as the options say, or else as their names and cells suggest."""

import shlex
from dataclasses import dataclass
from typing import Literal

from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.guess.contrast import contrast_advice, shared_prompt
from layerprobe.data.readers.guess.label_column import evident_label
from layerprobe.data.readers.guess.split_column import obvious_split_column
from layerprobe.data.readers.guess.text_column import likely_text
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.table import Table
from layerprobe.data.readers.written_lists import refuse_unread_lists
from layerprobe.errors import LayerprobeError, listing
from layerprobe.settings.data import ReadSettings

_CONTENTS = {
    "text": "text",
    "minimal pair": "good and the bad sentence",
    "words": "word list",
    "messages": "conversation",
}


@dataclass(frozen=True)
class ColumnLayout:
    """`columns` holds the text: two for a text pair, a minimal pair or a contrast, else one."""

    kind: Literal["text", "minimal pair", "contrast", "words", "messages"]
    columns: tuple[str, ...]
    label: str | None = None  # a headerless table's evident label column
    classes: tuple[str, ...] = ()  # where each of the two columns gives a text of its own class
    prompt: str | None = None  # the column that comes before both texts of a contrast


def choose_layout(table: Table, settings: ReadSettings, reading_log: ReadingLog) -> ColumnLayout:
    """Follow the options, or else pick the obvious columns and say so."""
    if not table.columns and not (settings.text or settings.user or settings.contrast):
        return ColumnLayout("text", ("",))
    if len(settings.text) > 2:
        raise LayerprobeError("--text takes one column, or two for text pairs.")
    if settings.user and settings.text:
        raise LayerprobeError("--user and --text both name the user's text. Give one of them.")
    turns = {"--system": settings.system, "--assistant": settings.assistant}
    taken = {obvious_split_column(table), *(table.find(name, flag) for flag, name in turns.items() if name)}
    free = [column for column in table.columns if column not in taken]
    if settings.contrast:
        return _contrast_layout(table, settings.contrast, free, settings, reading_log)
    named = _named_text(table, settings)
    columns, is_settled = (named, True) if named else likely_text(table, free)
    if not is_settled:
        preferences = tuple(table.named(*names.PREFERENCES))
        if len(preferences) != 2 or settings.assistant:
            raise _no_obvious_text(table, columns)
        reading_log.note(table.name, f"{_worded(preferences)} are the two classes (--contrast changes that).")
        return _contrast_layout(table, preferences, free, settings, reading_log)
    kind = _kind(table, columns)
    if not named:
        reading_log.note(table.name, f"{_worded(columns)} for the {_CONTENTS[kind]} (--text changes that).")
    label = None if table.has_header else evident_label(table, [c for c in free if c not in columns])
    if label:
        reading_log.note(table.name, f"column {label} is also named 'label'.")
    return ColumnLayout(kind, columns, label, classes=("good", "bad") if kind == "minimal pair" else ())


def _named_text(table: Table, settings: ReadSettings) -> tuple[str, ...]:
    if settings.user:
        return (table.find(settings.user, "--user"),)
    return tuple(table.find(name, "--text") for name in settings.text)


def _worded(columns: tuple[str, ...]) -> str:
    return ("columns " if len(columns) > 1 else "column ") + " and ".join(map(repr, columns))


def _no_obvious_text(table: Table, candidates: tuple[str, ...]) -> LayerprobeError:
    example = f", such as --text {shlex.quote(candidates[0])}" if candidates else ""
    advice = contrast_advice(table.columns) or " --contrast A,B makes two columns the two classes."
    return LayerprobeError(
        f"Cannot tell which column of {table.name} holds the text. Its columns are {listing(table.columns)}. "
        f"Name one with --text{example}; two for text pairs; or --user and --assistant for conversations."
        + advice
    )


def _contrast_layout(
    table: Table, sides: tuple[str, ...], free: list[str], settings: ReadSettings, reading_log: ReadingLog
) -> ColumnLayout:
    if settings.assistant:
        raise LayerprobeError("--contrast names the two replies, so leave out --assistant.")
    if len(settings.text) > 1:
        raise LayerprobeError("Beside --contrast, --text names one column: the prompt of both texts.")
    columns = tuple(_contrasted_column(table, side) for side in sides)
    if len(set(columns)) < 2:
        raise LayerprobeError(f"--contrast names the column {columns[0]!r} twice. Name two columns.")
    if [name.lower() for name in settings.text] == ["none"]:
        prompt = None
    elif named := _named_text(table, settings):
        prompt = named[0]
    else:
        prompt = shared_prompt(table, [column for column in free if column not in columns])
        found = f"column {prompt!r} is" if prompt else "no column is"
        reading_log.note(table.name, f"{found} the prompt of both texts (--text changes that).")
    if prompt in columns:
        raise LayerprobeError(f"The column {prompt!r} cannot be both the prompt and a side of --contrast.")
    for column in filter(None, (*columns, prompt)):
        if not table.holds_lists(column):
            refuse_unread_lists(table, column)
    # The option's own spelling, since the train and test files may spell a header differently.
    classes = tuple(column if side.isdecimal() else side for side, column in zip(sides, columns, strict=True))
    return ColumnLayout("contrast", columns, classes=classes, prompt=prompt)


def _contrasted_column(table: Table, name: str) -> str:
    """The named column. Of a nested field that is a single message, that is its content."""
    by_name = {column.lower(): column for column in table.columns}
    spellings = (f"{name.lower()}{inner}" for inner in ("", ".content", ".value", ".text"))
    return next((by_name[key] for key in spellings if key in by_name), None) or table.find(name, "--contrast")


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
