"""What a Dask worker gets: its share of the cores, and one of the machine's GPUs."""

import json
import logging
import os
import time

import pytest
import torch

import layerprobe as lp
from tests.internals import cluster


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


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "93,95")  # which no machine has, so the workers use the CPU
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def study_of(model, folder, labels):
    options = "data = ['sample:']\nlimit = 24\nlayers = 1\ncontrols = 1\nfolds = 1"
    (folder / "study.toml").write_text(f"models = [{json.dumps(model)}]\nlabels = {labels}\n{options}")
    return folder / "study.toml"


def test_without_dask_a_study_runs_on_one_gpu_and_says_so(
    two_gpus, tiny_gpt2, quick_reports, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(cluster, "find_spec", lambda _: None)
    with caplog.at_level(logging.INFO, "layerprobe"):
        study = study_of(tiny_gpt2, tmp_path, ["upos", "Number"])
        assert len(lp.study(study, tmp_path / "out").runs) == 2
        lp.study(study, tmp_path / "out")  # which has nothing left to share
    assert caplog.text.count("on one GPU. To share them among 2, install layerprobe[cluster]") == 1


@pytest.mark.slow
def test_each_worker_sees_one_gpu_and_a_crash_stops_no_other_job(two_gpus, tmp_path):
    pytest.importorskip("distributed")
    pytest.importorskip("cryptography")

    def job(crashes):
        if crashes:
            os._exit(1)
        (tmp_path / os.environ["CUDA_VISIBLE_DEVICES"]).touch()
        for _ in range(1200):  # until both workers have had a job
            time.sleep(0 if len(list(tmp_path.iterdir())) > 1 else 0.1)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    reports = sorted(cluster.on_each_gpu(job, [(True,), (False,), (False,), (False,)]))
    assert [bool(report.crash) for report in reports] == [True, False, False, False]
    assert {report.answer for report in reports[1:]} == {"93", "95"}


@pytest.mark.slow
def test_gpus_share_a_studys_cells_and_give_the_same_scores(two_gpus, tiny_gpt2, cli, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    pytest.importorskip("cryptography")
    study = study_of(tiny_gpt2, tmp_path, ["upos", "missing", "Number"])
    with monkeypatch.context() as driver:
        driver.setattr("layerprobe.questions.grid.execution._finish", None)
        status, printed, said = cli("run", study, "--out", tmp_path / "shared", "--json")
    assert status == 1 and "Sharing 3 cells among 2 GPUs" in said and "Cell 1 failed" in said
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    alone = json.loads(cli("run", study, "--out", tmp_path / "alone", "--json")[1])
    shared = json.loads(printed)
    assert shared["failures"] == alone["failures"] and len(shared["runs"]) == 2
    for found, expected in zip(shared["runs"], alone["runs"], strict=True):
        assert found["result"]["layers"][0]["score"] == pytest.approx(
            expected["result"]["layers"][0]["score"]
        )
