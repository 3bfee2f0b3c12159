"""Running the model on finished texts, for a probe's outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layerprobe.activations.extraction import check_range
from layerprobe.activations.pooling import pooled_states
from layerprobe.models.alignment import Encoded
from layerprobe.models.model import Model
from layerprobe.models.pretrained import Pretrained
from layerprobe.models.runner import fastest_runner
from layerprobe.models.text_tokens import TextTokens
from layerprobe.probes.design import ArrayFeatures
from layerprobe.probes.sequence.features import TokenFeatures
from layerprobe.progress import progress
from layerprobe.site import Site
from layerprobe.studies.monitor.reading import Reader, TextsSoFar

_TOKENS_AT_ONCE = 20_000


@dataclass(frozen=True, repr=False)
class ProbeRunner:
    model: Pretrained
    site: Site
    reader: Reader
    batch_tokens: int | None = None

    @property
    def text_model(self) -> Model:
        """For scores of single tokens, which are refused for images and clips."""
        assert isinstance(self.model, Model)
        return self.model

    def span_states(self, passages: Sequence[Encoded], rule: str) -> Tensor:
        """[spans that have pieces, width], rounded as in training."""
        states = torch.cat([states for _, states in self._states(passages, rule)])
        return states.to(getattr(torch, self.reader.store_dtype)).float()

    def text_outputs(self, passages: Sequence[Encoded]) -> Tensor:
        """[passages that have pieces, outputs], each read token by token."""
        outputs = [self.reader.on_texts(texts) for _, texts in self._token_states(passages)]
        return torch.cat(outputs) if outputs else torch.empty(0, self.reader.fitted.outputs)

    def running_outputs(self, passages: Sequence[Encoded]) -> Iterator[Tensor]:
        """For each passage that has pieces, [its own pieces, outputs]: what a watch would show."""
        tokens = TextTokens(self.text_model, rendered=self.reader.reads_rendered_chats)
        for some, texts in self._token_states(passages):
            ids = [passage.ids[piece] for passage in some for piece in passage.own_pieces]
            visibility = TokenFeatures(
                ArrayFeatures(tokens.visible(ids)[:, None]), texts.starts, texts.lengths
            )
            found: dict[int, Tensor] = {}
            for rows in texts.batches(np.arange(len(some))):
                outputs = self._token_by_token(*texts.padded(rows), visibility.padded(rows)[0][..., 0].bool())
                found |= {row: own[: texts.lengths[row]] for row, own in zip(rows, outputs, strict=True)}
            yield from (found[row] for row in range(len(some)))

    def _token_by_token(self, states: Tensor, mask: Tensor, visible: Tensor) -> Tensor:
        so_far, outputs = TextsSoFar(self.reader, len(states)), []
        for column in range(states.shape[1]):
            so_far.add(states[:, column], mask[:, column], visible[:, column])
            outputs.append(so_far.outputs)
        return torch.stack(outputs, dim=1)

    def _token_states(self, passages: Sequence[Encoded]) -> Iterator[tuple[Sequence[Encoded], TokenFeatures]]:
        singles = [passage.piece_by_piece() for passage in passages if any(passage.pieces)]
        for some, states in self._states(singles, "last"):
            lengths = np.array([len(passage.pieces) for passage in some])
            yield some, TokenFeatures(ArrayFeatures(states), np.cumsum(lengths) - lengths, lengths)

    def _states(self, passages: Sequence[Encoded], rule: str) -> Iterator[tuple[Sequence[Encoded], Tensor]]:
        """A few passages at a time, with the states [spans that have pieces, width]."""
        if not passages:
            return
        site, lengths = self.site.in_model, np.array([len(passage.ids) for passage in passages])
        runner = fastest_runner(self.model, [passage.ids for passage in passages], self.batch_tokens)
        _, starts = np.unique((np.cumsum(lengths) - lengths) // _TOKENS_AT_ONCE, return_index=True)
        with progress("Predicting", int(lengths.sum())) as advance:
            for start, end in zip(starts, [*starts[1:], len(passages)], strict=True):
                states = pooled_states(runner, passages[start:end], rule, [site], advance)[site]
                if len(states):
                    check_range(states, site, self.model, self.reader.store_dtype)
                yield passages[start:end], states
