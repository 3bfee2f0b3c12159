"""A fast path is used only if it gives the plain path's outputs on a case built to break it.

What was proved of a checkpoint on the CPU is remembered, until anything changes that it could depend on.
"""

import platform
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layerprobe.folders import atomic_file, proof_folder
from layerprobe.network.clone import has_patched_forward, has_user_hooks
from layerprobe.network.internals import attention_kernel
from layerprobe.progress import log

ROUNDING = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 3e-2}

Outputs = Callable[[], Tensor]

_HALVES = (torch.float16, torch.bfloat16)


def agree(plain: Outputs, fast: Outputs, tolerance: float) -> bool:
    """Whether every row [..., width] is the same by both paths, to within this share of its length."""
    try:
        expected = plain().float()
        errors = (fast() - expected).norm(dim=-1)
    except Exception as error:  # any failure only means that the path is not for this model
        log.debug("A fast path is unavailable: %s", error)
        return False
    return bool((errors <= tolerance * expected.norm(dim=-1)).all())


def agree_in_float32(plain: Outputs, fast: Outputs, tolerance: float = ROUNDING["float32"]) -> bool:
    """The same, whatever the model's precision: a fault of 2% would pass for rounding in bfloat16."""
    with InFloat32():
        return agree(plain, fast, tolerance)


class InFloat32(TorchFunctionMode):
    """Within it, each weight is widened only while it is in use, so the network is neither copied nor changed."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if getattr(function, "__name__", "") == "__get__":  # an attribute, such as a weight's device
            return function(*args)
        return function(*_widened(args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_widened, value))
    if isinstance(value, Tensor) and value.dtype in _HALVES:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def proved(model: Any, claim: str, prove: Callable[[], bool]) -> bool:
    """A failure is not remembered, since its cause may pass, as a lack of memory does."""
    return remembered(model, claim, lambda: "holds" if prove() else None) == "holds"


def remembered(model: Any, question: str, find: Callable[[], str | None]) -> str | None:
    """What `find` answered before about this `Pretrained`, or else what it answers now."""
    if not _is_known_by_its_files(model):
        return find()
    facts = [question, model.computation, attention_kernel(model.trunk.config), torch.get_num_threads()]
    path = proof_folder() / _digest(*facts, *_machine_and_code(), _version("peft"))
    with suppress(OSError, ValueError):
        earlier, checksum = path.read_text().split()
        if checksum == _digest(path.name, earlier):
            return earlier
    if (answer := find()) is not None:
        with suppress(OSError):  # it is only found again next time
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(path) as scratch:
                scratch.write_text(f"{answer} {_digest(path.name, answer)}")
    return answer


def _is_known_by_its_files(model: Any) -> bool:
    """Not so a user's object, or a checkpoint with code of its own, which can change while its weights do not."""
    if not model.reloadable or model.device.type != "cpu":
        return False
    is_of_the_library = type(model.trunk).__module__.startswith("transformers.")
    return is_of_the_library and not (has_user_hooks(model.trunk) or has_patched_forward(model.trunk))


@cache
def _machine_and_code() -> list[Any]:
    """The processor, torch, and the source of this package, which holds both the paths and their proofs."""
    processor = [platform.machine()]
    try:
        described = Path("/proc/cpuinfo").read_text()
        processor += sorted(
            set(re.findall(r"^(?:model name|flags|Features|CPU part).*", described, re.MULTILINE))
        )
    except OSError:  # not Linux
        processor.append(platform.processor())
    source = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    capability = torch.backends.cpu.get_cpu_capability()
    return [processor, capability, _version("torch"), _digest(*source)]


def _version(library: str) -> str:
    return str(getattr(sys.modules.get(library), "__version__", ""))


def _digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())
