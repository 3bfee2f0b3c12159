"""Texts that each list their own rows: edge-probing targets, or the character spans of an annotation tool."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from layerprobe.data.corpus import Corpus, Text
from layerprobe.data.numerals import without_zero_fraction
from layerprobe.data.rows.columns import Column, Columns
from layerprobe.data.rows.labels import obvious_labels
from layerprobe.data.rows.spans import SpanRow, offset_spans, spaced_words
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Span
from layerprobe.settings.data import TargetSettings

_COLUMN = "targets"
_SPAN_FIELDS = ("span1", "span2")
_NAMES_A_SPAN = re.compile(r'\[\{.*?"span1":', re.DOTALL)
_SHAPE = 'Write each target like {"span1": [0, 2], "label": "agent"}, with or without a "span2".'

_SPAN_COLUMNS = ("spans", "entities", "ents", "annotations")
_OFFSET_FIELDS = (
    ("start", "end"),
    ("start_offset", "end_offset"),
    ("start_char", "end_char"),
    ("begin", "end"),
)
_LABEL_FIELDS = ("label", "labels", "type", "tag", "entity_group", "entity", "category")
_SPAN_SHAPE = 'Write each span like [0, 4, "PER"] or {"start": 0, "end": 4, "label": "PER"}.'


def with_edges_as_texts(corpus: Corpus, settings: TargetSettings) -> tuple[Corpus, TargetSettings]:
    """A text for each target or listed span, with its fields as columns, if the settings ask for those."""
    if settings.span or settings.unit in ("word", "sentence") or corpus.medium:
        return corpus, settings
    columns = Columns(corpus.texts)
    if listed := _column_of_spans(columns, settings):
        names_column = settings.label is not None and columns.get(settings.label) is listed
        return _with_spans_as_texts(corpus, listed, settings, names_column)
    column = columns.get(_COLUMN, prefer_words=False)
    if column is None or not any(map(_NAMES_A_SPAN.match, column.values)):
        return corpus, settings
    names_targets = settings.label is not None and settings.label.strip().lower() == _COLUMN
    if not names_targets and _has_another_label(columns, settings):
        return corpus, settings
    texts: list[Text] = []
    dropped = Counter(corpus.dropped)
    for text, cell in zip(corpus.texts, column.values, strict=True):
        targets = _targets(cell, text.origin)
        if not targets:
            dropped["a text with no targets"] += 1
        words = text.words or spaced_words(text.text)
        texts += [_text_of_target(text, words, target, number) for number, target in enumerate(targets, 1)]
    _check_span_counts(texts, settings)
    note = "Each entry of 'targets' is a row. Its spans count words from 0, and end one past the last."
    corpus = replace(corpus, texts=tuple(texts), dropped=dict(dropped), notes=(*corpus.notes, note))
    return corpus, settings.model_copy(update={"label": "label"}) if names_targets else settings


def _has_another_label(columns: Columns, settings: TargetSettings) -> bool:
    """Whether the label is a column of the texts or words. Spans and pairs need one of the words."""
    if settings.label is None:
        labels = obvious_labels(columns, settings)
    else:
        labels = [found for name in settings.label.split(",") if (found := columns.get(name))]
    return any(label.per_word or settings.unit is None for label in labels)


def _targets(cell: str, origin: str) -> list[dict[str, Any]]:
    try:
        targets = json.loads(cell or "[]")
    except ValueError:
        targets = None
    if not isinstance(targets, list) or not all(isinstance(target, dict) for target in targets):
        raise LayerprobeError(f"{origin}: 'targets' is not a list of targets. {_SHAPE}")
    return targets


def _text_of_target(text: Text, words: tuple[Span, ...], target: dict[str, Any], number: int) -> Text:
    origin = f"{text.origin}, target {number}"
    if not target.get("span1"):
        raise LayerprobeError(f"{origin}: there is no 'span1'. {_SHAPE}")
    spans = tuple(_span(target[name], words, origin) for name in _SPAN_FIELDS if target.get(name))
    fields = {name: value for name, value in target.items() if name not in _SPAN_FIELDS}
    return _marked(text, number, spans, fields, _COLUMN)


def _marked(text: Text, number: int, spans: tuple[Span, ...], fields: dict[str, Any], listed_in: str) -> Text:
    """One entry of the text's column `listed_in`. If it has no label, it must not take its sentence's."""
    kept = {name: cell for name, cell in text.columns.items() if name.lower() not in (listed_in, "label")}
    identity = f"{text.id}:{number}" if text.id else ""
    return replace(text, id=identity, columns=kept | _cells(fields), marked_spans=spans)


def _span(ends: Any, words: tuple[Span, ...], origin: str) -> Span:
    numbers = [without_zero_fraction(str(end)) for end in ends] if isinstance(ends, list) else []
    if len(numbers) == 2 and all(re.fullmatch(r"\d{1,9}", number) for number in numbers):
        first, after_last = map(int, numbers)
        if first < after_last <= len(words):
            return words[first][0], words[after_last - 1][1]
    written = ", ".join(map(str, ends)) if isinstance(ends, list) else ends
    raise LayerprobeError(
        f"{origin}: the span [{written}] marks nothing in a text of {len(words):,} words. "
        "A span counts the words between spaces from 0, and ends one past its last."
    )


def _cells(fields: dict[str, Any], prefix: str = "") -> dict[str, str]:
    cells: dict[str, str] = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            cells |= _cells(value, f"{prefix}{name}.")
        elif isinstance(value, list):  # several labels are a set, and a list of one is that label
            items = sorted(map(str, value))
            cells[prefix + name] = items[0] if len(items) == 1 else json.dumps(items, ensure_ascii=False)
        else:
            cells[prefix + name] = str(value)
    return cells


def _check_span_counts(texts: list[Text], settings: TargetSettings) -> None:
    count = len(texts[0].marked_spans)
    for text in texts:
        if len(text.marked_spans) != count:
            raise LayerprobeError(
                f"{text.origin}: some targets have a 'span2' and some have none. Keep one kind in a file."
            )
    unit = "pair" if count == 2 else "span"
    if settings.unit not in (None, unit):
        raise LayerprobeError(
            f"Each of these targets is a {unit}, and not a {settings.unit} as `--unit` says."
        )


def _column_of_spans(columns: Columns, settings: TargetSettings) -> Column | None:
    """The label, if it lists character spans. If the texts have no label, any column that is named for them."""
    if settings.label is None:
        candidates = obvious_labels(columns, settings)
    else:
        candidates = [found for found in [columns.get(settings.label)] if found]
    if not _has_another_label(columns, settings):
        candidates += [found for name in _SPAN_COLUMNS if (found := columns.get(name, prefer_words=False))]
    for column in candidates:
        if not column.per_word and any(any(_listed_spans(cell)) for cell in column.values if cell[:1] == "["):
            return column
    return None


def _listed_spans(cell: str) -> Iterator[dict[str, Any] | None]:
    """Each entry with a `start`, an `end` and a `label`, or None if it is no span."""
    try:
        entries = json.loads(cell or "[]")
    except (ValueError, RecursionError):
        entries = None
    for entry in entries if isinstance(entries, list) else [None]:
        if isinstance(entry, dict) and isinstance(
            entry.get("result"), list
        ):  # one annotator's, in Label Studio
            results = [] if entry.get("was_cancelled") == "true" else entry["result"]
            marks = (_span_fields(result.get("value")) for result in results if isinstance(result, dict))
            yield from filter(None, marks)  # the others are relations, or choices about the whole text
        else:
            yield _span_fields(entry)


def _span_fields(entry: Any) -> dict[str, Any] | None:
    if isinstance(entry, list) and len(entry) == 3 and all(isinstance(item, str) for item in entry):
        start, end, label = entry if _is_offset(entry[0]) else (*entry[1:], entry[0])
        entry = {"start": start, "end": end, "label": label}
    if not isinstance(entry, dict):
        return None
    label = next((entry[name] for name in _LABEL_FIELDS if entry.get(name)), "")
    for start, end in _OFFSET_FIELDS:
        if _is_offset(entry.get(start)) and _is_offset(entry.get(end)):
            return entry | {"start": entry[start], "end": entry[end], "label": label}
    return None


def _is_offset(cell: Any) -> bool:
    return isinstance(cell, str) and without_zero_fraction(cell).isdecimal()


def _with_spans_as_texts(
    corpus: Corpus, column: Column, settings: TargetSettings, names_column: bool
) -> tuple[Corpus, TargetSettings]:
    dropped = Counter(corpus.dropped)
    entries: list[tuple[Text, int, dict[str, Any]]] = []
    for text, cell in zip(corpus.texts, column.values, strict=True):
        if text.columns.get("answer") in ("reject", "ignore"):  # Prodigy keeps what its annotator turned down
            dropped["a text whose 'answer' is reject or ignore"] += 1
        elif own := _spans_of_text(text, cell, column.name):
            entries += [(text, number, fields) for number, fields in enumerate(own, 1)]
        else:
            dropped["a text with no spans"] += 1
    if not entries:
        raise LayerprobeError(
            "Every text with spans has reject or ignore as its 'answer'. Give accepted ones."
        )
    rows = [SpanRow((fields["start"], fields["end"]), text.text, text) for text, _, fields in entries]
    spans, warnings = offset_spans(rows, settings.index_from)
    texts = []
    for (text, number, fields), span in zip(entries, spans, strict=True):
        _check_quotation(fields.get("text"), text, span)
        own_fields = {name: value for name, value in fields.items() if name not in ("text", "id")}
        texts.append(_marked(text, number, (span,), own_fields, column.name.lower()))
    _check_span_counts(texts, settings)
    corpus = replace(
        corpus,
        texts=tuple(texts),
        dropped=dict(dropped),
        notes=(
            *corpus.notes,
            f"Each span that {column.name!r} lists is a row. Its offsets count characters.",
        ),
        warnings=(*corpus.warnings, *warnings),
    )
    label = "label" if settings.label is None or names_column else settings.label
    return corpus, settings.model_copy(update={"label": label, "index_from": None})


def _spans_of_text(text: Text, cell: str, column: str) -> list[dict[str, Any]]:
    """A span on which several annotators agree counts once."""
    found: dict[str, dict[str, Any]] = {}
    for number, fields in enumerate(_listed_spans(cell), 1):
        if fields is None:
            raise LayerprobeError(f"{text.origin}: entry {number} of {column!r} is not a span. {_SPAN_SHAPE}")
        found.setdefault(repr([fields["start"], fields["end"], fields["label"]]), fields)
    if found and (text.words or text.second_text is not None):
        raise LayerprobeError(
            f"{text.origin}: the text is {'a list of words' if text.words else 'a pair'}, so it is unclear what "
            f"the spans of {column!r} count. If they count characters, name their text's column with `--text`. "
            f"If they count words, put them in a column 'targets'. {_SHAPE}"
        )
    return list(found.values())


def _check_quotation(quoted: Any, text: Text, span: Span) -> None:
    """Some tools repeat a span's text, which shows whether they count as we do."""
    marked = text.text[slice(*span)]
    if (
        quoted
        and isinstance(quoted, str)
        and marked.split() not in (quoted.split(), quoted.replace("\\n", " ").split())
    ):
        raise LayerprobeError(
            f"{text.origin}: a span's text is {quoted!r}, but its offsets mark {marked!r}. "
            "Correct them to count characters from 0, and to end one past the last."
        )
