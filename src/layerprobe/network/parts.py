"""Finding each block's attention output, heads, MLP output and neurons.

Heads are the input of the attention's last projection, and neurons that of the MLP's. The two outputs are what
the block adds to the residual stream. Names only suggest a place: the values that pass through must confirm it.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from layerprobe.network.internals import attention_kernel
from layerprobe.network.layout import Absent, BlockParts, Part
from layerprobe.network.proof import InFloat32
from layerprobe.network.recording import Call, Recording, TrialInputs, same_values, searching_for, watch

_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_EXPERTS = re.compile("expert", re.IGNORECASE)
_ROUNDING = 1e-7
_CLEARLY = 100  # times smaller, the error of a sum is with a term that belongs in it than without

_NO_ATTENTION = Absent("its block has no single attention module that ends in a projection")
_NO_SOFTMAX = Absent("its attention is linear, or does not hand its heads' outputs to one projection")
_NO_MLP = Absent("its block has no single MLP that ends in a projection")
_NO_NEURONS = Absent("its block is a mixture of experts, in which each token meets different neurons")
_NOT_ADDED = Absent("its block does not simply add one such module's output to the residual stream")
_REPEATED = Absent("the module that holds it runs more than once in its block")


def find_parts(trunk: Any, trial: TrialInputs, blocks: Sequence[str]) -> list[BlockParts]:
    """For each block, in calling order. `trunk` is a private clone."""
    remedy = "Use `--site residual`, or record its modules by name with layerprobe.capture."
    with searching_for(f"the parts of the blocks of {type(trunk).__name__}", remedy):
        if attention_kernel(trunk.config) not in ("eager", "sdpa"):  # others cannot be watched
            trunk.set_attn_implementation("eager")
        with InFloat32():
            recording = watch(trunk, trial)
        return [_Block(call, recording, trunk).parts() for call in recording.calls if call.name in blocks]


class _Block:
    """One call of one block."""

    def __init__(self, block: Call, recording: Recording, trunk: nn.Module) -> None:
        self._block, self._mixings, self._trunk = block, recording.mixings, trunk
        self._calls = [call for call in recording.calls if block.holds(call)]
        self._projections = [call for call in self._calls if _is_projection(call)]
        named = [
            call
            for call in self._calls
            if _is_named(call, _ATTENTION) and any(map(call.holds, self._projections))
        ]
        self._attentions = [call for call in named if not any(other.holds(call) for other in named)]

    def parts(self) -> BlockParts:
        projection = self._attention_projection()
        attention = projection and self._after_norms(projection)
        if mixtures := self._mixtures():
            down = None
            candidates = [self._after_norms(mixture) for mixture in mixtures]
        else:
            # Beside attention that was not understood, as in MobileBERT's bottleneck, an MLP would be a guess.
            down = self._down_projection() if projection or not self._attentions else None
            candidates = [self._after_norms(down)] if down else []
        mlp = next((call for call in candidates if self._is_added(call, beside=attention)), None)

        parts: BlockParts = {"attention": _NO_ATTENTION, "head": _NO_ATTENTION}
        if projection and attention:
            is_added = self._is_added(attention, beside=mlp)
            parts["attention"] = self._part(attention, is_input=False) if is_added else _NOT_ADDED
            parts["head"] = self._heads(projection)
        parts["mlp"] = parts["neurons"] = _NOT_ADDED if candidates else _NO_MLP
        if mlp:
            parts["mlp"] = self._part(mlp, is_input=False)
        if mlp and down:
            parts["neurons"] = self._part(down, is_input=True)
        if mixtures:
            parts["neurons"] = _NO_NEURONS
        return parts

    def _attention_projection(self) -> Call | None:
        if len(self._attentions) != 1:
            return None
        last = [call for call in self._projections if self._attentions[0].holds(call)][-1]
        return last if self._is_like_stream(last.output) else None

    def _heads(self, projection: Call) -> Part | Absent:
        """They are counted as they run, since neither their number nor their width need follow the config."""
        mixings = [
            mixing for mixing in self._mixings if self._attentions[0].start < mixing.time < projection.start
        ]
        if len(mixings) != 1 or mixings[0].size != projection.input.numel():
            return _NO_SOFTMAX
        return self._part(projection, is_input=True, heads=mixings[0].heads)

    def _mixtures(self) -> list[Call]:
        """The modules that hold experts, or are experts, the outermost first."""
        experts = [call for call in self._calls if _is_named(call, _EXPERTS) or "experts." in call.name]
        holders = [call for call in self._calls if call in experts or any(map(call.holds, experts))]
        return [call for call in reversed(holders) if not self._is_in_attention(call)]

    def _down_projection(self) -> Call | None:
        """Of the projections back to the stream's width, the last of those with the widest input."""
        own = [
            call for call in self._projections if not self._is_in_attention(call) and not self._mixes(call)
        ]
        candidates = [call for call in own[1:] if self._is_like_stream(call.output)]
        return max(reversed(candidates), key=lambda call: call.input.shape[-1], default=None)

    def _is_in_attention(self, call: Call) -> bool:
        return any(attention is call or attention.holds(call) for attention in self._attentions)

    def _mixes(self, projection: Call) -> bool:
        """Whether it belongs to a module that mixes tokens by a convolution, as Mamba's does."""
        parent = self._trunk.get_submodule(projection.name.rpartition(".")[0])
        return any(weight.ndim > 2 for weight in parent.parameters())

    def _after_norms(self, call: Call) -> Call:
        """Gemma 2 and OLMo 2 normalise an output before they add it, and DINOv2 scales it."""
        for later in self._calls:
            if (
                later.start > call.end
                and _is_norm(later)
                and same_values(_rows(later.input), _rows(call.output))
            ):
                call = later
        return call

    def _is_added(self, call: Call, beside: Call | None) -> bool:
        """Whether some later state is a weighted sum of this output, the stream so far and the other output."""
        if not self._is_like_stream(call.output):
            return False
        if not call.output.any():
            return True
        norms = [norm for norm in self._calls if _is_norm(norm) and norm.end < call.start]
        earlier = [self._block.input, *(state for norm in norms for state in (norm.input, norm.output))]
        stream = list(filter(self._is_like_stream, [*earlier, beside.output] if beside else earlier))
        later = [*(other.input for other in self._calls if other.start > call.end), self._block.output]
        return any(
            _CLEARLY * _unexplained(total, [*stream, call.output])
            < min(_unexplained(total, stream), _unexplained(total, [call.output]))
            for total in filter(self._is_like_stream, later)
        )

    def _part(self, call: Call, *, is_input: bool, heads: int = 1) -> Part | Absent:
        states = call.input if is_input else call.output
        if sum(other.module is call.module for other in self._calls) > 1:
            return _REPEATED
        return Part(call.name, is_input, states.shape[-1], heads)

    def _is_like_stream(self, states: Any) -> bool:
        """Whether it is [batch, tokens, the block's width], or the same with the first two flattened."""
        stream = self._block.input
        return isinstance(states, Tensor) and states.shape in (stream.shape, stream.flatten(0, 1).shape)


def _is_projection(call: Call) -> bool:
    """A linear layer, or what wraps or quantises one."""
    weight = getattr(call.module, "weight", None)
    is_linear = isinstance(call.module, nn.Linear) or (isinstance(weight, Tensor) and weight.ndim == 2)
    reads_states = isinstance(call.input, Tensor) and call.input.is_floating_point()
    return is_linear and reads_states and not _is_norm(call)


def _is_norm(call: Call) -> bool:
    return type(call.module).__name__.lower().endswith(("norm", "layerscale"))


def _is_named(call: Call, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(f"{call.name.rpartition('.')[2]} {type(call.module).__name__}"))


def _rows(states: Any) -> Any:
    return states.flatten(0, -2) if isinstance(states, Tensor) and states.ndim > 2 else states


def _unexplained(total: Tensor, terms: list[Tensor]) -> float:
    """The share of `total` that no weighted sum of the terms gives. Each token counts alike, however large."""
    target, *columns = (_rows(states).cpu().double().nan_to_num(0, 0, 0) for states in (total, *terms))
    scale = target.norm(dim=1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    design = torch.stack([(column / scale).flatten() for column in columns], dim=1)
    wanted = (target / scale).reshape(-1, 1)
    fitted = design @ torch.linalg.lstsq(design, wanted, driver="gelsd").solution
    return max(float((wanted - fitted).norm()) / len(target) ** 0.5, _ROUNDING)
