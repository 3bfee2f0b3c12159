"""Running sequences through a model's trunk by the fastest path that gives the plain path's states."""

import mmap
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from layerprobe.devices import is_out_of_memory
from layerprobe.errors import LayerprobeError
from layerprobe.models.backbone import Backbone
from layerprobe.models.batches import PACKED_ROW, Batch, packed_batch, padded_batch
from layerprobe.models.clone import has_patched_forward, has_user_hooks
from layerprobe.models.fast.kernels import with_sound_kernels
from layerprobe.models.fast.proof import agree_in_float32
from layerprobe.models.model import Model
from layerprobe.models.passes import Saved, resumed_from
from layerprobe.models.pretrained import Pretrained
from layerprobe.models.sites import Visitor, trial_ids
from layerprobe.progress import log
from layerprobe.site import Site

_WORTH_TUNING = 2e11  # multiply-adds; below this, checking the fast paths costs more than they save


@dataclass
class Runner:
    """Sends many sequences through a network, a batch at a time."""

    model: Backbone
    batch_tokens: int
    packs: bool = False

    def states(
        self, sequences: Sequence[list[int]], sites: Sequence[Site]
    ) -> Iterator[tuple[Batch, dict[Site, Tensor]]]:
        """Yield each batch with its states [rows * length, width], halving batches that do not fit."""
        waiting = deque(self._batches(sequences))
        while waiting:
            try:
                found = self.run(waiting[0], sites)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._halve(waiting[0])
                left = sorted(member for batch in waiting for member in batch.members)
                waiting = deque(self.model.batches(sequences, left, self.batch_tokens, self.packs))
            else:
                yield waiting.popleft(), {site: found[site].flatten(0, 1) for site in sites}

    def run(self, batch: Batch, sites: Sequence[Site]) -> dict[Site, Tensor]:
        return self.model.run(self.model.arguments(batch), read=sites).states

    def _batches(self, sequences: Sequence[list[int]]) -> Iterable[Batch]:
        return self.model.batches(sequences, list(range(len(sequences))), self.batch_tokens, self.packs)

    def _halve(self, batch: Batch) -> None:
        if len(batch.ids) == 1 and not self.packs:
            raise LayerprobeError(
                f"Out of memory on one text of {batch.ids.numel():,} tokens. Try `--device cpu`. "
                "Or try `--dtype bfloat16` or `--device-map auto`."
            )
        self.packs &= len(batch.ids) > 1
        self.batch_tokens = max(1, batch.ids.numel() // 2)
        log.info("Out of memory: trying batches of %d tokens.", self.batch_tokens)


@dataclass
class Climber(Runner):
    """For one set of sequences. Asked for a higher layer than before, each batch carries on from where it was."""

    carries: bool = True  # False where the network cannot resume, so that every pass starts from the input
    shelf: Path | None = None  # a folder for the carried states, which otherwise wait in the host's memory
    edits: Callable[[Batch], Mapping[Site, Visitor]] = lambda _: {}  # for the layers above them to see
    _laid_out: list[Batch] = field(default_factory=list, init=False)
    _carried: dict[Batch, Saved] = field(default_factory=dict, init=False)

    def states(
        self, sequences: Sequence[list[int]], sites: Sequence[Site]
    ) -> Iterator[tuple[Batch, dict[Site, Tensor]]]:
        done = []
        for batch, found in super().states(sequences, sites):
            done.append(batch)
            yield batch, found
        self._laid_out = done
        self._let_go(self._carried.keys() - done)  # those that were halved

    def run(self, batch: Batch, sites: Sequence[Site]) -> dict[Site, Tensor]:
        bases = [resumed_from(site) for site in sites]
        start = self._start(batch, min(bases))
        reached = start.layer if start else 0
        edits = {site: edit for site, edit in self.edits(batch).items() if resumed_from(site) >= reached}
        rises = self.carries and max(bases) > reached
        read = [*sites, Site(max(bases))] if rises else sites
        done = self.model.run(self.model.arguments(batch), read=read, edits=edits, start=start)
        if rises:
            self._carry(batch, done.saved(max(bases)))
        return done.states

    def restart(self) -> None:
        """Let go of the carried states."""
        self._let_go(list(self._carried))

    def _let_go(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            del self._carried[batch]
            if self.shelf:
                self._file(batch).unlink(missing_ok=True)

    def _batches(self, sequences: Sequence[list[int]]) -> Iterable[Batch]:
        return self._laid_out or super()._batches(sequences)

    def _start(self, batch: Batch, highest: int) -> Saved | None:
        saved = self._carried.get(batch)
        if saved is None or saved.layer > highest:
            return None
        return replace(saved, states=load_file(self._file(batch))["states"]) if self.shelf else saved

    def _carry(self, batch: Batch, saved: Saved) -> None:
        states, earlier = saved.states, self._carried.get(batch)
        if self.shelf:
            save_file({"states": states.contiguous()}, self._file(batch))
            held = torch.empty(0)
        elif earlier and (earlier.states.shape, earlier.states.dtype) == (states.shape, states.dtype):
            held = earlier.states.copy_(states)
        else:
            held = _empty_off_the_heap(states).copy_(states)
        self._carried[batch] = replace(saved, states=held)

    def _file(self, batch: Batch) -> Path:
        assert self.shelf
        return self.shelf / f"{id(batch)}.carried"


def _empty_off_the_heap(like: Tensor) -> Tensor:
    """In the host's memory. Lasting buffers among a pass's short-lived ones would pin as much again of the heap."""
    pages = mmap.mmap(-1, like.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)


def default_batch_tokens(model: Pretrained) -> int:
    return 1024 if model.device.type == "cpu" else 8192


def plain_runner(model: Pretrained, batch_tokens: int | None = None) -> Runner:
    return Runner(model, batch_tokens or default_batch_tokens(model))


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
    return Runner(model.with_trunk(trunk), plain.batch_tokens, can_pack(model))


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
            states = plain_runner(model).run(batch, [last])[last].flatten(0, 1)
            by_text |= {text: states[place] for text, place in zip(batch.members, batch.places, strict=True)}
        return torch.cat([by_text[text] for text in checked])

    alone = [padded_batch(texts, [text], model.pad_id) for text in checked]
    packed = [packed_batch(texts, [[0], [3, 1, 2]], model.pad_id)]
    return agree_in_float32(partial(last_states, alone), partial(last_states, packed))
