"""Editing a model that someone else is calling, with or without a KV cache."""

import threading
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from layerprobe.errors import LayerprobeError
from layerprobe.network.discovery import trunk_of
from layerprobe.network.layout import Layout
from layerprobe.network.live.tracking import (
    Positions,
    Tracker,
    around_generate,
    generation_option,
    named_arguments,
)
from layerprobe.network.passes import ChosenTokens, Intervention, by_site, visiting
from layerprobe.site import Site


@contextmanager
def editing(network: Any, sites: Layout, intervention: Intervention, positions: Positions) -> Iterator[None]:
    """Edit these positions in every forward pass and `generate` call, of any thread, or refuse the call."""
    trunk, edits = trunk_of(network), by_site(intervention)
    of_thread = threading.local()

    # These are functions and not methods, so that a copy of the model shares them.
    def own() -> _Calls:
        if not hasattr(of_thread, "calls"):
            of_thread.calls = _Calls(Tracker(positions, " ".join(site.key for site in edits)))
        return of_thread.calls

    def before_pass(module: nn.Module, args: tuple, kwargs: dict) -> None:
        calls = own()
        calls.located = calls.tracker.locate(named_arguments(module.forward, args, kwargs))
        calls.replacements.clear()

    def visit(site: Site, states: Tensor) -> Tensor:
        calls = own()
        if calls.located is None:
            raise LayerprobeError(
                "An edit cannot tell which tokens these are. Call the model, not its parts."
            )
        calls.replacements.append((states, calls.located.apply(edits[site], states)))
        return calls.replacements[-1][1]

    def after_pass(module: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
        calls = own()
        if calls.located is not None:
            calls.tracker.mark(named_arguments(module.forward, args, kwargs), output)
            output = _showing(calls.replacements, output)
        calls.located = None
        calls.replacements.clear()
        return output

    @contextmanager
    def generating(arguments: Mapping[str, Any]) -> Iterator[None]:
        tracker = own().tracker
        # An encoder sees its whole prompt in one call, and a model may call generate again to draft for itself.
        if network.config.is_encoder_decoder or tracker.is_generating:
            yield
            return
        _check_decoding(network, arguments, positions)
        tracker.begin_generation(arguments)
        try:
            yield
        finally:
            tracker.end_generation()

    with ExitStack() as undo:
        # Some heads call into the trunk's insides, and some users call the trunk alone.
        for module in {trunk} if network.config.is_encoder_decoder else {network, trunk}:
            undo.enter_context(module.register_forward_pre_hook(before_pass, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(after_pass, with_kwargs=True, prepend=True))
        undo.enter_context(around_generate(network, generating, _refuse_continuous_batching))
        visitors = {site: partial(visit, site) for site in edits}
        undo.enter_context(visiting(trunk, sites, visitors, first=True))
        yield


@dataclass
class _Calls:
    """What is known of one thread's calls."""

    tracker: Tracker
    located: ChosenTokens | None = None
    # Of this pass: the states as they came, and as they left.
    replacements: list[tuple[Tensor, Tensor]] = field(default_factory=list)


def _showing(replacements: list[tuple[Tensor, Tensor]], output: Any) -> Any:
    """transformers notes a layer's states before they reach the next block, where they are edited."""
    if isinstance(output, Tensor):
        return next((after for before, after in replacements if before is output), output)
    if type(output) in (tuple, list):
        return type(output)(_showing(replacements, item) for item in output)
    if isinstance(output, MutableMapping) and output.get("hidden_states") is not None:
        output["hidden_states"] = _showing(replacements, output["hidden_states"])
    return output


def _check_decoding(network: Any, arguments: Mapping[str, Any], positions: Positions) -> None:
    """Guidance and token healing run other prompts than the one that `generate` was given."""
    for name, unused in (("guidance_scale", (None, 1)), ("token_healing", (None, False))):
        if positions.name != "all" and generation_option(network, arguments, name) not in unused:
            raise LayerprobeError(
                f"With {name}, generate runs other prompts than yours, so an edit cannot tell where they end. "
                "Leave it out, or use positions='all'."
            )


def _refuse_continuous_batching() -> None:
    raise LayerprobeError(
        "Continuous batching joins many texts in one row, so an edit cannot follow their tokens. "
        "Use generate with another cache."
    )
