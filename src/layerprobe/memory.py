"""How much memory this process can still take: the host's, or its container's, job's or worker's share."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# A control group's limit and use, and the prefix of its totals in memory.stat.
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_VERSION_2 = ("memory.max", "memory.current", "")


def free_host_memory() -> int:
    """In bytes."""
    shares = [*_room_in_groups(), *_room_in_process(), *_room_in_worker()]
    return max(0, min([psutil.virtual_memory().available, *shares]))


def _room_in_groups() -> Iterator[int]:
    """Containers and SLURM both use Linux's control groups, and the limit may be on any group above ours."""
    for folder, (limit, use, prefix) in _groups():
        with suppress(OSError, ValueError, KeyError):  # no such group here, or a limit of "max"
            room = int((folder / limit).read_text()) - int((folder / use).read_text())
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            # The file cache counts as used, and the store fills it, but it is given back on demand.
            yield room + int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"])


def _groups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    with suppress(OSError):  # not Linux
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield _GROUPS / controllers / group, _VERSION_1 if controllers else _VERSION_2


def _room_in_process() -> Iterator[int]:
    """Under `ulimit -v`, and under a SLURM that enforces its limit by watching the job."""
    process = psutil.Process()
    if hasattr(process, "rlimit") and (most := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        yield most - process.memory_info().vms
    per_node, per_cpu, cpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if megabytes := per_node or per_cpu * cpus:
        yield megabytes * 2**20 - process.memory_info().rss


def _room_in_worker() -> Iterator[int]:
    """A Dask worker is killed as it nears its own limit. The tasks that it runs at once share what is left."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # this is no worker's task
            worker = distributed.get_worker()
            if limit := worker.memory_manager.memory_limit:
                fatal = sys.modules["dask"].config.get("distributed.worker.memory.terminate") or 1
                yield int(fatal * limit - psutil.Process().memory_info().rss) // worker.state.nthreads
