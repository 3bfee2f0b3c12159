"""A study mends what was damaged, and redoes nothing that was finished."""

import errno
import json
import shutil
from pathlib import Path

import pytest

import layerprobe as lp
from layerprobe.grid import execution
from tests import disks

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def study(tmp_path, cli, quick_reports):
    (tmp_path / "study.toml").write_text(
        f"models = ['{FORMAT_1 / 'model'}']\ndata = ['{FORMAT_1 / 'words.jsonl'}']\n"
        "labels = ['read', 'idle']\nlayers = 1\nlimit = 60\ncontrols = 1"
    )

    def run(*options):
        status, printed, _ = cli(
            "run", tmp_path / "study.toml", "--out", tmp_path / "out", "--json", *options
        )
        return status, json.loads(printed)

    return run


def test_damaged_cells_are_listed_and_then_repaired(study, tmp_path):
    _, whole = study()
    folder = (tmp_path / "out" / whole["runs"][0]["link"]).parent
    for path in (folder / "results.json", folder / "probes/layer_1.safetensors", folder / "predictions.csv"):
        path.write_bytes(path.read_bytes()[:200])
        assert [cost["state"] for cost in study("--dry-run")[1]] == ["to run", "done"]
        status, partial = study("--cell", 1)
        assert status == 0 and path.name in partial["failures"]["model / read"]
        assert study() == (0, whole)
    folder.with_name(f"{folder.name}.json").write_text("[]")
    assert study() == (0, whole)
    (folder / "report.html").unlink()
    assert study() == (0, whole) and (folder / "report.html").exists()

    newer = json.dumps(json.loads((folder / "results.json").read_text()) | {"format_version": 99})
    (folder / "results.json").write_text(newer)
    assert study()[0] == 1 and (folder / "results.json").read_text() == newer


def test_a_cell_that_could_not_be_saved_is_not_swept_again(study, tmp_path, empty_cache, monkeypatch):
    save = lp.Run.save

    def on_a_full_disk(run, folder, **options):
        with disks.unwritable(tmp_path / "out", errno.ENOSPC):
            return save(run, folder, **options)

    with monkeypatch.context() as patch:
        patch.setattr(lp.Run, "save", on_a_full_disk)
        status, comparison = study()
    assert status == 1 and "Run the study again" in comparison["failures"]["model / idle"]
    monkeypatch.setattr(execution, "sweep", None)
    shutil.rmtree(empty_cache / "states")
    status, comparison = study()
    assert (status, len(comparison["runs"])) == (0, 2) and not list((empty_cache / "rescued").iterdir())


@pytest.mark.parametrize("nested", ["[" * 5000 + "]" * 5000, "{" + ".".join("a" * 2000) + " = 1}"], ids=len)
def test_a_deeply_nested_study_file_gets_a_message(nested, cli, tmp_path):
    (tmp_path / "study.toml").write_text(f"models = ['m']\ndata = ['sample:']\nlayers = {nested}")
    status, _, errors = cli("run", tmp_path / "study.toml", "--out", tmp_path / "out")
    assert status == 2 and "study.toml" in errors and "nested too deeply" in errors
