"""A Table's rows as Texts."""

import json
from dataclasses import dataclass, replace

from layerprobe.data.corpus import Text, stripped_text
from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.contrasts import contrasted_texts
from layerprobe.data.readers.conversations import as_conversation, text_of_messages, with_tools
from layerprobe.data.readers.guess.layout import ColumnLayout, choose_layout
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.split_column import row_splits
from layerprobe.data.readers.table import Row, Table
from layerprobe.data.readers.word_lists import per_word_columns, text_of_row
from layerprobe.data.readers.written_lists import read_lists
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings


@dataclass(frozen=True)
class _Plan:
    """What each column of one table is for."""

    layout: ColumnLayout
    per_word: list[str]
    system: str | None
    assistant: str | None
    has_turns: bool  # the options name columns as turns
    as_chat: bool
    hidden: set[str]  # columns that became words or messages
    unstripped: set[str | None]  # columns that character offsets may count in


def table_texts(table: Table, settings: ReadSettings, reading_log: ReadingLog) -> list[Text]:
    """One Text a row, or two for a minimal pair or a contrast. Rows with an empty text are left out."""
    if not table.rows:
        return []
    read_lists(table)
    plan = _plan(table, settings, reading_log)
    splits = row_splits(table, settings.split, reading_log)
    id_column = next(iter(table.named(*names.ID)), "")
    header = tuple(map(_beside_classes, table.columns) if plan.layout.classes else table.columns)
    texts = []
    for number, (row, split) in enumerate(zip(table.rows, splits, strict=True), 1):
        columns = _plain_columns(row, plan)
        row_id = columns.get(id_column) or str(number)
        made = _row_texts(row, columns, plan)
        if not made:
            reading_log.dropped["empty text"] += 1
            reading_log.empty_rows.append(row.origin)
        texts += [replace(text, id=row_id + text.id, split=split, header=header) for text in made]
    if not texts:
        advice = f" Name the right column with {'--contrast' if settings.contrast else '--text'}."
        raise LayerprobeError(f"Every text in {table.name} is empty.{advice if table.columns else ''}")
    if not texts[0].messages and not plan.as_chat:
        _report_lost_line_breaks(table, plan.layout, reading_log)
    return texts


def _plan(table: Table, settings: ReadSettings, reading_log: ReadingLog) -> _Plan:
    layout = choose_layout(table, settings, reading_log)
    per_word = per_word_columns(table, layout.columns[0]) if layout.kind == "words" else []
    system = table.find(settings.system, "--system") if settings.system else None
    assistant = table.find(settings.assistant, "--assistant") if settings.assistant else None
    has_turns = bool(system or assistant or settings.user)
    if has_turns and layout.kind == "messages":
        raise LayerprobeError(
            f"{table.name} already has messages in {layout.columns[0]!r}. "
            "Leave out --system, --user and --assistant, or name a column of text with --user."
        )
    lists = [column for column in (*layout.columns, layout.prompt) if column and table.holds_lists(column)]
    return _Plan(
        layout,
        per_word,
        system,
        assistant,
        has_turns,
        as_chat=has_turns or settings.chat,
        hidden={"", *per_word, *lists},
        unstripped={*layout.columns, system, assistant},
    )


def _plain_columns(row: Row, plan: _Plan) -> dict[str, str]:
    columns = {}
    for name, cell in row.cells.items():
        if name not in plan.hidden:
            written = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
            columns[name] = written if name in plan.unstripped else written.strip()
    if plan.layout.label in columns:
        columns["label"] = columns[plan.layout.label]
    return columns


def _row_texts(row: Row, columns: dict[str, str], plan: _Plan) -> list[Text]:
    """The row's texts with their columns and turns. There are none if any part is empty."""
    system, reply = (columns.get(column or "", "").strip() for column in (plan.system, plan.assistant))
    texts = _bare_texts(row, plan, system)
    if not texts or any(not text.text.strip() or text.second_text == "" for text in texts):
        return []
    if plan.assistant and not reply:
        return []
    if plan.layout.classes:
        texts = [_in_class(*pair, columns) for pair in zip(texts, plan.layout.classes, strict=True)]
    else:
        texts = [replace(text, columns=columns) for text in texts]
    if texts[0].messages:
        return [with_tools(text) for text in texts]
    return [as_conversation(text, system, reply) for text in texts] if plan.has_turns else texts


def _bare_texts(row: Row, plan: _Plan, system: str) -> list[Text]:
    layout = plan.layout
    cells = [row.cells[column] for column in layout.columns]
    if layout.kind == "words":
        text = text_of_row(row, layout.columns[0], plan.per_word)
        if layout.label in plan.per_word:
            text = replace(text, word_columns={**text.word_columns, "label": text.word_columns[layout.label]})
        return [text]
    if layout.kind == "messages":
        return [text_of_messages(cells[0], row.origin)]
    if layout.kind == "minimal pair":
        return [stripped_text(cell, row.origin) for cell in cells]
    if layout.kind == "contrast":
        prompt = row.cells[layout.prompt] if layout.prompt else None
        return contrasted_texts(prompt, cells, row.origin, system, plan.as_chat)
    return [stripped_text(cells[0], row.origin, cells[1].strip() if cells[1:] else None)]


def _in_class(text: Text, label: str, columns: dict[str, str]) -> Text:
    """One of a row's two texts. The row is their document."""
    own = {_beside_classes(name): cell for name, cell in columns.items()} | {"label": label}
    return replace(text, id=f"-{label}", columns=own, document=text.origin)


def _beside_classes(name: str) -> str:
    """A row's own `label` column makes way for the classes of its two texts."""
    return "pair_label" if name.lower() == "label" else name


def _report_lost_line_breaks(table: Table, layout: ColumnLayout, reading_log: ReadingLog) -> None:
    """A line break at the end is a token to the model, and may have been meant as the last one."""
    cells = ((row.origin, row.cells[column]) for row in table.rows for column in layout.columns)
    texts = [(origin, cell) for origin, cell in cells if isinstance(cell, str) and cell.strip()]
    origins = [origin for origin, cell in texts if cell.rstrip(" \t").endswith(("\n", "\r"))]
    consequence = "which is removed, so --pool last reads the token before it."
    if origins and len(origins) == len(texts):
        reading_log.note(table.name, f"every text ends in a line break, {consequence}")
    elif origins:
        reading_log.warnings.append(
            f"{len(origins):,} of {len(texts):,} texts end in a line break (first at {origins[0]}), "
            + consequence
        )
