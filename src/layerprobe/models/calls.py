"""Seeing into someone else's calls of a model and of its `generate`: their arguments, options and caches."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any

from layerprobe.models.clone import replaced_method

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

Arguments = Mapping[str, Any]


def named_arguments(function: Callable[..., Any], args: tuple, kwargs: dict) -> dict[str, Any]:
    """The user may have wrapped `generate`, and hidden the name of its first parameter."""
    names = ["inputs" if name == "args" else name for name in inspect.signature(function).parameters]
    return dict(zip(names, args, strict=False)) | kwargs


def first_given(arguments: Arguments, *names: str) -> Any:
    return next((arguments[name] for name in names if arguments.get(name) is not None), None)


def generation_option(network: Any, arguments: Arguments, name: str) -> Any:
    """As `generate` settles it: the keyword, or the given config, or the model's own."""
    configs = (arguments.get("generation_config"), network.generation_config)
    values = [arguments.get(name), *(getattr(config, name, None) for config in configs)]
    return next((value for value in values if value is not None), None)


def is_recurrent(cache: Any) -> bool:
    """Whether it holds recurrent states alone, which do not count their tokens."""
    is_linear = getattr(cache, "is_linear", ())
    return bool(is_linear) and all(is_linear)


@dataclass(frozen=True, eq=False)
class _Block:
    around: Callable[[Arguments], AbstractContextManager]
    refuse_batch: Callable[[], None]


@dataclass
class _Wrapping:
    """One for all the blocks that are open on a model, so that they may end in any order."""

    blocks: list[_Block] = field(default_factory=list)
    undo: ExitStack = field(default_factory=ExitStack)


_WRAPPED: dict[Any, _Wrapping] = {}
_WRAPPING_LOCK = threading.Lock()


@contextmanager
def around_generate(
    network: Any, around: Callable[[Arguments], AbstractContextManager], refuse_batch: Callable[[], None]
) -> Iterator[None]:
    """Run each `generate` call within `around(its arguments)`, by passes that hooks can see."""
    if not hasattr(network, "generate"):
        yield
        return
    block = _Block(around, refuse_batch)
    with _WRAPPING_LOCK:
        if network not in _WRAPPED:
            _WRAPPED[network] = _wrap(network)
        wrapping = _WRAPPED[network]
        wrapping.blocks.append(block)
    try:
        yield
    finally:
        with _WRAPPING_LOCK:
            wrapping.blocks.remove(block)
            if not wrapping.blocks:
                _WRAPPED.pop(network).undo.close()


def _wrap(network: Any) -> _Wrapping:
    wrapping = _Wrapping()

    # The original is an argument, so that a deep copy of the model generates with its own.
    def generate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = named_arguments(original, args, kwargs)
        with ExitStack() as entered:
            for block in wrapping.blocks[::-1]:
                entered.enter_context(block.around(arguments))
            return original(*args, **kwargs)

    replacements = {
        "generate": update_wrapper(partial(generate, network.generate), network.generate),
        "generate_batch": lambda *_, **__: wrapping.blocks[-1].refuse_batch(),
        # An earlier compilation would skip the hooks.
        "get_compiled_call": lambda _: network.__call__,
    }
    for name, method in replacements.items():
        wrapping.undo.enter_context(replaced_method(network, name, method))
    return wrapping
