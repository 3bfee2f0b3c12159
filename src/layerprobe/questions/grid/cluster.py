"""Dask, in two ways: the user's scheduler shares out the parts of a cell, and this machine's GPUs share whole cells."""

import logging
import os
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from layerprobe.errors import LayerprobeError, listing
from layerprobe.memory import free_host_memory
from layerprobe.progress import log
from layerprobe.states.store import store_folder

_CONNECT_SECONDS = 5
_START_SECONDS = 120
_STOP_SECONDS = 20
_POLL_SECONDS = 0.2
_HERE = "127.0.0.1"
# A worker's memory limit is for its sweeps to plan by. Dask would count mapped files against it, and kill them.
_NEVER_STOPPED = {
    f"DASK_DISTRIBUTED__WORKER__MEMORY__{stage}": "False"
    for stage in ("TARGET", "SPILL", "PAUSE", "TERMINATE")
}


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


class Report(NamedTuple):
    """What came of a job on a GPU's worker."""

    job: int
    answer: Any = None
    said: Sequence[tuple[int, str]] = ()  # its notes and warnings, each with its level
    crash: str | None = None


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name each. Counting them takes none of their memory."""
    count, allowed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in allowed.split(",")[:count]] if allowed else list(map(str, range(count)))


def on_each_gpu(function: Callable[..., Any], jobs: Sequence[tuple]) -> Generator[Report, None, None]:
    """`function(*job)` for each job, as they finish. Those that get no report are left for this process to do."""
    gpus = visible_gpus()[: len(jobs)]
    if len(gpus) < 2:
        return
    if not all(map(find_spec, ("distributed", "cryptography"))):
        log.info("The cells run on one GPU. To share them among %d, install layerprobe[cluster].", len(gpus))
        return
    with ExitStack() as running:
        try:
            client, workers = _start_workers(gpus, running)
        except (OSError, RuntimeError) as error:
            log.warning("The cells run on one GPU, since a worker for each could not be started: %s", error)
            return
        log.info(
            "Sharing %d cells among %d GPUs. Each cell's notes follow when it ends.", len(jobs), len(gpus)
        )
        yield from _share_out(client, workers, function, jobs)


def _start_workers(gpus: list[str], running: ExitStack) -> tuple[Any, list[subprocess.Popen]]:
    """Dask runs whatever it is sent, so a key that only we hold keeps the machine's other users out.

    The workers are commands, since multiprocessing would run the user's script again in each.
    """
    import dask
    from distributed import Client, LocalCluster, Security

    folder, security = Path(running.enter_context(TemporaryDirectory())), Security.temporary()
    key = folder / "key.pem"
    key.write_text(security.tls_worker_key + security.tls_worker_cert)
    running.enter_context(dask.config.set({"distributed.scheduler.allowed-failures": 0}))
    local = LocalCluster(
        n_workers=0,
        host=_HERE,
        security=security,
        dashboard_address=f"{_HERE}:0",
        silence_logs=logging.CRITICAL,
    )
    client = running.enter_context(Client(running.enter_context(local), set_as_default=False))
    command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address, "--host", _HERE]
    command += [
        "--nthreads=1",
        f"--memory-limit={free_host_memory() // len(gpus)}",
        f"--local-directory={folder}",
    ]
    command += ["--no-dashboard", f"--dashboard-address={_HERE}:0", f"--death-timeout={_START_SECONDS}"]
    command += [f"--tls-ca-file={key}", f"--tls-cert={key}", f"--tls-key={key}"]
    output = running.enter_context((folder / "workers.log").open("wb"))
    workers = []
    for gpu in gpus:
        own = {"CUDA_VISIBLE_DEVICES": gpu, "PYTHONPATH": os.pathsep.join(sys.path), **_NEVER_STOPPED}
        workers.append(subprocess.Popen(command, env=os.environ | own, stdout=output, stderr=output))
        running.callback(_stop, workers[-1])
    deadline = time.monotonic() + _START_SECONDS
    while len(client.nthreads()) < len(gpus):
        if time.monotonic() > deadline or any(worker.poll() is not None for worker in workers):
            lines = (folder / "workers.log").read_text(errors="replace").splitlines()
            raise RuntimeError(lines[-1] if lines else "it did not answer.")
        time.sleep(_POLL_SECONDS)
    return client, workers


def _stop(worker: subprocess.Popen) -> None:
    worker.terminate()
    try:
        worker.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        worker.kill()


def _share_out(
    client: Any, workers: list[subprocess.Popen], function: Callable[..., Any], jobs: Sequence[tuple]
) -> Iterator[Report]:
    """No worker holds more than one job, so one that crashes takes no other with it. Its nanny starts it again."""
    from distributed import KilledWorker

    waiting, at_once = list(enumerate(jobs)), {_HERE: len(workers)}
    running: dict[Any, tuple[int, str]] = {}  # each future's job, and its worker's address
    while (waiting or running) and any(worker.poll() is None for worker in workers):
        idle = client.nthreads().keys() - {address for _, address in running.values()}
        for address in sorted(idle)[: len(waiting)]:
            number, job = waiting.pop(0)
            where = {"workers": [address], "allow_other_workers": True, "pure": False}
            running[client.submit(_on_its_cores, at_once, _recorded, function, job, **where)] = (
                number,
                address,
            )
        time.sleep(_POLL_SECONDS)
        for future in [future for future in running if future.done()]:
            number, _ = running.pop(future)
            try:
                report = Report(number, *future.result())
            except KilledWorker:
                report = Report(number, crash="Its process died, perhaps for lack of memory.")
            except Exception as error:  # whatever it was, the other jobs go on
                report = Report(number, crash=f"{type(error).__name__}: {error}")
            yield report


def _recorded(function: Callable[..., Any], job: tuple) -> tuple[Any, list[tuple[int, str]]]:
    """Runs on a worker."""
    notes = BufferingHandler(sys.maxsize)
    log.setLevel(logging.INFO)
    log.addHandler(notes)
    try:
        return function(*job), [(record.levelno, record.getMessage()) for record in notes.buffer]
    finally:
        log.removeHandler(notes)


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
