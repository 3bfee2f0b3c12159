"""Edge-probing data: each text has `targets`, a list of labelled spans or pairs of spans."""

import json
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from layerprobe.data.corpus import Corpus, Text
from layerprobe.data.numerals import without_zero_fraction
from layerprobe.data.targets.columns import Columns
from layerprobe.data.targets.labels import obvious_labels
from layerprobe.data.targets.spans import spaced_words
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Span
from layerprobe.settings.data import TargetSettings

_COLUMN = "targets"
_SPAN_FIELDS = ("span1", "span2")
_NAMES_A_SPAN = re.compile(r'\[\{.*?"span1":', re.DOTALL)
_SHAPE = 'Write each target like {"span1": [0, 2], "label": "agent"}, with or without a "span2".'


def with_edges_as_texts(corpus: Corpus, settings: TargetSettings) -> tuple[Corpus, TargetSettings]:
    """A text for each target, with the target's fields as columns, if the settings ask for targets."""
    if settings.span or settings.unit in ("word", "sentence"):
        return corpus, settings
    columns = Columns(corpus.texts)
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
    fields = _cells({name: value for name, value in target.items() if name not in _SPAN_FIELDS})
    # A target with no label must not take its sentence's.
    kept = {name: cell for name, cell in text.columns.items() if name.lower() not in (_COLUMN, "label")}
    identity = f"{text.id}:{number}" if text.id else ""
    return replace(text, id=identity, columns=kept | fields, marked_spans=spans)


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
        raise LayerprobeError(f"Each of these targets is a {unit}, and not a {settings.unit} as --unit says.")
