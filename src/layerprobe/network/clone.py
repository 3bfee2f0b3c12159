"""Private views of a user's model, so that nothing we do to them can reach the original."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import nn

from layerprobe.network import internals

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")


def share_weights(model: nn.Module, *, keep_hooks: bool = True) -> Any:
    """A copy of the module tree in eval mode. The weights are the same tensors, so it costs no memory.

    The exception is a model that has yet to rewrite its weights (see `settled`), which gets its own.
    """
    shared: dict[int, Any] = {}
    if not _unsettled(model):
        shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    for module in model.modules():
        shared.update({id(hook): hook for hook in _hooks_of(module)})
        if hasattr(module, "_hf_hook"):  # accelerate's device placement may hold offloaded weights
            shared[id(module._hf_hook)] = module._hf_hook
        # On its first pass an 8-bit layer takes its scales away from its weight, and keeps them here.
        if hasattr(module, "init_8bit_state"):
            shared[id(module.state)] = module.state
    clone = settled(copy.deepcopy(model, shared))
    if not keep_hooks:
        for module in clone.modules():
            for table in _HOOK_TABLES:
                for key, hook in list(getattr(module, table).items()):
                    if _is_users(hook):
                        del getattr(module, table)[key]
    return clone


def settled(model: nn.Module) -> Any:
    """The model itself, in eval mode, with weights that no forward pass will change.

    RWKV divides its weights in place on its first pass. Each clone that shared them would divide them again.
    """
    for module in _unsettled(model.eval()):
        internals.rescale_layers(module)
    return model


def _unsettled(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if vars(module).get("layers_are_rescaled") is False]


def has_user_hooks(model: nn.Module) -> bool:
    return any(_is_users(hook) for module in model.modules() for hook in _hooks_of(module))


def has_patched_forward(model: nn.Module) -> bool:
    return any(
        "forward" in vars(module) and not hasattr(module, "_hf_hook") and not _runs_hub_kernel(module)
        for module in model.modules()
    )


def _runs_hub_kernel(module: Any) -> bool:
    """transformers binds a kernel class's own `forward` to the module. A user may still patch over that."""
    forward = module.forward
    is_bound_method = getattr(forward, "__self__", None) is module and forward.__qualname__.endswith(
        ".forward"
    )
    return "_kernel_repo" in vars(module) and is_bound_method


def watch_user_hooks(clone: nn.Module) -> list[Any]:
    """Returns a list that collects each replacement value that the user's hooks return from now on."""
    replacements: list[Any] = []

    def watched(hook: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            returned = hook(*args, **kwargs)
            if returned is not None:
                replacements.append(returned)
            return returned

        return call

    for module in clone.modules():
        for table in _HOOK_TABLES:
            hooks = getattr(module, table)
            hooks.update({key: watched(hook) for key, hook in hooks.items() if _is_users(hook)})
    return replacements


def _hooks_of(module: nn.Module) -> list[Any]:
    return [hook for table in _HOOK_TABLES for hook in getattr(module, table).values()]


def _is_users(hook: Any) -> bool:
    return not (getattr(hook, "__module__", None) or "").startswith("transformers.")


@contextmanager
def replaced_method(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Shadow one object's method, and leave the object exactly as it was afterwards."""
    earlier = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)
