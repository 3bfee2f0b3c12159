"""Running all the text through one block before any of it goes through the next.

Each step calls the whole trunk, so that masks and positions are the architecture's own. The blocks below are
skipped, and the last of them hands on what it gave in the step before.
"""

import mmap
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from layerprobe.devices import is_out_of_memory
from layerprobe.errors import LayerprobeError
from layerprobe.models.batches import Batch, padded_batch
from layerprobe.models.clone import replaced_method, share_weights
from layerprobe.models.discovery.watching import input_of, state_of
from layerprobe.models.fast.kernels import with_fused_gelu, with_sound_gelu
from layerprobe.models.fast.packed_weights import Packing, block_packing, linear_layers
from layerprobe.models.fast.proof import ROUNDING
from layerprobe.models.model import Model
from layerprobe.models.on_demand.weights import DeferredWeight, named_tensors, put_tensor
from layerprobe.models.runner import Runner, can_pack, default_batch_tokens, is_worth_tuning, plain_runner
from layerprobe.models.sites import trial_ids
from layerprobe.progress import log
from layerprobe.site import Site

_WORTH_PACKING = 5000  # tokens; the proof runs 400, and reads every weight four times


@dataclass(frozen=True)
class Tuning:
    """The fast paths that were proved on a model. They hold for its twins too."""

    batch_tokens: int
    packs: bool = False
    fuses_gelu: bool = False
    packing: Packing | None = None


class Streamer:
    """A private clone of a model's trunk, with at most one block made ready to run."""

    def __init__(self, model: Model, tuning: Tuning) -> None:
        self.model, self.tuning = model, tuning
        self.trunk = with_fused_gelu(model.trunk) if tuning.fuses_gelu else share_weights(model.trunk)

    def runner(self, shelf: Path | None = None) -> "CarryingRunner":
        return CarryingRunner(self.model, self.trunk, self.tuning.batch_tokens, self.tuning.packs, shelf)

    @contextmanager
    def holding(self, layer: int) -> Iterator[None]:
        """Block number `layer`, from 1, has its weights in memory and laid out. That changes only the speed."""
        with ExitStack() as undo:
            if layer:
                self._hold(self.trunk.get_submodule(self.model.sites.blocks[layer - 1]), undo)
            yield

    def _hold(self, block: nn.Module, undo: ExitStack) -> None:
        packing = self.tuning.packing
        packed = linear_layers(block) if packing else {}
        deferred = {name: like for name, like in named_tensors(block) if isinstance(like, DeferredWeight)}
        for name, weight in deferred.items():
            if name.removesuffix(".weight") not in packed:  # laying a weight out makes a copy of its own
                undo.callback(put_tensor, block, name, weight)
                put_tensor(block, name, weight.fetched())
        for name, plain in packed.items():
            assert packing is not None
            undo.callback(block.set_submodule, name, plain)
            block.set_submodule(name, packing(plain))
        for weight in deferred.values():
            weight.source.forget()


@dataclass
class _Trip:
    """One batch on its way through the blocks."""

    batch: Batch
    shelf: Path | None  # a file for its states, which otherwise wait in the host's memory
    extra_counts: list[int | None] = field(default_factory=list)  # for each block done, its further outputs
    _states: Tensor | None = None
    _extras: tuple = ()  # what the last block gave besides its states, such as T5's position bias

    def restart(self) -> None:
        self.extra_counts, self._states, self._extras = [], None, ()

    def carry(self, output: Any) -> None:
        states = state_of(output)
        if self.shelf is not None:
            safetensors.torch.save_file({"states": states.contiguous()}, self.shelf)
        else:
            held = self._states
            if held is None or (held.shape, held.dtype) != (states.shape, states.dtype):
                held = _empty_off_the_heap(states)
            self._states = held.copy_(states)
        self._extras = () if isinstance(output, Tensor) else tuple(output[1:])
        self.extra_counts.append(None if isinstance(output, Tensor) else len(self._extras))

    def output_of(self, block: int, given: Tensor) -> Any:
        """Of a block that is done, counted from 0. Only the last one's is real, and only it is used."""
        extra_count = self.extra_counts[block]
        if block < len(self.extra_counts) - 1:
            return given if extra_count is None else (given, *[None] * extra_count)
        carried = safetensors.torch.load_file(self.shelf)["states"] if self.shelf else self._states
        assert carried is not None
        states = carried.to(given.device, copy=True)
        return states if extra_count is None else (states, *self._extras)


def _empty_off_the_heap(like: Tensor) -> Tensor:
    """In the host's memory. Lasting buffers among a pass's short-lived ones would pin as much again of the heap."""
    pages = mmap.mmap(-1, like.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)


@dataclass
class CarryingRunner(Runner):
    """For one set of sequences. Asked for a later layer than before, it carries on from where it stopped."""

    shelf: Path | None = None  # a folder for the states between blocks, if they do not fit in memory
    _trips: list[_Trip] = field(default_factory=list, init=False)

    def states(
        self, sequences: Sequence[list[int]], sites: Sequence[Site]
    ) -> Iterator[tuple[Batch, dict[Site, Tensor]]]:
        """`sites` are all of one layer."""
        waiting = deque(self._trips or self._new_trips(sequences, list(range(len(sequences)))))
        done = []
        while waiting:
            trip = waiting.popleft()
            try:
                captured = self._advance(trip, sites)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._halve(trip.batch)
                waiting.extendleft(self._new_trips(sequences, trip.batch.members))
                continue
            done.append(trip)
            yield trip.batch, captured
        self._trips = done

    def restart(self) -> None:
        """Let go of the carried states."""
        for trip in self._trips:
            trip.restart()
            if trip.shelf:
                trip.shelf.unlink(missing_ok=True)

    def _new_trips(self, sequences: Sequence[list[int]], members: list[int]) -> list[_Trip]:
        batches = self.model.batches(sequences, sorted(members), self.batch_tokens, self.packs)
        return [_Trip(batch, self.shelf and self.shelf / f"{uuid.uuid4().hex}.carried") for batch in batches]

    def _advance(self, trip: _Trip, sites: Sequence[Site]) -> dict[Site, Tensor]:
        layer = sites[0].layer
        if not layer:  # no block runs, so what is carried can stay
            return self.run(trip.batch, sites)
        if len(trip.extra_counts) >= layer:
            trip.restart()
        skipped, calls = len(trip.extra_counts), count()

        def block(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if (number := next(calls)) < skipped:
                return trip.output_of(number, input_of(args, kwargs))
            output = forward(*args, **kwargs)
            trip.carry(output)
            return output

        with ExitStack() as patches:
            for module in map(self.trunk.get_submodule, set(self.model.sites.blocks)):
                patches.enter_context(replaced_method(module, "forward", partial(block, module.forward)))
            return self.run(trip.batch, list({*sites, Site(layer)}))  # so that the block runs to its end


def proved_tuning(model: Model, sequences: Sequence[list[int]], batch_tokens: int | None) -> Tuning:
    """The fastest way to stream this model that gives a plain pass's states, or a refusal if there is none."""
    plain = Tuning(batch_tokens or default_batch_tokens(model))
    tuning = _fast_paths(model, sequences, plain)
    texts = [trial_ids(model.trunk, length)[0].tolist()[start:] for length, start in ((7, 0), (6, 1), (9, 3))]
    trial = [padded_batch(texts, members, model.pad_id) for members in ([0, 1], [2])]
    layers = [Site(layer) for layer in range(model.sites.depth + 1)]
    expected = [plain_runner(model).run(batch, layers) for batch in trial]
    for candidate in dict.fromkeys([tuning, replace(tuning, packing=None)]):
        fault = _fault(Streamer(model, candidate), trial, expected)
        if fault is None:
            return candidate
        log.debug("Streaming with %s is unsound: %s", candidate, fault)
    raise LayerprobeError(
        f"{model.name} cannot be run block by block: its blocks pass each other more than their outputs ({fault}). "
        "Add --no-stream, with fewer --layers or --limit if its states do not fit, or --dtype bfloat16 if it does not."
    )


def _fast_paths(model: Model, sequences: Sequence[list[int]], plain: Tuning) -> Tuning:
    if not is_worth_tuning(model, sequences):
        return plain
    fuses_gelu = with_sound_gelu(model, model.trunk) is not model.trunk
    packs = sum(map(len, sequences)) >= _WORTH_PACKING and can_pack(model)
    return Tuning(plain.batch_tokens, packs, fuses_gelu, block_packing(model, plain.batch_tokens))


def _fault(streamer: Streamer, batches: list[Batch], expected: list[dict[Site, Tensor]]) -> str | None:
    """Two batches take turns, so that anything which a block leaves behind for the next is overwritten."""
    runner, trips = streamer.runner(), [_Trip(batch, None) for batch in batches]
    tolerance = ROUNDING.get(streamer.model.dtype, 0)
    for layer in range(1, streamer.model.sites.depth + 1):
        site = Site(layer)
        try:
            with streamer.holding(layer):
                found = torch.cat([runner._advance(trip, [site])[site] for trip in trips]).float()
        except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise LayerprobeError(
                    f"Not even one block of {streamer.model.name} fits in the device's memory. "
                    "Try --dtype bfloat16 or --device cpu."
                ) from error
            return f"block {layer} fails without those before it: {type(error).__name__}"
        plain = torch.cat([states[site] for states in expected]).float()
        # A model that gives NaN by both paths passes here, and is reported with the text that shows it.
        is_same = (found - plain).norm(dim=-1) <= tolerance * plain.norm(dim=-1)
        if not (is_same | ~plain.isfinite().all(-1)).all():
            return f"layer {layer} comes out differently"
    return None
