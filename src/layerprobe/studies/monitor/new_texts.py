"""A probe's predictions for new data: a label for each row, or each text with its scores laid on it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layerprobe.activations.states import join_spans
from layerprobe.data.corpus import Corpus
from layerprobe.data.targets.placement import PlacedRows
from layerprobe.data.targets.positions import find_positions
from layerprobe.data.targets.selection import unlabelled_rows
from layerprobe.errors import LayerprobeError
from layerprobe.models.alignment import Encoding
from layerprobe.models.backbones import encode_inputs
from layerprobe.models.tokens import tokenize
from layerprobe.passage import Passage, Span
from layerprobe.progress import log
from layerprobe.results.provenance import Unit
from layerprobe.settings.data import TargetSettings
from layerprobe.settings.sweep import SweepSettings
from layerprobe.studies.inputs.scored_text import ScoredText, scored_spans, scored_text
from layerprobe.studies.monitor.offline import ProbeRunner


@dataclass(frozen=True, repr=False)
class NewTexts:
    probe_runner: ProbeRunner
    trained: SweepSettings
    unit: Unit
    corpus: Corpus
    placed: PlacedRows

    @classmethod
    def of(cls, probe_runner: ProbeRunner, trained: SweepSettings, unit: Unit, corpus: Corpus) -> "NewTexts":
        choices = trained.model_dump(include={"span", "index_from", "role"})
        if not corpus.medium:
            choices["unit"] = "sentence" if unit == "text_pair" else unit
        if unit == "span" and not trained.span:  # the label's tags mark the spans
            choices["label"] = trained.label
        found, placed = unlabelled_rows(corpus, TargetSettings.of(choices))
        if found != unit:
            raise LayerprobeError(f"This probe reads a {unit} in each row, and the data gives a {found}.")
        for warning in placed.warnings:
            log.warning("%s", warning)
        return cls(probe_runner, trained, unit, corpus, placed)

    def encoding(self) -> Encoding:
        encoding = encode_inputs(
            self.probe_runner.model, self.placed.passages, self.unit, self.trained, samples=0
        )
        encoding.warn()
        return encoding

    def places(self) -> list[list[tuple[Passage, Span]]]:
        """The one or two spans of each row."""
        spans = [(passage, span) for passage in self.placed.passages for span in passage.spans]
        return [[spans[span] for span in row] for row in self.placed.spans]

    def outputs(self) -> tuple[Tensor, np.ndarray]:
        """[readable rows, outputs], and which of all the rows have tokens to read [rows]."""
        trained, offset = self.trained, self.probe_runner.site.offset
        passages, spans = self.placed.passages, self.placed.spans
        if offset or trained.mask:
            found = find_positions(self.unit, passages, spans[:, 0], self.corpus, [offset], trained.mask)
            passages, spans = found.passages, found.spans[offset][:, None]
        encoding = encode_inputs(
            self.probe_runner.model, passages, self.unit, trained, samples=0, mask=trained.mask
        )
        encoding.warn()
        kept = encoding.piece_counts > 0
        readable = (kept[spans] & (spans >= 0)).all(1)
        rows = (np.cumsum(kept) - 1)[spans[readable]]
        if trained.reads_tokens:
            return self.probe_runner.text_outputs(encoding.passages)[rows[:, 0]], readable
        states = self.probe_runner.span_states(encoding.passages, encoding.rule)
        joined = join_spans([states[column] for column in rows.T], self.unit == "text_pair")
        return self.probe_runner.reader.fitted(joined), readable

    def with_row_scores(self, column: int | None) -> list[ScoredText]:
        """Each word, span or whole text with its own probability of one class, or of its likeliest."""
        logits, readable = self.outputs()
        owners = [number for number, passage in enumerate(self.placed.passages) for _ in passage.spans]
        spans = [span for passage in self.placed.passages for span in passage.spans]
        scored: list[list[tuple[Span, float]]] = [[] for _ in self.placed.passages]
        for span, score in zip(self.placed.spans[readable, 0], _probabilities(logits, column), strict=True):
            scored[owners[span]].append((spans[span], score))
        return [
            scored_spans(p.text, _joining_equals(own))
            for p, own in zip(self.placed.passages, scored, strict=True)
        ]

    def with_running_scores(self, column: int | None) -> list[ScoredText]:
        """Each token with the same probability for the text that ends there."""
        encoded = self.encoding().passages
        running = iter(list(self.probe_runner.running_outputs(encoded)))
        tokenized = tokenize(self.probe_runner.text_model, self.placed.passages, bos=self.trained.bos)
        texts = []
        for passage, tokens in zip(encoded, tokenized, strict=True):
            scores = _probabilities(next(running), column) if any(passage.pieces) else []
            known = [pair for pair in zip(passage.own_pieces, scores, strict=True) if not np.isnan(pair[1])]
            texts.append(scored_text(tokens, known))
        return texts


def _joining_equals(scored: list[tuple[Span, float]]) -> list[tuple[Span, float]]:
    """In order. Words that share one token share its score, and are shown as one."""
    joined: list[tuple[Span, float]] = []
    for (start, end), score in sorted(scored):
        if joined and joined[-1][0][1] == start and math.isclose(joined[-1][1], score, rel_tol=1e-6):
            start = joined.pop()[0][0]
        joined.append(((start, end), score))
    return joined


def _probabilities(logits: Tensor, column: int | None) -> list[float]:
    probabilities = torch.softmax(logits, dim=1)
    return (probabilities.amax(1) if column is None else probabilities[:, column]).tolist()
