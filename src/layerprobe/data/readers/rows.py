"""A Table's rows as Texts."""

import json
from dataclasses import replace

from layerprobe.data.corpus import Text
from layerprobe.data.readers import column_names as names
from layerprobe.data.readers.conversations import as_conversation, text_of_messages
from layerprobe.data.readers.guess.layout import Layout, choose_layout
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.split_column import row_splits
from layerprobe.data.readers.table import Row, Table
from layerprobe.data.readers.word_lists import per_word_columns, text_of_row
from layerprobe.data.readers.written_lists import read_lists
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings


def table_texts(table: Table, settings: ReadSettings, reading_log: ReadingLog) -> list[Text]:
    """One Text a row, or two for a minimal pair. Rows with an empty text are counted and left out."""
    if not table.rows:
        return []
    read_lists(table)
    layout = choose_layout(table, settings, reading_log)
    per_word = per_word_columns(table, layout.columns[0]) if layout.kind == "words" else []
    system = settings.system and table.find(settings.system, "--system")
    assistant = settings.assistant and table.find(settings.assistant, "--assistant")
    has_turns = bool(system or assistant or settings.user)
    if has_turns and layout.kind == "messages":
        raise LayerprobeError(
            f"{table.name} already has messages in {layout.columns[0]!r}. "
            "Leave out --system, --user and --assistant, or name a column of text with --user."
        )
    hidden = {"", *per_word, *(layout.columns if layout.kind in ("words", "messages") else ())}
    unstripped = {*layout.columns, system, assistant}
    id_column = next(iter(table.named(*names.ID)), "")
    splits = row_splits(table, settings.split, reading_log)
    header = tuple(map(_beside_pair, table.columns) if layout.kind == "minimal pair" else table.columns)
    texts = []
    for number, (row, split) in enumerate(zip(table.rows, splits, strict=True), 1):
        columns = {
            name: _as_string(cell) if name in unstripped else _as_string(cell).strip()
            for name, cell in row.cells.items()
            if name not in hidden
        }
        if layout.label in columns:
            columns["label"] = columns[layout.label]
        made = _texts(row, layout, per_word)
        prompt, reply = (columns.get(column or "", "").strip() for column in (system, assistant))
        if any(not text.text.strip() or text.second_text == "" for text in made) or (assistant and not reply):
            reading_log.dropped["empty text"] += 1
            continue
        for text in made:
            identity = (columns.get(id_column) or str(number)) + text.id
            text = replace(text, id=identity, columns=_merged(columns, text), split=split, header=header)
            texts.append(as_conversation(text, prompt, reply) if has_turns else text)
    if not texts:
        raise LayerprobeError(f"Every text in {table.name} is empty. Name the right column with --text.")
    return texts


def _texts(row: Row, layout: Layout, per_word: list[str]) -> list[Text]:
    cells = [row.cells[column] for column in layout.columns]
    if layout.kind == "words":
        text = text_of_row(row, layout.columns[0], per_word)
        if layout.label in per_word:
            text = replace(text, word_columns={**text.word_columns, "label": text.word_columns[layout.label]})
        return [text]
    if layout.kind == "messages":
        return [text_of_messages(cells[0], row.origin)]
    if layout.kind == "minimal pair":
        return [
            Text(cell.strip(), row.origin, id=f"-{label}", columns={"label": label}, document=row.origin)
            for cell, label in zip(cells, ("good", "bad"), strict=True)
        ]
    return [Text(cells[0].strip(), row.origin, second_text=cells[1].strip() if cells[1:] else None)]


def _merged(columns: dict[str, str], text: Text) -> dict[str, str]:
    if not text.columns:
        return columns
    return {**{_beside_pair(name): cell for name, cell in columns.items()}, **text.columns}


def _beside_pair(name: str) -> str:
    """A minimal pair's own `label` column makes way for good and bad."""
    return "pair_label" if name.lower() == "label" else name


def _as_string(cell: object) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
