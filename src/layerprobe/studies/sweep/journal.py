"""The fits that a sweep has finished, so that none is made twice, even after an interruption."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from layerprobe.activations.store import Lease
from layerprobe.evidence.task import Task
from layerprobe.folders import atomic_file
from layerprobe.progress import log
from layerprobe.studies.sweep.fit_files import UnusableFit, fit_from_bytes, fit_to_bytes
from layerprobe.studies.workers import Answer, run_jobs

Key = TypeVar("Key")

_SUFFIX = ".fit"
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
        """`key` must cover everything that a fit depends on. The files stay only if the block does not finish."""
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
                self._fits[name] = fit_from_bytes(path.read_bytes(), tasks or {})
            except (OSError, UnusableFit) as error:
                log.debug("The saved fit of %s is made again: %s", name, error)
        return name in self._fits

    def record(self, name: str, fit: Any) -> None:
        self._fits[name] = fit
        if path := self._path(name):
            try:
                with atomic_file(path) as scratch:
                    scratch.write_bytes(fit_to_bytes(fit))
            except (OSError, UnusableFit) as error:  # the sweep itself can still finish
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
