"""Running sequences through a model's trunk by the fastest path that gives the plain path's states."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerprobe.devices import is_out_of_memory
from layerprobe.errors import LayerprobeError
from layerprobe.models.backbone import Backbone
from layerprobe.models.batches import PACKED_ROW, Batch, packed_batch, padded_batch
from layerprobe.models.clone import has_patched_forward, has_user_hooks
from layerprobe.models.fast.kernels import with_sound_kernels
from layerprobe.models.fast.proof import agree_in_float32
from layerprobe.models.model import Model
from layerprobe.models.pretrained import Pretrained
from layerprobe.models.sites import StopPass, trial_ids, visiting
from layerprobe.progress import log
from layerprobe.site import Site

_WORTH_TUNING = 2e11  # multiply-adds; below this, checking the fast paths costs more than they save


@dataclass
class Runner:
    model: Backbone
    trunk: Any
    batch_tokens: int
    packs: bool = False

    def states(
        self, sequences: Sequence[list[int]], sites: Sequence[Site]
    ) -> Iterator[tuple[Batch, dict[Site, Tensor]]]:
        """Yield each batch with its states [rows * length, width], halving batches that do not fit."""
        waiting = set(range(len(sequences)))
        while waiting:
            for batch in self.model.batches(sequences, sorted(waiting), self.batch_tokens, self.packs):
                try:
                    captured = self.run(batch, sites)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    self._halve(batch)
                    break
                waiting.difference_update(batch.members)
                yield batch, captured

    def run(self, batch: Batch, sites: Sequence[Site]) -> dict[Site, Tensor]:
        """One forward pass, stopped as soon as every site has been seen."""
        captured: dict[Site, Tensor] = {}
        wanted = len(set(sites))  # to look at `visitors` instead would make a cycle that holds the states

        def keep(site: Site, states: Tensor) -> None:
            captured[site] = states.flatten(0, 1).clone()  # a block may go on to change it in place
            if len(captured) == wanted:
                raise StopPass

        visitors = {site: partial(keep, site) for site in sites}
        with torch.inference_mode(), visiting(self.trunk, self.model.sites, visitors), suppress(StopPass):
            self.trunk(**self.model.arguments(batch))
        return captured

    def _halve(self, batch: Batch) -> None:
        if len(batch.ids) == 1 and not self.packs:
            raise LayerprobeError(
                f"Out of memory on one text of {batch.ids.numel():,} tokens. Try --dtype bfloat16, "
                "--device-map auto, or --device cpu."
            )
        self.packs &= len(batch.ids) > 1
        self.batch_tokens = max(1, batch.ids.numel() // 2)
        log.info("Out of memory: trying batches of %d tokens.", self.batch_tokens)


def default_batch_tokens(model: Pretrained) -> int:
    return 1024 if model.device.type == "cpu" else 8192


def plain_runner(model: Pretrained, batch_tokens: int | None = None) -> Runner:
    return Runner(model, model.trunk, batch_tokens or default_batch_tokens(model))


def fastest_runner(
    model: Pretrained, sequences: Sequence[list[int]], batch_tokens: int | None = None
) -> Runner:
    """Try the fast paths where the job is large enough to repay it. A user's hooks get the plain path."""
    if isinstance(model, Model) and is_worth_tuning(model, sequences):
        return tuned_runner(model, batch_tokens)
    return plain_runner(model, batch_tokens)


def is_worth_tuning(model: Model, sequences: Sequence[list[int]]) -> bool:
    work = sum(map(len, sequences)) * 12 * model.sites.depth * model.sites.widths[0] ** 2
    return work >= _WORTH_TUNING and not has_user_hooks(model.trunk) and not has_patched_forward(model.trunk)


def tuned_runner(model: Model, batch_tokens: int | None = None) -> Runner:
    """Adopt each fast path that is proved on this model. The user's texts play no part in that."""
    plain = plain_runner(model, batch_tokens)
    trunk = with_sound_kernels(model, model.trunk, plain.batch_tokens)
    return replace(plain, trunk=trunk, packs=can_pack(model))


def can_pack(model: Model) -> bool:
    """Whether texts get the same states in packed rows as alone, on two rows built to show that they do not."""
    if not model.sites.causal or (model.max_tokens or PACKED_ROW) < PACKED_ROW:
        return False
    # A sliding window, which a packed row's mask would overrule, shows on the longest text that is packed.
    longest = trial_ids(model.trunk, PACKED_ROW)[0].tolist()
    # A convolution or a recurrence ignores the mask, and carries the text before into this one.
    stranger = longest[1:5]
    # ALiBi counts distances along the row, and this text goes on at the far end from where it began.
    branch = longest[:2] + longest[3:7]
    filler = longest[:-8]
    texts = [longest, stranger, branch, filler]
    checked, last = [0, 1, 2], Site(model.sites.depth)

    def last_states(batches: list[Batch]) -> Tensor:
        by_text: dict[int, Tensor] = {}
        for batch in batches:
            states = plain_runner(model).run(batch, [last])[last]
            by_text |= {text: states[place] for text, place in zip(batch.members, batch.places, strict=True)}
        return torch.cat([by_text[text] for text in checked])

    alone = [padded_batch(texts, [text], model.pad_id) for text in checked]
    packed = [packed_batch(texts, [[0], [3, 1, 2]], model.pad_id)]
    return agree_in_float32(partial(last_states, alone), partial(last_states, packed))
