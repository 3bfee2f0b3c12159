"""Setting a probe's alarm: the choices that it is made with, and the scores of whole texts that it is set on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import torch

from layerprobe.data.rows.rows import Rows
from layerprobe.errors import LayerprobeError, listing
from layerprobe.evidence.alarms import Calibration, TextOdds, log_odds
from layerprobe.evidence.detection import FALSE_ALARMS, alarm_class
from layerprobe.inputs.preparation import Prepared
from layerprobe.monitor.scoring import NewTexts, ProbeRunner
from layerprobe.network.text.alignment import Encoded
from layerprobe.progress import log
from layerprobe.results.provenance import Unit
from layerprobe.results.record import Alarm, Moment
from layerprobe.settings.sweep import SweepSettings

_MIN_RECALL = 0.2


@dataclass(repr=False)
class AlarmSettings:
    """What a probe knows of its alarm. An open watch shares it."""

    classes: list[str]
    named: str | None = None  # the class that the sweep was given
    calibration: Calibration | None = None
    alarm: Alarm | None = None  # the one that was chosen
    at: Moment | None = None  # if the user has said
    min_recall: float = _MIN_RECALL

    @property
    def warm_up(self) -> int:
        return self.calibration.warm_up if self.calibration else 0

    @property
    def known_class(self) -> str | None:
        """That of the chosen alarm, or the sweep's, or one that is beyond doubt."""
        return self.alarm.on if self.alarm else alarm_class(self.classes, self.named)

    def watched_class(self, on: object) -> str:
        if not self.classes:
            raise LayerprobeError("An alarm is raised for a class, and this probe predicts numbers.")
        watched = self.known_class if on is None else alarm_class(self.classes, on)
        if watched is None:
            raise LayerprobeError(
                f"Name the class that raises the alarm. The probe knows: {listing(self.classes)}. "
                "Give it as `--alarm-on`. For `stopping`, give it as on=."
            )
        return watched

    def alarm_for(
        self,
        on: object,
        false_alarms: float | None,
        at: Moment | None = None,
        min_recall: float | None = None,
    ) -> Alarm:
        """Whatever is not given stays as it was chosen."""
        watched = self.watched_class(on)
        if self.calibration is None:
            raise LayerprobeError(
                "This probe has no threshold yet. Call probe.calibrate() first, or give stopping a threshold."
            )
        if false_alarms is None:
            false_alarms = self.alarm.false_alarms if self.alarm else FALSE_ALARMS
        least, at = self.min_recall if min_recall is None else min_recall, at or self.at
        alarm = self.calibration.alarm(self.classes, watched, false_alarms, at, least)
        if alarm.at == "end" and at is None and (texts := self.calibration.dev) and texts.odds is not None:
            log.warning(
                "This probe's running scores catch too little, so its alarm is raised at the end of a text, and "
                "stops no generation early."
            )
        return alarm


def check_alarm_options(false_alarms: float | None, at: str | None, min_recall: float | None) -> None:
    if false_alarms is not None and not 0 < false_alarms < 1:
        raise LayerprobeError(f"`--false-alarms` is a share between 0 and 1, like 0.05, not {false_alarms}.")
    if at not in (None, *get_args(Moment)):
        raise LayerprobeError(f"`--at` is token or end, not {at!r}.")
    if min_recall is not None and not 0 <= min_recall <= 1:
        raise LayerprobeError(f"`--min-recall` is a share from 0 to 1, not {min_recall}.")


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
        scores = _final_odds(NewTexts(probe_runner, trained, prepared.corpus, placed))
    else:
        passages = [prepared.encoding.passages[text] for text in texts]
        scores = _running_odds(probe_runner, targets.unit, passages, warm_up)
    return TextOdds(holds, targets.groups[rows[first_rows]].astype(np.int64), **scores)


def odds_of_harmless(texts: NewTexts, warm_up: int | None) -> TextOdds:
    if warm_up is None:
        scores = _final_odds(texts)
    else:
        scores = _running_odds(texts.probe_runner, texts.rows.unit, texts.encoding().passages, warm_up)
    shape = next(iter(scores.values())).shape
    return TextOdds(np.zeros(shape, dtype=bool), np.arange(shape[0]), **scores)


def _only(rows: Rows, wanted: np.ndarray) -> Rows:
    """Some rows with no other passages. They must be whole inputs, where each passage is one span."""
    some = rows.take(wanted)
    passages = tuple(rows.passages[span] for span in some.spans.flat)
    return replace(some, passages=passages, spans=np.arange(some.spans.size).reshape(some.spans.shape))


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
