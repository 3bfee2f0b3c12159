"""Every site, read and edited at the same place by the same code.

Layer k is the input of block k+1, and the last layer is whatever module yields the model's final hidden
state. The parts of layer k are those of block k.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerprobe.models.batches import hiding_inner_padding
from layerprobe.models.clone import share_weights
from layerprobe.models.discovery.layers import find_layers
from layerprobe.models.discovery.watching import TrialInputs, input_of, searching_for, state_of
from layerprobe.models.layout import Layout, whole_of
from layerprobe.site import Site

Visitor = Callable[[Tensor], Tensor | None]
"""Gets a site's states [batch, tokens, width]; returns replacements, or None.

It must not edit them in place, and must copy what it keeps, since the block may go on to change them.
"""


class StopPass(Exception):
    """Raised by a visitor that has all it needs, to spare the layers above."""


def base_of(model: Any) -> Any:
    """The network without its head, or whatever peft has put around it."""
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    base = model.base_model
    if base is not model or _has_decoder(model) or model.get_output_embeddings() is None:
        return base
    # Llama 4 takes itself for its base, head and all.
    holders = [child for child in model.children() if model.get_input_embeddings() in child.modules()]
    return base_of(holders[0]) if holders and hasattr(holders[0], "base_model") else model


def trunk_of(model: Any) -> Any:
    """The part that turns token ids into hidden states, without any head."""
    return model.get_encoder() if _has_decoder(model) else base_of(model)


def _has_decoder(model: Any) -> bool:
    return getattr(model.config, "is_encoder_decoder", False)


def find_sites(model: Any) -> Layout:
    """Locate the layers, and confirm them against what transformers itself calls `hidden_states`."""
    trunk = share_weights(trunk_of(model), keep_hooks=False)
    remedy = "Record its modules by name with layerprobe.capture and probe them with sweep_arrays."
    with searching_for(f"the layers of {type(model).__name__}", remedy):
        return find_layers(trunk, TrialInputs.of_ids(trial_ids(trunk)))


def trial_ids(trunk: Any, length: int = 7) -> Tensor:
    """[2, length] token ids that differ only at the last position."""
    embeddings = trunk.get_input_embeddings().weight
    ids = torch.arange(length).repeat(2, 1) + min(1000, len(embeddings) // 2)
    ids[1, -1] += 1
    return (ids % len(embeddings)).to(embeddings.device)


@contextmanager
def visiting(
    trunk: nn.Module, layout: Layout, visitors: Mapping[Site, Visitor], *, first: bool = False
) -> Iterator[None]:
    """Call each site's visitor in every forward pass.

    Visitors run after the hooks that are already there, and see their edits. With `first` they run before
    those hooks, which then see the visitors' edits.
    """
    joined = _joining_heads(layout, visitors)
    if layout.holds_maps:
        joined = {site: partial(_visit_mean, visitor) for site, visitor in joined.items()}
    with ExitStack() as hooks:
        if layout.pads_inside:
            joined = hooks.enter_context(hiding_inner_padding(trunk, joined))
        own = threading.local()  # threads that call one model each count their own blocks

        def step(method: Callable[..., Any], *bound: Any) -> Callable[..., Any]:
            def hook(*call: Any) -> Any:
                if (
                    len(call) < 3
                ):  # torch gives no keywords to a hook that another thread is adding or removing
                    return None
                if not hasattr(own, "visit"):
                    own.visit = _Visit(joined, layout.depth)
                return method(own.visit, *bound, *call)

            return hook

        def before(name: str, hook: Callable[..., Any]) -> None:
            module = trunk.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True, prepend=first))

        def after(name: str, hook: Callable[..., Any]) -> None:
            hooks.enter_context(trunk.get_submodule(name).register_forward_hook(hook, prepend=first))

        before(layout.owner, step(_Visit.restart))
        for name in set(layout.blocks):
            before(name, step(_Visit.before_block))
        for site in joined:
            if site == Site(layout.depth):
                after(layout.final, step(_Visit.after_final))
            elif site.component != "residual":
                part = layout.part(site)
                if part.is_input:
                    before(part.module, step(_Visit.before_part, site))
                else:
                    after(part.module, step(_Visit.after_part, site))
        yield


class _Visit:
    """The hooks of one `visiting`. They count the blocks' calls, since one module may serve every layer."""

    def __init__(self, visitors: Mapping[Site, Visitor], depth: int) -> None:
        self._visitors, self._depth = visitors, depth
        self._block = 0  # the number of the one that is running, from 1
        self._grid = torch.Size()  # batch and tokens, which some blocks flatten inside

    def restart(self, *_: Any) -> None:
        self._block = 0

    def before_block(self, _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        states, visitor = input_of(args, kwargs), self._visitors.get(Site(self._block))
        self._block, self._grid = self._block + 1, states.shape[:2]
        return _with_input(args, kwargs, visitor(states) if visitor else None)

    def after_final(self, _: nn.Module, __: tuple, output: Any) -> Any:
        if self._block != self._depth:
            return None
        return _with_output(output, self._visitors[Site(self._depth)](state_of(output)))

    def before_part(self, site: Site, _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        return _with_input(args, kwargs, self._visit_part(site, input_of(args, kwargs)))

    def after_part(self, site: Site, _: nn.Module, __: tuple, output: Any) -> Any:
        return _with_output(output, self._visit_part(site, state_of(output)))

    def _visit_part(self, site: Site, states: Tensor) -> Tensor | None:
        if self._block != site.layer:
            return None
        edited = self._visitors[site](states.reshape(*self._grid, -1))
        # A copy, since Falcon adds to its MLP's output in place, and the visitor may use the tensor again.
        return None if edited is None else edited.reshape(states.shape).clone()


def _joining_heads(layout: Layout, visitors: Mapping[Site, Visitor]) -> dict[Site, Visitor]:
    """The same visitors, checked, with one for all the heads of a layer."""
    joined: dict[Site, Visitor] = {}
    heads: dict[Site, list[tuple[slice, Visitor]]] = defaultdict(list)
    for site, visitor in visitors.items():
        width = layout.width(site)
        if site.component == "head":
            start = (site.index or 0) * width
            heads[whole_of(site)].append((slice(start, start + width), visitor))
        else:
            joined[whole_of(site)] = visitor
    return joined | {site: partial(_visit_columns, own) for site, own in heads.items()}


def _visit_columns(visitors: list[tuple[slice, Visitor]], states: Tensor) -> Tensor | None:
    edited = None
    for columns, visitor in visitors:
        replacement = visitor(states[..., columns])
        if replacement is not None:
            edited = states.clone() if edited is None else edited
            edited[..., columns] = replacement
    return edited


def _visit_mean(visitor: Visitor, maps: Tensor) -> Tensor | None:
    """A feature map is shown as one token, its mean over space. A change to that moves every place alike."""
    mean = maps.mean((2, 3))
    edited = visitor(mean[:, None])
    return None if edited is None else maps + (edited[:, 0] - mean)[:, :, None, None]


def _with_input(args: tuple, kwargs: dict, states: Tensor | None) -> tuple[tuple, dict] | None:
    if states is None:
        return None
    return ((states, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": states})


def _with_output(output: Any, states: Tensor | None) -> Any:
    if states is None or isinstance(output, Tensor):
        return states
    return type(output)([states, *output[1:]])
