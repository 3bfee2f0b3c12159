"""A fit to and from bytes, without pickle: a checksum, then safetensors that hold its arrays and a JSON outline."""

import json
import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from layerprobe.evidence.task import Task
from layerprobe.probes.estimator import FittedEstimator

_CHECKSUM_BYTES = 8
_OUTLINE = "outline"


class UnusableFit(Exception):
    """It cannot be written without pickle, or its file is damaged."""


def fit_to_bytes(fit: Any) -> bytes:
    """`fit` is made of our own dataclasses, arrays, containers and plain values."""
    tensors: dict[str, Tensor] = {}
    outline = json.dumps(_outline(fit, tensors)).encode()
    tensors[_OUTLINE] = torch.frombuffer(bytearray(outline), dtype=torch.uint8)
    content = safetensors.torch.save(tensors)
    return xxhash.xxh3_64_digest(content) + content


def fit_from_bytes(saved: bytes, tasks: Mapping[int, Task]) -> Any:
    """A file does not repeat the task that a fit answers. `tasks` supplies it, by offset."""
    checksum, content = saved[:_CHECKSUM_BYTES], saved[_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(content) != checksum:
        raise UnusableFit("its file is damaged")
    tensors = safetensors.torch.load(content)
    return _rebuilt(json.loads(tensors[_OUTLINE].numpy().tobytes()), tensors, tasks)


def _outline(value: Any, tensors: dict[str, Tensor]) -> Any:
    """A plain value, or [kind, content]. Arrays go into `tensors`."""
    if isinstance(value, np.generic):
        return ["scalar", _outline(np.asarray(value), tensors)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return ["array", _outline(torch.from_numpy(value.copy()), tensors)]
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return ["tensor", name]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_outline(item, tensors) for item in value]]
    if type(value) is dict:
        return ["dict", _outline(list(value.items()), tensors)]
    if isinstance(value, Task):
        return ["task", [value.offset, len(value.labellings)]]
    if isinstance(value, FittedEstimator):  # a run keeps only its answers too
        return None
    if _is_ours(type(value)):
        own = {field.name: getattr(value, field.name) for field in fields(value)}
        return ["dataclass", [type(value).__module__, type(value).__name__, _outline(own, tensors)]]
    raise UnusableFit(f"it holds a {type(value).__name__}")


def _rebuilt(outline: Any, tensors: Mapping[str, Tensor], tasks: Mapping[int, Task]) -> Any:
    def inner(part: Any) -> Any:
        return _rebuilt(part, tensors, tasks)

    match outline:
        case ["scalar", array]:
            return inner(array)[()]
        case ["array", tensor]:
            return inner(tensor).numpy()
        case ["tensor", name]:
            return tensors[name]
        case ["list", items]:
            return list(map(inner, items))
        case ["tuple", items]:
            return tuple(map(inner, items))
        case ["dict", items]:
            return dict(inner(items))
        case ["task", [offset, labellings]]:
            task = tasks[offset]
            is_whole = labellings == len(task.labellings)
            return task if is_whole else replace(task, labellings=task.labellings[:labellings])
        case ["dataclass", [module, name, own]]:
            return _instance(getattr(sys.modules.get(module), name, None), inner(own))
    return outline


def _instance(kind: Any, values: dict[str, Any]) -> Any:
    if not _is_ours(kind) or set(values) != {field.name for field in fields(kind)}:
        raise UnusableFit("another version wrote it")
    instance = object.__new__(kind)  # no code runs on what a file holds
    vars(instance).update(values)
    return instance


def _is_ours(kind: Any) -> bool:
    return isinstance(kind, type) and is_dataclass(kind) and kind.__module__.startswith("layerprobe.")
