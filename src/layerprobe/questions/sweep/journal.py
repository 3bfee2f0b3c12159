"""The fits that a sweep has finished, so that none is made twice, even after an interruption."""

import io
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from layerprobe.evidence.task import Task
from layerprobe.folders import atomic_file
from layerprobe.progress import log
from layerprobe.states.store import Lease
from layerprobe.workers import Answer, run_jobs

Key = TypeVar("Key")

_SUFFIX = ".fit"
_CHECKSUM_BYTES = 8  # torch.load checks none
_LOADING = threading.Lock()  # torch's list of what may be loaded is the whole process's
_leases: ContextVar[list[Lease]] = ContextVar("journals")


@contextmanager
def keeping_fits() -> Iterator[None]:
    """The files of a sweep that finishes within the block stay until the outermost such block finishes too.

    So whoever goes on to save the run loses no fit to an interruption.
    """
    if _leases.get(None) is not None:
        yield
        return
    leases: list[Lease] = []
    token = _leases.set(leases)
    try:
        yield
        for lease in leases:
            lease.discard()
    finally:
        _leases.reset(token)
        for lease in leases:
            lease.end()


class Journal:
    """Fits by name. They are held in memory, and within `on_disk` they are also written to the cache."""

    def __init__(self) -> None:
        self._fits: dict[str, Any] = {}
        self._folder: Path | None = None

    @contextmanager
    def on_disk(self, key: str, model: str, data: str) -> Iterator[None]:
        """`key` must cover everything that a fit depends on. The files stay until the outermost `keeping_fits` ends."""
        lease = Lease(key, model, f"{data} (fits of an unfinished sweep)")
        self._folder = lease.folder
        if any(lease.folder.glob(f"*{_SUFFIX}")):
            log.info("Resuming an interrupted sweep: what it fitted is not fitted again.")
        with keeping_fits():
            _leases.get().append(lease)
            try:
                yield
            finally:
                self._folder = None

    def __getitem__(self, name: str) -> Any:
        return self._fits[name]

    def has(self, name: str, tasks: Mapping[int, Task] | None = None) -> bool:
        """`tasks`, by offset, are those that a fit from the disk is given back."""
        if name not in self._fits and (path := self._path(name)) and path.is_file():
            try:
                self._fits[name] = _from_bytes(path.read_bytes(), tasks or {})
            except Exception as error:  # damaged, or it holds more than may be loaded
                log.debug("The saved fit of %s is made again: %s", name, error)
        return name in self._fits

    def record(self, name: str, fit: Any) -> None:
        self._fits[name] = fit
        if path := self._path(name):
            try:
                with atomic_file(path) as scratch:
                    scratch.write_bytes(_to_bytes(fit))
            except Exception as error:  # the sweep itself can still finish
                log.debug("The fit of %s is not saved: %s", name, error)

    def run(
        self,
        description: str,
        function: Callable[..., Answer],
        names: Mapping[Key, str],
        job: Callable[[Key], tuple],
        executor: Executor | None,
        tasks: Mapping[int, Task] | None = None,
    ) -> dict[Key, Answer]:
        """`function(*job(key))` for each key. Where the journal has its name, not even the job is made."""
        missing = [key for key, name in names.items() if not self.has(name, tasks)]

        def record(number: int, fit: Answer) -> None:
            self.record(names[missing[number]], fit)

        if missing:
            run_jobs(description, function, list(map(job, missing)), executor, record)
        return {key: self._fits[name] for key, name in names.items()}

    def _path(self, name: str) -> Path | None:
        return self._folder and self._folder / f"{xxhash.xxh3_128_hexdigest(name.encode())}{_SUFFIX}"


def _to_bytes(fit: Any) -> bytes:
    file = io.BytesIO()
    torch.save(fit, file, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_FitPickler))
    return xxhash.xxh3_64_digest(file.getvalue()) + file.getvalue()


def _from_bytes(saved: bytes, tasks: Mapping[int, Task]) -> Any:
    """Builds only tensors, plain values and our own dataclasses, so a file can bring no code to run."""
    checksum, content = saved[:_CHECKSUM_BYTES], saved[_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(content) != checksum:
        raise ValueError("its file is damaged")

    def task(offset: int, labellings: int) -> Task:
        whole = tasks[offset]
        is_whole = labellings == len(whole.labellings)
        return whole if is_whole else replace(whole, labellings=whole.labellings[:labellings])

    allowed: list[Any] = [_array, _scalar, _nothing, (task, f"{Task.__module__}.{Task.__name__}")]
    with _LOADING:
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content)):
            module, _, member = name.rpartition(".")
            kind = getattr(sys.modules.get(module), member, None) if name.startswith("layerprobe.") else None
            if isinstance(kind, type) and is_dataclass(kind) and kind is not Task:
                allowed.append(kind)
        with torch.serialization.safe_globals(allowed):
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


class _FitPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        match value:
            case np.ndarray() | np.generic():
                return _array if isinstance(value, np.ndarray) else _scalar, (
                    torch.from_numpy(np.array(value)),
                )
            case Tensor() if (
                value.untyped_storage().nbytes() > value.nbytes
            ):  # a view brings all that it is cut from
                return value.detach().clone().__reduce_ex__(2)
            case Task():  # as long as the data, and the same for every fit
                return Task, (value.offset, len(value.labellings))
            # A run keeps only its answers too. It goes by name, since scikit-learn takes a second to import.
            case _ if type(value).__name__ == "FittedEstimator":
                return _nothing, ()
        return NotImplemented


def _array(values: Tensor) -> np.ndarray:
    return values.numpy()


def _scalar(value: Tensor) -> Any:
    return value.numpy()[()]


def _nothing() -> None:
    return None
