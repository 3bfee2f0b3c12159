"""A probe's scores of whole texts, which an alarm is set on: their peaks, and their final values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from layerprobe.data.targets.placement import PlacedRows
from layerprobe.data.targets.targets import Targets
from layerprobe.evidence.alarms import TextOdds, log_odds
from layerprobe.models.alignment import Encoded
from layerprobe.results.provenance import Unit
from layerprobe.settings.sweep import SweepSettings
from layerprobe.studies.inputs.preparation import Prepared
from layerprobe.studies.monitor.new_texts import NewTexts
from layerprobe.studies.monitor.offline import ProbeRunner


def odds_of_rows(
    probe_runner: ProbeRunner,
    trained: SweepSettings,
    prepared: Prepared,
    classes: Sequence[str],
    rows: np.ndarray,
    warm_up: int | None,
) -> TextOdds:
    """`warm_up` is None for a probe that has no running scores.

    Where the rows are words, a text has each class that one of its words has.
    """
    targets = prepared.targets
    owners = targets.span_owners()[targets.spans[rows, 0], 0]
    texts, first_rows, places = np.unique(owners, return_index=True, return_inverse=True)
    holds = np.zeros((len(texts), len(classes)), dtype=bool)
    np.logical_or.at(holds, places, targets.labels[rows, None] == np.array(classes, dtype=object))
    if warm_up is None:
        placed = _only(targets, rows[first_rows])
        scores = _final_odds(NewTexts(probe_runner, trained, targets.unit, prepared.corpus, placed))
    else:
        passages = [prepared.encoding.passages[text] for text in texts]
        scores = _running_odds(probe_runner, targets.unit, passages, warm_up)
    return TextOdds(holds, targets.groups[rows[first_rows]].astype(np.int64), **scores)


def odds_of_harmless(texts: NewTexts, warm_up: int | None) -> TextOdds:
    if warm_up is None:
        scores = _final_odds(texts)
    else:
        scores = _running_odds(texts.probe_runner, texts.unit, texts.encoding().passages, warm_up)
    shape = next(iter(scores.values())).shape
    return TextOdds(np.zeros(shape, dtype=bool), np.arange(shape[0]), **scores)


def _only(targets: Targets, rows: np.ndarray) -> PlacedRows:
    """Of whole inputs, where each passage is one span."""
    spans = targets.spans[rows]
    passages = tuple(targets.passages[span] for span in spans.flat)
    return PlacedRows(passages, np.arange(spans.size).reshape(spans.shape))


def _final_odds(texts: NewTexts) -> dict[str, np.ndarray]:
    return {"final": log_odds(texts.outputs()[0]).float().numpy()}


def _running_odds(
    probe_runner: ProbeRunner, unit: Unit, passages: Sequence[Encoded], warm_up: int
) -> dict[str, np.ndarray]:
    """[passages that have pieces, classes] each. A text that ends within the warm-up has no peak."""
    never = torch.full((1, probe_runner.reader.fitted.outputs), -torch.inf)
    peaks, finals = [never[:0]], [never[:0]]
    for logits in probe_runner.running_outputs([_whole(passage) for passage in passages]):
        odds = log_odds(logits).nan_to_num(-torch.inf)
        peaks.append(torch.cat([never, odds[warm_up:]]).amax(0, keepdim=True))
        finals.append(odds[-1:].clone())
    scores = {"odds": peaks, "final": finals} if unit == "sentence" else {"odds": peaks}
    return {name: torch.cat(parts).float().numpy() for name, parts in scores.items()}


def _whole(passage: Encoded) -> Encoded:
    """A watch reads all the tokens from the first word to the last, labelled or not."""
    own = passage.own_pieces
    pieces = [list(range(own[0], own[-1] + 1))] if own else []
    return replace(passage, pieces=pieces, pooled=pieces)
