"""Layer k, read and edited at the same place by the same code.

Layer k is the input of block k+1, and the last layer is whatever module yields the model's final hidden
state. Sites are found by watching a short forward pass, so no architecture is named here.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerprobe.errors import LayerprobeError
from layerprobe.models.clone import share_weights

Visitor = Callable[[Tensor], Tensor | None]
"""Gets a layer's states [batch, tokens, width]; returns replacements, or None. Must not edit in place."""


class StopPass(Exception):
    """Raised by a visitor that has all it needs, to spare the layers above."""


@dataclass(frozen=True)
class Sites:
    """Module names are relative to the trunk."""

    owner: str  # runs once a pass, around the blocks
    blocks: tuple[str, ...]  # in calling order; ALBERT repeats one
    final: str
    widths: tuple[int, ...]  # of layers 0 to depth
    unused: tuple[str, ...]  # modules that run after the last layer, such as a pooler
    causal: bool

    @property
    def depth(self) -> int:
        return len(self.blocks)


def trunk_of(model: Any) -> Any:
    """The part that turns token ids into hidden states, without any head."""
    return model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model.base_model


def state_of(output: Any) -> Any:
    """Blocks return either the states or a tuple that starts with them."""
    return output[0] if isinstance(output, tuple | list) and output else output


@contextmanager
def visiting(trunk: nn.Module, sites: Sites, visitors: Mapping[int, Visitor]) -> Iterator[None]:
    """Call each layer's visitor in every forward pass. The innermost context's visitors run first."""
    calls = 0

    def restart(*_: Any) -> None:
        nonlocal calls
        calls = 0

    def before_block(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        nonlocal calls
        layer, calls = calls, calls + 1
        edited = visitors[layer](_input_of(args, kwargs)) if layer in visitors else None
        if edited is None:
            return None
        return ((edited, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": edited})

    def after_final(_: nn.Module, __: tuple, output: Any) -> Any:
        edited = visitors[sites.depth](state_of(output)) if calls == sites.depth else None
        if edited is None or isinstance(output, Tensor):
            return edited
        return type(output)([edited, *output[1:]])

    with ExitStack() as hooks:
        hooks.enter_context(trunk.get_submodule(sites.owner).register_forward_pre_hook(restart))
        for name in set(sites.blocks):
            block = trunk.get_submodule(name)
            hooks.enter_context(block.register_forward_pre_hook(before_block, with_kwargs=True, prepend=True))
        if sites.depth in visitors:
            final = trunk.get_submodule(sites.final)
            hooks.enter_context(final.register_forward_hook(after_final, prepend=True))
        yield


def find_sites(model: Any) -> Sites:
    """Locate the layers, and confirm them against what transformers itself calls `hidden_states`."""
    trunk = share_weights(trunk_of(model), keep_hooks=False)
    try:
        with torch.inference_mode():
            return _discover(trunk)
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise LayerprobeError(
            f"Cannot find the layers of {type(model).__name__}: {str(error).splitlines()[0]} "
            "Record its modules by name with layerprobe.capture and probe them with sweep_arrays."
        ) from error


def trial_ids(trunk: Any, length: int = 7) -> Tensor:
    """[2, length] token ids that differ only at the last position."""
    embeddings = trunk.get_input_embeddings().weight
    ids = torch.arange(length).repeat(2, 1) + min(1000, len(embeddings) // 2)
    ids[1, -1] += 1
    return (ids % len(embeddings)).to(embeddings.device)


def _input_of(args: tuple, kwargs: dict) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def _discover(trunk: Any) -> Sites:
    ids = trial_ids(trunk)
    finished: list[tuple[str, Any, Any]] = []  # name, input and output of each call, as it returns

    def record(name: str, _: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        finished.append((name, _input_of(args, kwargs), state_of(output)))

    for name, module in trunk.named_modules():
        module.register_forward_hook(partial(record, name), with_kwargs=True)
    output = trunk(input_ids=ids, attention_mask=torch.ones_like(ids), output_hidden_states=True)
    last = output.last_hidden_state
    owner, block_calls = _block_calls(trunk, finished)
    states = [finished[call][1] for call in block_calls] + [last]
    if not all(isinstance(state, Tensor) and state.shape[:-1] == ids.shape for state in states):
        raise ValueError("its blocks do not hold one vector for each token.")

    reported = output.get("hidden_states") or ()
    # Mamba leaves the embeddings out of its report.
    if len(reported) == len(states) and not any(all(map(_same, states[k:-1], reported)) for k in (0, 1)):
        raise ValueError("its blocks' inputs are not the hidden states that it reports.")
    finals = [call for call in range(block_calls[-1], len(finished)) if _same(finished[call][2], last)]
    if not finals:
        raise ValueError("no module yields its last hidden state.")
    earlier = {name for name, _, _ in finished[: finals[0] + 1]}
    later = [name for name, _, _ in finished[finals[0] + 1 :]]
    change = (last[0] - last[1]).float().norm(dim=-1)
    return Sites(
        owner=owner,
        blocks=tuple(finished[call][0] for call in block_calls),
        final=finished[finals[0]][0],
        widths=tuple(state.shape[-1] for state in states),
        unused=tuple(n for n in later if n and not any(f"{e}.".startswith(f"{n}.") for e in earlier)),
        causal=bool(change[:-1].max() <= 1e-4 * change[-1]),
    )


def _block_calls(trunk: Any, finished: list[tuple[str, Any, Any]]) -> tuple[str, list[int]]:
    """The outermost module list whose members run as many times as the model has layers."""
    depth = trunk.config.get_text_config().num_hidden_layers
    for name, module in trunk.named_modules():
        if isinstance(module, nn.ModuleList):
            calls = [
                call for call, (called, _, _) in enumerate(finished) if called.rpartition(".")[0] == name
            ]
            if len(calls) == depth > 0:
                return name.rpartition(".")[0], calls
    raise ValueError(f"it has no list of blocks that runs {depth} times.")


def _same(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape):
        return False
    return torch.allclose(first.to(second), second, rtol=0, atol=0, equal_nan=True)
