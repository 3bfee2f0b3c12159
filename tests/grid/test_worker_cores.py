"""A Dask worker's torch gets its share of the cores, though the nanny starts it on one."""

import os

import pytest
import torch

from layerprobe.questions.grid import cluster


@pytest.mark.parametrize(
    ("asked", "allowed", "tasks", "expected"),
    [("1", 64, 4, 16), ("1", 8, 4, 8), ("1", 64, 100, 1), ("6", 64, 1, 6)],
)
def test_the_cores_are_shared_out(asked, allowed, tasks, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert cluster._threads_for_a_task(allowed, tasks) == expected


def test_a_lone_worker_under_a_nanny_uses_every_core(monkeypatch):
    distributed = pytest.importorskip("distributed")
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.setenv(name, "1")  # as the nanny would, and would leave them
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as local,
        cluster.executor_at(local.scheduler_address) as executor,
    ):
        assert executor.submit(torch.get_num_threads).result() == pytest.importorskip("dask.system").CPU_COUNT
