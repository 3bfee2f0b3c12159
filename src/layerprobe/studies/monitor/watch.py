"""A probe's scores while a model generates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor

from layerprobe.errors import LayerprobeError
from layerprobe.evidence.alarms import log_odds
from layerprobe.models.following import Prompts, stopping_criteria
from layerprobe.models.text_tokens import TextTokens
from layerprobe.studies.monitor.alarm_settings import AlarmSettings
from layerprobe.studies.monitor.reading import Reader, TextsSoFar


@dataclass(frozen=True)
class WatchedToken:
    """One column of the sequences, as a callback gets it."""

    position: int
    ids: list[int]  # of each row's token
    scores: np.ndarray  # [rows, classes]


@dataclass(frozen=True)
class _Tripwire:
    column: int  # of the class
    log_odds: float
    warm_up: int


class Watch:
    """What `Probe.watching` yields. It describes the latest call of the model or of its `generate`."""

    def __init__(
        self,
        reader: Reader,
        alarms: AlarmSettings,
        tokens: TextTokens,
        has_bos: bool,
        callback: Callable[[WatchedToken], None] | None,
    ) -> None:
        self._reader, self._settings, self._tokens = reader, alarms, tokens
        self._has_bos, self._callback = has_bos, callback
        self._tripwire: _Tripwire | None = None
        self._is_open = True
        self._restart(torch.zeros(0, 0, dtype=torch.bool))

    @property
    def scores(self) -> np.ndarray:
        """[rows, tokens, classes]: at each token, the probabilities for the text that ends there.

        The columns are those of `generate`'s output, less the last: a token has a state only once the model
        has read it, one step after it was sampled. Scores are NaN before a text begins, and stay as they
        are after it ends. A regression gives its values.
        """
        if not self._outputs:
            return np.empty((0, 0, self._reader.fitted.outputs), dtype=np.float32)
        return self._as_scores(torch.stack(self._outputs, dim=1))

    @property
    def alarms(self) -> list[int | None]:
        """For each row, the column of the token that raised the alarm of `stopping`, if one did."""
        return [None if column < 0 else column for column in self._alarms.tolist()]

    def stopping(
        self, *, on: str | None = None, false_alarms: float | None = None, threshold: float | None = None
    ) -> Any:
        """What to give `generate` as `stopping_criteria`, so that each row stops at its alarm.

        By default the alarm is the probe's own. `on` names another class, and `false_alarms` another share
        of harmless texts to stop; or `threshold` gives the probability to stop at. One more token has been
        sampled by the time that a token is scored, so cut a row at `alarms` before you show it.
        """
        settings = self._settings
        column = settings.classes.index(settings.watched_class(on))
        if threshold is None:
            alarm = settings.alarm_for(on, false_alarms)
            self._tripwire = _Tripwire(column, alarm.log_odds, alarm.warm_up)
        elif false_alarms is None and 0 < threshold < 1:
            self._tripwire = _Tripwire(column, logit(threshold), settings.warm_up)
        else:
            raise LayerprobeError(
                "Give either false_alarms or a threshold, which is a probability between 0 and 1."
            )
        return stopping_criteria(self._alarmed)

    def begin(self, prompts: Prompts) -> None:
        """For `following`."""
        if len(prompts.ids) > 1 and prompts.filler is not None and self._tokens.is_visible(prompts.filler):
            raise LayerprobeError(
                f"generate pads finished rows with the token {prompts.filler}, which is also ordinary text. "
                "Give it a special token as pad_token_id."
            )
        inside = torch.zeros_like(prompts.real)
        for row, (ids, real) in enumerate(zip(prompts.ids, prompts.real, strict=True)):
            own = ids[real].tolist()
            self._check_first_token(own)
            inside[row, real.nonzero()[self._tokens.start(own, goes_on=prompts.goes_on) :, 0]] = True
        self._restart(inside)

    def advance(self, ids: Tensor, states: Tensor) -> None:
        """For `following`."""
        for column_ids, column_states in zip(ids.T.tolist(), states.unbind(1), strict=True):
            position = len(self._outputs)
            in_prompt = position < self._inside.shape[1]
            inside = self._inside[:, position] if in_prompt else torch.ones(len(ids), dtype=torch.bool)
            self._texts.add(column_states, inside, self._tokens.visible(column_ids))
            self._outputs.append(self._texts.outputs)
            self._check_alarm(position)
            if self._callback and self._texts.lengths.any():
                self._callback(WatchedToken(position, column_ids, self._as_scores(self._texts.outputs)))

    def close(self) -> None:
        """The scores stay, and the stopping criteria no longer work."""
        self._is_open = False

    def _restart(self, inside: Tensor) -> None:
        self._inside = inside  # [rows, prompt tokens] which of them belong to the text
        self._texts = TextsSoFar(self._reader, len(inside))
        self._outputs: list[Tensor] = []
        self._alarms = torch.full((len(inside),), -1)

    def _check_first_token(self, prompt: list[int]) -> None:
        """A sequence's first state is unlike any other, and would swamp the text's if it were pooled."""
        begins_with_bos = prompt[:1] == [self._tokens.bos_id]
        if begins_with_bos and not self._has_bos:
            raise LayerprobeError(
                "This probe was trained on texts without a BOS token, and this prompt begins with one. Leave it out."
            )
        if self._has_bos and not begins_with_bos:
            raise LayerprobeError(
                "This probe was trained on texts that begin with the BOS token, and this prompt does not. "
                "Tokenize tokenizer.bos_token + text, or train the probe with --no-bos."
            )

    def _check_alarm(self, position: int) -> None:
        if wire := self._tripwire:
            crossed = log_odds(self._texts.outputs)[:, wire.column] > wire.log_odds
            is_first = crossed & (self._texts.lengths > wire.warm_up) & (self._alarms < 0)
            self._alarms = self._alarms.masked_fill(is_first, position)

    def _alarmed(self) -> Tensor:
        if not self._is_open or not self._outputs:
            raise LayerprobeError(
                "These stopping criteria see no scores. Call the watched model's generate inside the with block."
            )
        return self._alarms >= 0

    def _as_scores(self, outputs: Tensor) -> np.ndarray:
        return (outputs.softmax(-1) if self._settings.classes else outputs.clone()).numpy()
