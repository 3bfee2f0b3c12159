"""Free memory is the job's, not the machine's."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from layerprobe import devices, memory

GB = 10**9


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """A host with 500 GB free, whose control groups are the files that it is given."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GB))
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def test_a_limit_on_the_job_binds_its_steps_and_the_file_cache_is_free(groups):
    stat = f"anon {GB}\nactive_file {2 * GB}\ninactive_file {4 * GB}"
    groups({"own": "0::/job/step"})
    for group, limit in (("job", 8 * GB), ("job/step", "max")):
        groups(
            {f"{group}/memory.max": limit, f"{group}/memory.current": 7 * GB, f"{group}/memory.stat": stat}
        )
    assert devices.free_memory(torch.device("cpu")) == 7 * GB


def test_a_container_sees_its_own_group_as_the_root(groups):
    groups(
        {
            "own": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc",
            "memory/memory.limit_in_bytes": 4 * GB,
            "memory/memory.usage_in_bytes": 3 * GB,
            "memory/memory.stat": f"inactive_file 0\ntotal_active_file 0\ntotal_inactive_file {GB}",
        }
    )
    assert memory.free_host_memory() == 2 * GB


def test_without_groups_slurms_own_word_counts(groups, monkeypatch):
    assert memory.free_host_memory() == 500 * GB
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "8192")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert memory.free_host_memory() == pytest.approx(2**35 - psutil.Process().memory_info().rss, rel=0.01)


def test_what_torch_only_caches_on_a_gpu_is_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (GB, 80 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 70 * GB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 30 * GB)
    assert devices.free_memory(torch.device("cuda")) == 41 * GB
