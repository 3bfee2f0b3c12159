"""What a sweep adds for a probe over tokens: where it looked, and its errors by text length."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from layerprobe.activations.sources import StateSource
from layerprobe.data.targets.targets import Targets
from layerprobe.evidence.lengths import errors_by_length
from layerprobe.evidence.measures import Measurer
from layerprobe.evidence.task import class_numbers
from layerprobe.models.tokens import tokenize
from layerprobe.probes.sequence.features import TokenFeatures
from layerprobe.probes.sequence.probe import SequenceProbe
from layerprobe.results.outcome import Outcome
from layerprobe.results.record import site_fields
from layerprobe.results.tokens import AttendedText, LengthErrors, TokenEvidence
from layerprobe.seeds import generator
from layerprobe.studies.inputs.preparation import Prepared
from layerprobe.studies.inputs.saved_probes import stored_probe
from layerprobe.studies.inputs.scored_text import ScoredText, scored_text

_MOST_COUNTED = 1000  # texts
_SHOWN_RIGHT, _SHOWN = 8, 12
_MOST_HEAVIEST = 10
_REACH = 80  # pieces that are kept on each side of the heaviest
_LONGEST_UNREAD = 100  # characters


def with_token_evidence(
    outcome: Outcome, prepared: Prepared, states: StateSource, split: Targets, measurer: Measurer
) -> Outcome:
    """`split` is that of the saved probes. Any other kind of probe gets nothing added."""
    if prepared.token_counts is None:
        return outcome
    result, site = outcome.result, outcome.result.verdict.place
    features, probe = TokenFeatures.of(states.features(site)), stored_probe(outcome, site)
    assert isinstance(probe, SequenceProbe)
    tested = np.intersect1d(split.rows_of("test"), measurer.rows)
    rows = generator(result.method.seed, "attended").permutation(tested)[:_MOST_COUNTED]
    texts = list(_attended(outcome, prepared, probe, features, rows))
    evidence = TokenEvidence(
        **site_fields(site),
        by_length=_by_length(outcome, measurer, features.lengths),
        texts=_shown(texts),
        heaviest=_heaviest(texts, result.method.rule == "rolling"),
    )
    return replace(outcome, result=result.model_copy(update={"tokens": evidence}))


def _by_length(outcome: Outcome, measurer: Measurer, lengths: np.ndarray) -> list[LengthErrors]:
    """Of the very predictions that the verdict judges, which under folds cover every row."""
    result, (header, lines) = outcome.result, outcome.predictions
    columns = dict(zip(header, zip(*lines, strict=True), strict=True))
    places = np.argsort(np.argsort(measurer.rows))  # the sheet is in the data's order, and not fold by fold
    judged = "chosen" if result.cross_validation else result.verdict.place.key
    gold, predicted = (
        class_numbers(np.array(columns[name])[places], result.data.classes) for name in ("gold", judged)
    )
    return errors_by_length(measurer.resampler, lengths[measurer.rows], gold, predicted, result.data.classes)


def _attended(
    outcome: Outcome, prepared: Prepared, probe: SequenceProbe, features: TokenFeatures, rows: np.ndarray
) -> Iterator[AttendedText]:
    targets, result = prepared.targets, outcome.result
    owners = targets.spans[rows, 0]
    tokenized = tokenize(
        prepared.text_model, [targets.passages[o] for o in owners], bos=result.method.settings["bos"]
    )
    for row, owner, tokens in zip(rows, owners, tokenized, strict=True):
        states, mask = features.padded(np.array([row]))
        predicted = int(probe.on_tokens(states, mask).argmax())
        shares = probe.shares(states, mask)[0, predicted].tolist()
        weighed = zip(prepared.encoding.passages[owner].own_pieces, shares, strict=True)
        pieces = scored_text(tokens, weighed, adding=True)
        yield AttendedText(gold=targets.labels[row], predicted=result.data.classes[predicted], pieces=pieces)


def _shown(texts: list[AttendedText]) -> list[AttendedText]:
    """A few, with some errors among them if there are any."""
    wrong = [text for text in texts if text.gold != text.predicted][: _SHOWN - _SHOWN_RIGHT]
    right = [text for text in texts if text.gold == text.predicted][: _SHOWN - len(wrong)]
    return [text.model_copy(update={"pieces": _excerpt(text.pieces)}) for text in right + wrong]


def _excerpt(pieces: ScoredText) -> ScoredText:
    centre = _heaviest_place(pieces)
    start, end = max(0, centre - _REACH), centre + _REACH
    kept: ScoredText = [("… ", None)] if start else []
    for text, share in pieces[start:end]:
        if share is not None:
            kept.append((text, round(share, 4)))
        else:
            kept.append((text if len(text) <= _LONGEST_UNREAD else f"…{text[-_LONGEST_UNREAD:]}", None))
    return [*kept, (" …", None)] if end < len(pieces) else kept


def _heaviest(texts: list[AttendedText], whole_window: bool) -> dict[str, list[tuple[str, int]]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for text in texts:
        window = "".join(piece for piece, share in text.pieces if share)
        found = window if whole_window else text.pieces[_heaviest_place(text.pieces)][0]
        counts[text.predicted][found.strip() or repr(found)] += 1
    return {name: counts[name].most_common(_MOST_HEAVIEST) for name in sorted(counts)}


def _heaviest_place(pieces: ScoredText) -> int:
    return int(np.argmax([-1 if share is None else share for _, share in pieces]))
