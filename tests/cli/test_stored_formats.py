"""What format 1 wrote must open whole in every later version. Never regenerate the fixture."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import layerprobe as lp

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE / "run", tmp_path / "run")


def contains(now, then):
    if isinstance(then, dict):
        return all(key in now and contains(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(contains, now, then))
    return now == then


def test_a_format_1_run_opens_whole_and_still_works(folder, cli):
    run, stored = lp.load(folder), json.loads((folder / "results.json").read_text())
    assert stored.pop("format_version") == 1 and contains(run.result.model_dump(mode="json"), stored)
    assert cli("report", folder)[0] == 0 and (folder / "figures" / "steering.pdf").exists()
    assert [p.label for p in run.probe(1, model=FIXTURE / "model").predict("w1 w2 w7")] == ["hi", "lo", "hi"]
    assert run.direction(1, source="lo", target="hi").vector[0] == pytest.approx(2, abs=0.01)
    assert run.eraser(1)(torch.eye(32)[0])[0].abs() < 0.2
    lp.erase(run, layers=0, model=FIXTURE / "model", data=FIXTURE / "words.jsonl")
    assert [entry.layers for entry in run.result.erasure if entry.beats_controls] == [[1], [0]]


def test_report_repeats_the_runs_warnings(folder, cli):
    assert "Warning: The chosen penalty" in cli("report", folder)[2]


def test_a_newer_format_gets_a_clear_message(folder):
    path = folder / "results.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99, "novelty": 1}))
    with pytest.raises(lp.LayerprobeError, match=r"has format 99.*Upgrade"):
        lp.load(folder)


def test_a_probe_from_elsewhere_is_noticed(folder):
    shutil.copy(folder / "probes" / "training_marks.safetensors", folder / "probes" / "layer_1.safetensors")
    with pytest.raises(lp.LayerprobeError, match="belongs to another run"):
        lp.load(folder)
