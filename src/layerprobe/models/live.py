"""Editing a model that someone else is calling, with or without a KV cache."""

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn

from layerprobe.errors import LayerprobeError
from layerprobe.models.clone import replaced_method
from layerprobe.models.edit import ChosenTokens, Intervention, by_site
from layerprobe.models.layout import Layout
from layerprobe.models.places import Positions, Tracker
from layerprobe.models.sites import trunk_of, visiting
from layerprobe.site import Site


@contextmanager
def editing(network: Any, sites: Layout, intervention: Intervention, positions: Positions) -> Iterator[None]:
    """Edit these positions in every forward pass and `generate` call, or refuse the call."""
    trunk, edits = trunk_of(network), by_site(intervention)
    tracker = Tracker(positions, " ".join(site.key for site in edits))
    located: ChosenTokens | None = None
    replacements: list[tuple[Tensor, Tensor]] = []  # of this pass: the states as they came, and as they left

    # These are functions and not methods, so that a copy of the model shares them.
    def before_pass(module: nn.Module, args: tuple, kwargs: dict) -> None:
        nonlocal located
        located = tracker.locate(_named(module.forward, args, kwargs))
        replacements.clear()

    def visit(site: Site, states: Tensor) -> Tensor:
        if located is None:
            raise LayerprobeError(
                "An edit cannot tell which tokens these are. Call the model, not its parts."
            )
        replacements.append((states, located.apply(edits[site], states)))
        return replacements[-1][1]

    def after_pass(module: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
        nonlocal located
        if located is not None:
            tracker.mark(_named(module.forward, args, kwargs), output)
            output = _showing(replacements, output)
        located = None
        replacements.clear()
        return output

    def generate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if tracker.is_generating:  # the model is drafting for itself
            return original(*args, **kwargs)
        arguments = _named(original, args, kwargs)
        _check_decoding(network, arguments, positions)
        tracker.begin_generation(arguments)
        try:
            return original(*args, **kwargs)
        finally:
            tracker.end_generation()

    with ExitStack() as undo:
        # Some heads call into the trunk's insides, and some users call the trunk alone.
        for module in {trunk} if network.config.is_encoder_decoder else {network, trunk}:
            undo.enter_context(module.register_forward_pre_hook(before_pass, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(after_pass, with_kwargs=True, prepend=True))
        if hasattr(network, "generate"):
            replaced: dict[str, Any] = {
                "generate_batch": _refuse_continuous_batching,
                "get_compiled_call": lambda _: (
                    network.__call__
                ),  # an earlier compilation would skip the hooks
            }
            if not network.config.is_encoder_decoder:  # an encoder sees its whole prompt in one call
                # With the original's signature, which a block within this one reads its arguments by.
                replaced["generate"] = update_wrapper(partial(generate, network.generate), network.generate)
            for name, method in replaced.items():
                undo.enter_context(replaced_method(network, name, method))
        visitors = {site: partial(visit, site) for site in edits}
        undo.enter_context(visiting(trunk, sites, visitors, first=True))
        yield


def _named(function: Callable[..., Any], args: tuple, kwargs: dict) -> dict[str, Any]:
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs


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
    configs = (arguments.get("generation_config"), network.generation_config)
    for name, unused in (("guidance_scale", (None, 1)), ("token_healing", (None, False))):
        values = [arguments.get(name), *(getattr(config, name, None) for config in configs)]
        if positions.name != "all" and next((v for v in values if v is not None), None) not in unused:
            raise LayerprobeError(
                f"With {name}, generate runs other prompts than yours, so an edit cannot tell where they end. "
                "Leave it out, or use positions='all'."
            )


def _refuse_continuous_batching(*_: Any, **__: Any) -> None:
    raise LayerprobeError(
        "Continuous batching joins many texts in one row, so an edit cannot follow their tokens. "
        "Use generate with another cache."
    )
