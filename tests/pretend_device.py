"""A device that is not there. It holds real values, is as strict as a GPU, and counts reads by the host.

Like CUDA it refuses tensors of two devices in one operation, and like MPS it has no float64. It says nothing
about a real device's speed, rounding or missing kernels.

torch keeps it as its accelerator for good, so use it only in a process of its own.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

NAME = "pretend"
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
_COPIES = (aten._to_copy, aten.copy_)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_WAITS_FOR_VALUES = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2)


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("The pretend device has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=f"{NAME}:0", **layout
        )
        tensor.held = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError(f"{func} met a tensor of the pretend device outside its `with` block or thread.")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.held!r})"


class PretendDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.host_reads = 0
        self.operations = Counter()  # of those that ran on the device, by name

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        arguments = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in arguments if isinstance(leaf, torch.Tensor)]
        held = [tensor for tensor in tensors if isinstance(tensor, OnDevice)]
        target = next((leaf for leaf in arguments if isinstance(leaf, torch.device)), None)
        arrives = target is not None and target.type == NAME
        if not held and not arrives:
            return func(*args, **kwargs)
        with self:  # inference mode hands over composite operations, such as `to`, whole
            if (answer := func.decompose(*args, **kwargs)) is not NotImplemented:
                return answer
        _refuse_mixing(func, args, tensors)
        leaves = (target is not None and not arrives) or (
            func.overloadpacket is aten.copy_ and not isinstance(args[0], OnDevice)
        )
        self.host_reads += _makes_the_host_wait(func, args, leaves)
        self.operations[func.overloadpacket.__name__] += 1
        on_cpu = kwargs | {"device": torch.device("cpu")} if arrives else kwargs
        given = {id(tensor.held): tensor for tensor in held}
        args, on_cpu = tree_map_only(OnDevice, lambda tensor: tensor.held, (args, on_cpu))
        answer = func(*args, **on_cpu)
        if leaves:
            return answer
        # A view is an inference tensor only if its base is.
        with torch.inference_mode(
            held[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        ):
            return tree_map(lambda leaf: _back_on_device(func, leaf, given), answer)


def _back_on_device(func, leaf, given):
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return given[id(leaf)] if func._schema.is_mutable and id(leaf) in given else OnDevice(leaf)


def _refuse_mixing(func, args, tensors):
    """The host may supply single numbers, places to index with, and what is being copied."""
    if func.overloadpacket in _COPIES:
        return
    if func.overloadpacket in _INDEXING and isinstance(args[0], OnDevice):
        tensors = [tensor for tensor in tensors if not any(tensor is index for index in args[1])]
    if any(tensor.ndim and not isinstance(tensor, OnDevice) for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")


def _makes_the_host_wait(func, args, leaves):
    if func.overloadpacket in _INDEXING:  # the size of the answer depends on a mask's values
        return any(isinstance(index, OnDevice) and index.dtype == torch.bool for index in args[1])
    return func.overloadpacket in (_COPIES if leaves else _WAITS_FOR_VALUES)


class _HostGenerator(torch.Generator):
    """A device that is defined in Python can have no generator of its own."""

    def __new__(cls, device=None):
        return super().__new__(cls)


@cache
def _register():
    backend_registration._setup_privateuseone_for_python_backend(NAME)


@contextmanager
def pretend_device():
    """Within the block, `device=NAME` works. Yields the counts."""
    _register()
    with ExitStack() as undo:
        undo.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device=)` comes here too
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        undo.enter_context(patch.object(torch, "Generator", _HostGenerator))
        yield undo.enter_context(PretendDevice())
