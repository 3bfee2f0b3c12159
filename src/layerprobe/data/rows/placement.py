"""Place rows in the passages that a model reads."""

from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from layerprobe.data.corpus import Text
from layerprobe.data.rows.columns import strings
from layerprobe.data.rows.places import Places
from layerprobe.data.rows.spans import SpanRow, find_spans
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Passage, Span
from layerprobe.settings.data import TargetSettings


@dataclass(frozen=True)
class PlacedRows:
    """The fields of Targets that depend on the unit."""

    passages: tuple[Passage, ...]
    spans: np.ndarray
    keys: np.ndarray | None = None
    key_name: str | None = None
    warnings: tuple[str, ...] = ()


def whole_passage(text: Text, role: str | None) -> Passage:
    """A text, or a conversation's pooled turn, as one span."""
    if not text.messages:
        if role:
            raise LayerprobeError(
                f"{text.origin}: `--role` needs conversations. Leave it out, or add `--chat`."
            )
        return _spanning(text.text, text)
    turns = [turn for turn, message in enumerate(text.messages) if role in {None, message.role}]
    if not turns:
        roles = ", ".join(dict.fromkeys(message.role for message in text.messages))
        raise LayerprobeError(
            f"{text.origin}: the conversation has no {role} turn, only {roles}. Add one, "
            "or choose another `--role`."
        )
    whole = _spanning(text.messages[turns[-1]].pooled_text, text)
    return replace(whole, messages=text.messages, turn=turns[-1])


def content_passage(text: Text, role: str | None) -> Passage:
    """The same without a turn's tool calls, in which words and spans cannot be placed."""
    whole = whole_passage(text, role)
    if not whole.messages:
        return whole
    content = _spanning(whole.messages[whole.turn].content, text)
    return replace(content, messages=whole.messages, turn=whole.turn)


def place_rows(rows: Places, settings: TargetSettings, is_trained: bool) -> PlacedRows:
    """Passages for the rows. Word and pair tasks get every word, so that all labels share their states."""
    if rows.columns.texts[0].marked_spans:
        return _edges(rows, settings)
    if rows.unit in {"word", "pair"}:
        return _words(rows, settings)
    if rows.unit == "span":
        return (
            _table_spans(rows, settings, is_trained) if rows.words is None else _tagged_spans(rows, settings)
        )
    passages = []
    for text in (rows.columns.texts[index] for index in rows.text):
        passages.append(whole_passage(text, settings.role))
        if rows.unit == "text_pair":
            passages.append(_spanning(text.second_text or "", text))
    return PlacedRows(tuple(passages), np.arange(len(passages)).reshape(len(rows), -1))


def _spanning(content: str, text: Text) -> Passage:
    if not content.strip():
        raise LayerprobeError(f"{text.origin}: the text to probe is empty. Fill it in, or remove the row.")
    return Passage(content, ((0, len(content)),), text.origin, file=text.file, ending=text.ending)


def _over_words(text: Text, spans: tuple[Span, ...], role: str | None) -> Passage:
    whole = content_passage(text, role)
    if whole.text != text.text:
        raise LayerprobeError(
            f"{text.origin}: the labelled words are not those of the pooled turn. Leave out `--role`."
        )
    return replace(whole, spans=spans)


def _words(rows: Places, settings: TargetSettings) -> PlacedRows:
    assert rows.words is not None
    texts = rows.columns.texts
    passages = tuple(_over_words(text, text.words, settings.role) for text in texts if text.words)
    form = rows.columns.get("form")
    if form and form.per_word and all(form.values):
        forms = form.values
    else:
        forms = strings(passage.text[start:end] for passage in passages for start, end in passage.spans)
    if rows.unit == "word":
        return PlacedRows(passages, rows.words, forms[rows.words[:, 0]], "word type")
    return PlacedRows(
        passages, rows.words, forms[rows.words[:, 0]] + " ← " + forms[rows.words[:, 1]], "word pair"
    )


def _tagged_spans(rows: Places, settings: TargetSettings) -> PlacedRows:
    assert rows.words is not None
    places = rows.words - rows.columns.word_starts[rows.text, None]
    owners, starts = np.unique(rows.text, return_index=True)
    passages = []
    for owner, ranges in zip(owners, np.split(places, starts[1:]), strict=True):
        text = rows.columns.texts[owner]
        spans = tuple((text.words[first][0], text.words[last][1]) for first, last in ranges)
        passages.append(_over_words(text, spans, settings.role))
    return _keyed_by_text(passages)


def _table_spans(rows: Places, settings: TargetSettings, is_trained: bool) -> PlacedRows:
    if len(settings.span) > 2:
        raise LayerprobeError(
            "`--span` takes one column with the target word or its index, or two with offsets: START,END."
        )
    columns = [rows.column(name, "`--span`") for name in settings.span]
    texts = [rows.columns.texts[index] for index in rows.text]
    wholes = [content_passage(text, settings.role) for text in texts]
    cells = zip(*map(rows.values, columns), strict=True)
    span_rows = [
        SpanRow(own, whole.text, text) for own, whole, text in zip(cells, wholes, texts, strict=True)
    ]
    spans, warnings = find_spans(span_rows, columns[0].name, settings.index_from, is_trained)
    passages = [replace(whole, spans=(span,)) for whole, span in zip(wholes, spans, strict=True)]
    return replace(_keyed_by_text(passages), warnings=tuple(warnings))


def _edges(rows: Places, settings: TargetSettings) -> PlacedRows:
    """One passage for all the targets of a text, so that the model reads it once."""
    passages = []
    places = []
    spans_before = 0
    texts = (rows.columns.texts[index] for index in rows.text)
    for _, group in groupby(texts, key=lambda text: (text.origin, text.text, text.messages)):
        targets = list(group)
        spans = sorted({span for target in targets for span in target.marked_spans})
        numbers = {span: number for number, span in enumerate(spans, spans_before)}
        places += [[numbers[span] for span in target.marked_spans] for target in targets]
        passages.append(_over_words(targets[0], tuple(spans), settings.role))
        spans_before += len(spans)
    covered = strings(passage.text[start:end] for passage in passages for start, end in passage.spans)
    keys = strings(" → ".join(covered[row]) for row in places)
    return PlacedRows(
        tuple(passages), np.array(places), keys, "span pair" if rows.unit == "pair" else "span text"
    )


def _keyed_by_text(passages: list[Passage]) -> PlacedRows:
    keys = strings(passage.text[start:end] for passage in passages for start, end in passage.spans)
    return PlacedRows(tuple(passages), np.arange(len(keys))[:, None], keys, "span text")
