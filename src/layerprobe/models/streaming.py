"""Running all the text through one block before any of it goes through the next, so that one block is in memory."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from layerprobe.errors import LayerprobeError
from layerprobe.models.clone import share_weights
from layerprobe.models.fast.kernels import with_fused_gelu, with_sound_gelu
from layerprobe.models.fast.packed_weights import Packing, block_packing, linear_layers
from layerprobe.models.fast.proof import ROUNDING
from layerprobe.models.loading import needing_memory
from layerprobe.models.model import Model
from layerprobe.models.on_demand.weights import DeferredWeight, named_tensors, put_tensor
from layerprobe.models.runner import Climber, can_pack, default_batch_tokens, is_worth_tuning
from layerprobe.progress import log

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

    def runner(self, shelf: Path | None = None) -> Climber:
        faster = self.model.with_trunk(self.trunk)
        return Climber(faster, self.tuning.batch_tokens, self.tuning.packs, shelf=shelf)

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


def proved_tuning(model: Model, sequences: Sequence[list[int]], batch_tokens: int | None) -> Tuning:
    """The fastest way to stream this model that gives a plain pass's states, or a refusal if there is none."""
    plain = Tuning(batch_tokens or default_batch_tokens(model))
    tuning = _fast_paths(model, sequences, plain)
    for candidate in dict.fromkeys([tuning, replace(tuning, packing=None)]):
        streamer = Streamer(model, candidate)
        with needing_memory(f"Even one block of {model.name}", "Try `--dtype bfloat16` or `--device cpu`."):
            fault = model.resuming_fault(
                streamer.runner().model, ROUNDING.get(model.dtype, 0), streamer.holding
            )
        if fault is None:
            return candidate
        log.debug("Streaming with %s is unsound: %s", candidate, fault)
    raise LayerprobeError(
        f"{model.name} cannot be run block by block: its blocks pass each other more than their outputs ({fault}). "
        "Add `--no-stream`, with fewer `--layers` or `--limit` if its states do not fit, or `--dtype bfloat16` if "
        "it does not."
    )


def _fast_paths(model: Model, sequences: Sequence[list[int]], plain: Tuning) -> Tuning:
    if not is_worth_tuning(model, sequences):
        return plain
    fuses_gelu = with_sound_gelu(model, model.trunk) is not model.trunk
    packs = sum(map(len, sequences)) >= _WORTH_PACKING and can_pack(model)
    return Tuning(plain.batch_tokens, packs, fuses_gelu, block_packing(model, plain.batch_tokens))
