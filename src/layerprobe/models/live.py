"""Editing a model that someone else is calling, with or without a KV cache."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerprobe.models.clone import replaced_method
from layerprobe.models.sites import Sites, trunk_of, visiting

Shift = Callable[[Tensor], Tensor]
"""Float32 states [tokens, width] to what is added to them."""


@dataclass(frozen=True)
class Places:
    """Where the tokens of one forward call stand in their whole sequences."""

    real: Tensor  # [batch, tokens] not padding
    first: Tensor  # [batch, tokens] a sequence's first real token
    column: Tensor  # [tokens] counting the cached tokens, and any padding
    prompt_end: Tensor  # [batch, 1] the column of the last prompt token


def shifted(states: Tensor, chosen: Tensor, shift: Shift) -> Tensor:
    """A copy of `states` [batch, tokens, width] with `shift` added where `chosen` [batch, tokens] holds."""
    chosen = chosen.to(states.device)
    edited, rows = states.clone(), states[chosen].float()
    edited[chosen] = (rows + shift(rows)).to(states.dtype)
    return edited


@contextmanager
def editing(
    network: Any, sites: Sites, shifts: Mapping[int, Shift], choose: Callable[[Places], Tensor]
) -> Iterator[None]:
    """Shift each layer's chosen tokens in every call. Within `generate`, the first call is the prompt."""
    trunk = trunk_of(network)
    prompt_end: Tensor | None = None
    chosen = torch.zeros(0)
    generating = False

    def locate(module: Any, args: tuple, kwargs: dict) -> None:
        nonlocal prompt_end, chosen
        real, first, column = _positions(
            dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        )
        if prompt_end is None or (not generating and column[0] == 0):
            prompt_end = (real * column).amax(1, keepdim=True)
        chosen = real & choose(Places(real, first, column, prompt_end))

    def generate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal generating, prompt_end
        generating, prompt_end = True, None
        try:
            return original(*args, **kwargs)
        finally:
            generating, prompt_end = False, None

    def visit(shift: Shift, states: Tensor) -> Tensor:
        return shifted(states, chosen, shift)

    with ExitStack() as undo:
        # Some heads call into the trunk's insides, and some users call the trunk alone.
        for module in {trunk} if network.config.is_encoder_decoder else {network, trunk}:
            undo.enter_context(module.register_forward_pre_hook(locate, with_kwargs=True))
        if hasattr(network, "generate"):
            undo.enter_context(replaced_method(network, "generate", partial(generate, network.generate)))
        undo.enter_context(
            visiting(trunk, sites, {layer: partial(visit, shift) for layer, shift in shifts.items()})
        )
        yield


def _positions(arguments: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    tokens = arguments.get("input_ids")
    tokens = arguments["inputs_embeds"] if tokens is None else tokens
    batch, length = tokens.shape[:2]
    caches = (arguments.get(name) for name in ("cache", "past_key_values"))
    cached = next((int(cache.get_seq_length()) for cache in caches if cache is not None), 0)
    column = torch.arange(cached, cached + length, device=tokens.device)
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    real = torch.ones(batch, length, dtype=torch.bool, device=tokens.device)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        real = mask[:, -length:].bool()
        return real, real & (mask.cumsum(1)[:, -length:] == 1), column
    return real, real & ((column if positions is None else positions) == 0), column
