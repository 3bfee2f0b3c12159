"""Free memory is the job's, not the machine's."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.internals import devices, memory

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


def test_a_dask_worker_keeps_within_its_own_limit():
    distributed = pytest.importorskip("distributed")
    used = psutil.Process().memory_info().rss
    options = {
        "processes": False,
        "host": "127.0.0.1",
        "protocol": "tcp",
        "dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=2, memory_limit=2 * used, **options
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        room = client.submit(memory.free_host_memory).result()
    assert room == pytest.approx((0.95 * 2 * used - used) / 2, rel=0.25)


@pytest.mark.parametrize(
    ("said", "is_memory"),
    [
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 8589934592 bytes.", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8589934592 bytes.", True),
        ("unable to mmap 50000000000 bytes from file <model.safetensors>: Cannot allocate memory (12)", True),
        ("std::bad_alloc", True),
        ("Invalid buffer size: 24.00 GB", True),
        ("MPS backend out of memory (MPS allocated: 17.2 GB)", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("index out of range in self", False),
    ],
)
def test_each_backend_has_its_own_words_for_a_lack_of_memory(said, is_memory):
    assert devices.is_out_of_memory(RuntimeError(said)) == is_memory
