"""A Dask scheduler as a `concurrent.futures.Executor`."""

import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from layerprobe.errors import LayerprobeError, listing
from layerprobe.progress import log
from layerprobe.states.store import store_folder

_CONNECT_SECONDS = 5


@contextmanager
def executor_at(address: str | None) -> Iterator[Executor | None]:
    """None without an address: the work then stays in this process."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise LayerprobeError("`--cluster` needs Dask. Install layerprobe[cluster].") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LayerprobeError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Check the address, and that it is running."
        ) from error
    with client:
        if not client.nthreads():
            log.info("Waiting for a worker to join %s.", address)
            client.wait_for_workers(1)
        store_folder().mkdir(parents=True, exist_ok=True)
        marker = store_folder() / f"{uuid.uuid4().hex}.visible"
        marker.touch()
        try:
            blind = [worker for worker, sees in client.run(Path.exists, marker).items() if not sees]
        finally:
            marker.unlink()
        if blind:
            raise LayerprobeError(
                f"These workers cannot see the store at {store_folder()}: {listing(blind, 5)}. "
                "Set LAYERPROBE_CACHE to a folder that every machine shares under the same path."
            )
        yield _AllCoresExecutor(client)


class _AllCoresExecutor(Executor):
    """Dask's nanny holds each worker's torch to one core. This gives it its share of the machine."""

    def __init__(self, client: Any) -> None:
        self._client, self._executor = client, client.get_executor(pure=False)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future:
        from distributed.comm import get_address_host

        tasks_at_once: Counter[str] = Counter()
        for address, threads in self._client.nthreads().items():
            tasks_at_once[get_address_host(address)] += threads
        return self._executor.submit(_on_its_cores, dict(tasks_at_once), function, *arguments, **options)


def _on_its_cores(
    tasks_at_once: dict[str, int], function: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    """Runs on a worker. `tasks_at_once` is by host."""
    from dask.system import CPU_COUNT
    from distributed import get_worker

    worker = get_worker()
    if worker.nanny:
        torch.set_num_threads(_threads_for_a_task(CPU_COUNT, tasks_at_once.get(worker.ip, 1)))
    return function(*arguments, **options)


def _threads_for_a_task(allowed_cores: int, tasks_on_the_host: int) -> int:
    """The nanny's OMP_NUM_THREADS is 1, so a larger one is the user's."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 1:
        return int(asked)
    return max(1, min(allowed_cores, (os.cpu_count() or 1) // tasks_on_the_host))
