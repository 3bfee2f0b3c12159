"""A run's probe at one site, applied to new text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from layerprobe.activations.extraction import check_range
from layerprobe.activations.pooling import pooled_states
from layerprobe.activations.states import join_spans
from layerprobe.data.corpus import Corpus
from layerprobe.data.targets.placement import Placement
from layerprobe.data.targets.positions import find_positions
from layerprobe.data.targets.selection import unlabelled_rows
from layerprobe.errors import LayerprobeError, listing
from layerprobe.models.alignment import Encoded, encode
from layerprobe.models.model import Model
from layerprobe.models.runner import fastest_runner
from layerprobe.models.tokens import tokenize
from layerprobe.passage import Passage, Span
from layerprobe.progress import progress
from layerprobe.results.outcome import Outcome
from layerprobe.settings.data import TargetSettings
from layerprobe.settings.describing import lists_options
from layerprobe.settings.keywords import PredictOptions
from layerprobe.settings.reuse import PredictSettings
from layerprobe.settings.sweep import SweepSettings
from layerprobe.site import Site
from layerprobe.studies.inputs.new_data import read_like_run
from layerprobe.studies.inputs.saved_probes import stored_probe, trained_classes
from layerprobe.studies.inputs.saved_run import (
    model_of,
    settings_of,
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
        self._result, self._fitted, self._model = outcome.result, stored_probe(outcome, site), model
        self.site, self.layer = site, site.layer
        self.classes = trained_classes(outcome)

    def __call__(self, states: Any) -> np.ndarray:
        """States [rows, width] to probabilities [rows, classes], or to a regression's values."""
        rows = states if isinstance(states, Tensor) else torch.from_numpy(np.array(states))
        if rows.ndim != 2 or rows.shape[1] != self._fitted.width:
            raise LayerprobeError(
                f"This probe takes rows x {self._fitted.width} states, not {tuple(rows.shape)}."
            )
        outputs = self._fitted(rows.detach().cpu())
        return (outputs.softmax(1) if self.classes else outputs).numpy()

    @lists_options(PredictSettings)
    def predict(self, data: Any, *, model: Any = None, **options: Unpack[PredictOptions]) -> list[Prediction]:
        """Label a text, a list of texts, a Corpus, or the file at a `pathlib.Path`.

        `model` is the run's own, where it cannot be loaded again by name.
        """
        trained, corpus, placed = self._rows(data, model, options)
        unit, passages, spans, read_spans = (
            self._result.method.unit,
            placed.passages,
            placed.spans,
            placed.spans,
        )
        if self.site.offset or trained.mask:
            found = find_positions(unit, passages, spans[:, 0], corpus, [self.site.offset], trained.mask)
            passages, spans, read_spans = (
                found.passages,
                found.spans[0][:, None],
                found.spans[self.site.offset][:, None],
            )
        encoding = encode(self._model, passages, unit, trained, samples=0, mask=trained.mask)
        kept = encoding.piece_counts > 0
        states = torch.cat(list(self._states(encoding.passages, encoding.rule, trained)))
        readable = (kept[read_spans] & (read_spans >= 0)).all(1)
        parts = [states[rows] for rows in (np.cumsum(kept) - 1)[read_spans[readable]].T]
        outputs = iter(self(join_spans(parts, unit == "text_pair")).tolist())
        places = [(passage, span) for passage in passages for span in passage.spans]
        return [
            self._prediction([places[span] for span in row], next(outputs) if is_readable else None)
            for row, is_readable in zip(spans, readable, strict=True)
        ]

    def _prediction(self, places: list[tuple[Passage, Span]], outputs: list[float] | None) -> Prediction:
        origin, text = (
            places[0][0].origin,
            " | ".join(passage.text[start:end] for passage, (start, end) in places),
        )
        if outputs is None:
            return Prediction(origin, text, None, {}, {})
        if not self.classes:
            return Prediction(
                origin, text, None, {}, dict(zip(self._result.data.outputs, outputs, strict=True))
            )
        probabilities = dict(zip(self.classes, outputs, strict=True))
        return Prediction(origin, text, max(probabilities, key=probabilities.__getitem__), probabilities, {})

    def token_scores(
        self, data: Any, wanted: str | None = None, *, model: Any = None, **options: Any
    ) -> tuple[TokenScores, str]:
        """Each text as (piece, probability) runs, and a legend. The probe reads every token on its own."""
        if not self.classes or self._result.method.unit in ("pair", "text_pair"):
            raise LayerprobeError(
                "--html colours tokens by a class of one word or text, which this run lacks."
            )
        wanted = wanted or (self.classes[1] if len(self.classes) == 2 else None)
        if wanted is not None and wanted not in self.classes:
            raise LayerprobeError(f"There is no class {wanted!r}. The probe knows: {listing(self.classes)}.")
        trained, _, placed = self._rows(data, model, options)
        if self.site.offset or trained.mask:
            raise LayerprobeError(
                "--html scores each token from its own state, and this probe reads another. Drop it."
            )
        passages = placed.passages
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
        return texts, f"{about}, with the probe of {self.site.label} applied to each token alone."

    def _rows(
        self, data: Any, model: Any, options: Mapping[str, Any]
    ) -> tuple[SweepSettings, Corpus, Placement]:
        settings = PredictSettings.of(options)
        trained = settings_of(self._result, settings)
        if model is not None or not isinstance(self._model, Model):
            self._model = model_of(self._result, self._model if model is None else model, trained)
        corpus = read_like_run([data] if isinstance(data, str) else data, settings, trained, self._result)
        unit = self._result.method.unit
        choices = trained.model_dump(include={"span", "index_from", "role"})
        choices["unit"] = "sentence" if unit == "text_pair" else unit
        if unit == "span" and not trained.span:  # the label's tags mark the spans
            choices["label"] = trained.label
        found, placed = unlabelled_rows(corpus, TargetSettings.of(choices))
        if found != unit:
            raise LayerprobeError(f"This probe reads a {unit} in each row, and the data gives a {found}.")
        return trained, corpus, placed

    def _states(self, passages: list[Encoded], rule: str, trained: SweepSettings) -> Iterator[Tensor]:
        site, sequences = self.site.in_model, [passage.ids for passage in passages]
        runner = fastest_runner(self._model, sequences, trained.batch_tokens)
        with progress("Predicting", sum(map(len, sequences))) as advance:
            for start in range(0, len(passages), _PASSAGES_AT_ONCE):
                some = passages[start : start + _PASSAGES_AT_ONCE]
                states = pooled_states(runner, some, rule, [site], advance)[site]
                if len(states):
                    check_range(states, site, self._model, trained.store_dtype)
                yield states.to(getattr(torch, trained.store_dtype)).float()  # rounded as in training
