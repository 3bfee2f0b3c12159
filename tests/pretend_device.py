"""A device that is not there. It holds real values, is as strict as a GPU, and counts what crosses to the host.

Like CUDA it refuses tensors of two devices in one operation, and like MPS it has no float64. A copy to
pinned memory that does not block arrives only when the host next waits. It says nothing about a real device's
speed, rounding or missing kernels.

torch keeps it as its accelerator for good, so use it only in a process of its own.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

NAME = "pretend"
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
_COPIES = (aten._to_copy, aten.copy_)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_SUMMED_IN_FLOAT32 = (aten.mm.dtype, aten.bmm.dtype)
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
        self.blocking_uploads = 0  # a GPU makes the host wait for these too
        self.bytes_to_host = 0
        self.operations = Counter()  # of those that ran on the device, by name
        self._pinned = WeakSet()  # storages
        self._on_their_way = []  # destinations on the host, with their values

    @property
    def waits(self):
        return self.host_reads + self.blocking_uploads

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        arguments = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in arguments if isinstance(leaf, torch.Tensor)]
        held = [tensor for tensor in tensors if isinstance(tensor, OnDevice)]
        target = next((leaf for leaf in arguments if isinstance(leaf, torch.device)), None)
        arrives = target is not None and target.type == NAME
        if kwargs.get("pin_memory"):
            pinned = func(*args, **kwargs | {"pin_memory": False})
            self._pinned.add(pinned.untyped_storage())
            return pinned
        if not held and not arrives:
            return func(*args, **kwargs)
        with self:  # inference mode hands over composite operations, such as `to`, whole
            if (answer := func.decompose(*args, **kwargs)) is not NotImplemented:
                return answer
        _refuse_mixing(func, args, tensors)
        leaves = (target is not None and not arrives) or (
            func.overloadpacket is aten.copy_ and not isinstance(args[0], OnDevice)
        )
        self.operations[func.overloadpacket.__name__] += 1
        blocks = not (kwargs.get("non_blocking") or (func.overloadpacket is aten.copy_ and any(args[2:])))
        if leaves and not blocks and args[0].untyped_storage() in self._pinned:
            return self._copy_later(args[0], args[1].held)
        self._count_waits(func, args, tensors, leaves, blocks)
        if func in _SUMMED_IN_FLOAT32:
            return OnDevice(_half_product(args[0].held, args[1].held, *args[2:], **kwargs))
        on_cpu = kwargs | {"device": torch.device("cpu")} if arrives else kwargs
        given = {id(tensor.held): tensor for tensor in held}
        args, on_cpu = tree_map_only(OnDevice, lambda tensor: tensor.held, (args, on_cpu))
        answer = func(*args, **on_cpu)
        if leaves:
            self.bytes_to_host += answer.nbytes
            return answer
        # A view is an inference tensor only if its base is.
        with torch.inference_mode(
            held[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        ):
            return tree_map(lambda leaf: _back_on_device(func, leaf, given), answer)

    def _count_waits(self, func, args, tensors, leaves, blocks):
        reads = _makes_the_host_wait(func, args, leaves)
        uploads = not leaves and any(tensor.ndim and not isinstance(tensor, OnDevice) for tensor in tensors)
        self.host_reads += reads
        self.blocking_uploads += uploads and blocks
        if reads or uploads:  # the device does its work in order
            for destination, values in self._on_their_way:
                with torch.inference_mode():
                    destination.copy_(values)
            self._on_their_way.clear()

    def _copy_later(self, destination, values):
        self.bytes_to_host += destination.nbytes
        self.operations["copy to pinned memory"] += 1
        self._on_their_way.append((destination, values.clone()))
        return destination.fill_(torch.nan)


def _half_product(left, right, out_dtype):
    if (left.dtype, right.dtype, out_dtype) != (torch.float16, torch.float16, torch.float32):
        raise RuntimeError("Tensor cores take two factors in half precision.")
    return left.float() @ right.float()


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
