"""A run's probe at one layer, applied to new text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerprobe.activations.extraction import check_range
from layerprobe.activations.pooling import pooled_states
from layerprobe.activations.states import join_spans
from layerprobe.data.targets.selection import unlabelled_rows
from layerprobe.errors import LayerprobeError, listing
from layerprobe.models.alignment import Encoded, encode
from layerprobe.models.model import Model
from layerprobe.models.runner import fastest_runner
from layerprobe.models.tokens import tokenize
from layerprobe.passage import Passage
from layerprobe.progress import progress
from layerprobe.results.outcome import Outcome
from layerprobe.settings.data import TargetSettings
from layerprobe.settings.reuse import PredictSettings
from layerprobe.settings.sweep import SweepSettings
from layerprobe.site import Site
from layerprobe.studies.inputs.new_data import read_like_run
from layerprobe.studies.inputs.saved_run import (
    model_of,
    settings_of,
    stored_probe,
    trained_classes,
)

_PASSAGES_AT_ONCE = 1000

TokenScores = list[list[tuple[str, float | None]]]


@dataclass(frozen=True)
class Prediction:
    """What the probe says of one word, span or text. `label` is None when it has no token to read."""

    origin: str
    text: str
    label: str | None  # None too for regression
    probabilities: dict[str, float]  # of each class; for regression, see `values`
    values: dict[str, float]


class Probe:
    """A fitted probe, with the alignment and scaling that it was trained under."""

    def __init__(self, outcome: Outcome, site: Site, model: Any = None) -> None:
        result, layer = outcome.result, site.layer
        if result.method.study != "sweep":
            raise LayerprobeError("This run holds structural probes, which predict trees and not labels.")
        if layer not in (layers := [entry.layer for entry in result.layers]):
            raise LayerprobeError(f"This run has no probe at layer {layer}. It has layers {listing(layers)}.")
        self.layer = layer
        self.classes = trained_classes(outcome)
        self._result, self._fitted, self._model = result, stored_probe(outcome, layer), model

    def __call__(self, states: Any) -> np.ndarray:
        """States [rows, width] to probabilities [rows, classes], or to a regression's values."""
        rows = torch.as_tensor(states).detach().float().cpu()
        if rows.ndim != 2 or rows.shape[1] != len(self._fitted.mean):
            raise LayerprobeError(
                f"This probe takes rows x {len(self._fitted.mean)} states, not {tuple(rows.shape)}."
            )
        outputs = self._fitted(rows)
        return (outputs.softmax(1) if self.classes else outputs).numpy()

    def predict(self, data: Any, **options: Any) -> list[Prediction]:
        """Label a text, a list of texts, a Corpus, or the file at a `pathlib.Path`."""
        trained, passages, spans = self._rows(data, options)
        encoding = encode(self._model, passages, self._result.method.unit, trained, samples=0)
        kept = encoding.piece_counts > 0
        states = torch.cat(list(self._states(encoding.passages, encoding.rule, trained)))
        readable = kept[spans].all(1)
        parts = [states[rows] for rows in (np.cumsum(kept) - 1)[spans[readable]].T]
        outputs = iter(self(join_spans(parts, self._result.method.unit == "text_pair")).tolist())
        places = [(passage, span) for passage in passages for span in passage.spans]
        predictions = []
        for row, is_readable in zip(spans, readable, strict=True):
            names = self.classes or self._result.data.outputs
            said = dict(zip(names, next(outputs), strict=True)) if is_readable else {}
            text = " | ".join(places[span][0].text[slice(*places[span][1])] for span in row)
            label = max(said, key=said.__getitem__) if said and self.classes else None
            answer = (said, {}) if self.classes else ({}, said)
            predictions.append(Prediction(places[row[0]][0].origin, text, label, *answer))
        return predictions

    def _token_scores(self, data: Any, wanted: str | None, **options: Any) -> tuple[TokenScores, str]:
        """Each text as (piece, probability) runs, and a legend. The probe reads every token on its own."""
        if not self.classes or self._result.method.unit in ("pair", "text_pair"):
            raise LayerprobeError(
                "--html colours tokens by a class of one word or text, which this run lacks."
            )
        wanted = wanted or (self.classes[1] if len(self.classes) == 2 else None)
        if wanted is not None and wanted not in self.classes:
            raise LayerprobeError(f"There is no class {wanted!r}. The probe knows: {listing(self.classes)}.")
        trained, passages, _ = self._rows(data, options)
        encoding = encode(self._model, passages, self._result.method.unit, trained, samples=0)
        singles = [p.piece_by_piece() for p in encoding.passages]
        probabilities = self(torch.cat(list(self._states(singles, "last", trained))))
        scores = iter(
            (probabilities[:, self.classes.index(wanted)] if wanted else probabilities.max(1)).tolist()
        )
        texts: TokenScores = []
        for encoded, tokens in zip(singles, tokenize(self._model, passages, bos=trained.bos), strict=True):
            # The bytes of one character share its offsets; the last of them has seen it whole.
            by_end = {tokens.offsets[p][1]: (tokens.offsets[p][0], next(scores)) for (p,) in encoded.pooled}
            runs: list[tuple[str, float | None]] = []
            done = 0
            for end, (start, score) in by_end.items():
                runs += [(tokens.text[done:start], None), (tokens.text[max(start, done) : end], score)]
                done = max(done, end)
            texts.append([run for run in [*runs, (tokens.text[done:], None)] if run[0]])
        about = f"Probability of {wanted}" if wanted else "Probability of the likeliest class"
        return texts, f"{about}, with the probe of layer {self.layer} applied to each token alone."

    def _rows(
        self, data: Any, options: dict[str, Any]
    ) -> tuple[SweepSettings, tuple[Passage, ...], np.ndarray]:
        settings = PredictSettings.of(options)
        trained = settings_of(self._result, settings)
        if not isinstance(self._model, Model):
            self._model = model_of(self._result, self._model, trained)
        corpus = read_like_run([data] if isinstance(data, str) else data, settings, trained, self._result)
        unit = self._result.method.unit
        choices = TargetSettings.of(
            {"unit": "sentence" if unit == "text_pair" else unit, "span": trained.span, "role": trained.role}
            | ({"label": trained.label} if unit == "span" and not trained.span else {})
        )
        found, placed = unlabelled_rows(corpus, choices)
        if found != unit:
            raise LayerprobeError(f"This probe reads a {unit} in each row, and the data gives a {found}.")
        return trained, placed.passages, placed.spans

    def _states(self, passages: list[Encoded], rule: str, trained: SweepSettings) -> Iterator[Tensor]:
        sequences = [passage.ids for passage in passages]
        runner = fastest_runner(self._model, sequences, trained.batch_tokens)
        with progress("Predicting", sum(map(len, sequences))) as advance:
            for start in range(0, len(passages), _PASSAGES_AT_ONCE):
                some = passages[start : start + _PASSAGES_AT_ONCE]
                states = pooled_states(runner, some, rule, [self.layer], advance)[self.layer]
                if len(states):
                    check_range(states, self.layer, self._model, trained.store_dtype)
                yield states.to(getattr(torch, trained.store_dtype)).float()  # rounded as in training
