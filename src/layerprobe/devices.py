"""Choosing the device that extraction and fitting run on."""

import re

import psutil
import torch
from torch import Tensor

from layerprobe.errors import LayerprobeError
from layerprobe.memory import free_host_memory

_OUT_OF_MEMORY = re.compile(
    r"out[ _]of[ _](\w+[ _])?memory"  # CUDA, MPS, HIP and XPU
    r"|(can't|cannot) allocate memory|not enough memory|bad.alloc|paging file is too small"  # the host
    r"|invalid buffer size|insufficient memory"  # MPS
    r"|alloc_failed|allocation_failed",  # cuBLAS, cuDNN, cuSOLVER and their kin
    re.IGNORECASE,
)


def choose_device(name: str) -> torch.device:
    """The named device, checked; `auto` prefers CUDA, then MPS, then the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise LayerprobeError(f"Cannot use device {name!r} ({cause}). Try `--device auto` or cpu.") from error
    return device


def finest(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """On `device`, or else where it is: float64 on the CPU, and float32 elsewhere, since MPS has no more."""
    device = device or tensor.device
    return tensor.cpu().double() if device.type == "cpu" else tensor.float().to(device)


def eigh_on_device(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues and eigenvectors, where the matrix is. Of the GPUs, only CUDA can work them out itself."""
    values, vectors = torch.linalg.eigh(matrix if matrix.is_cuda else matrix.cpu())
    return values.to(matrix.device), vectors.to(matrix.device)


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated on the device, counting what torch holds only as a cache."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":  # it shares the host's memory, and may take only part of it
        used = torch.mps.current_allocated_memory()
        cached = torch.mps.driver_allocated_memory() - used
        return max(0, min(total_memory(device) - used, free_host_memory() + cached))
    return free_host_memory()


def total_memory(device: torch.device) -> int:
    """Bytes. Unlike what is free, it is the same for every run on a machine."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return torch.mps.recommended_max_memory() if device.type == "mps" else psutil.virtual_memory().total


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception type for this. The others say it, each in its own words."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return _OUT_OF_MEMORY.search(str(error)) is not None
