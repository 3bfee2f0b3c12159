"""A study mends what was damaged, and redoes nothing that was finished."""

import errno
import json
import shutil
from pathlib import Path

import pytest

import layerprobe as lp
from tests import disks
from tests.internals import execution

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def study(tmp_path, cli, quick_reports):
    shutil.copy(FORMAT_1 / "words.jsonl", tmp_path)
    (tmp_path / "study.toml").write_text(
        f"models = ['{FORMAT_1 / 'model'}']\ndata = ['words.jsonl']\n"
        "labels = ['read', 'idle']\nlayers = 1\nlimit = 60\ncontrols = 1\nfolds = 1"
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
    save = execution.CellFolder.save

    def on_a_full_disk(*arguments):
        with disks.unwritable(tmp_path / "out", errno.ENOSPC):
            return save(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(execution.CellFolder, "save", on_a_full_disk)
        status, comparison = study()
    assert status == 1 and "Run the study again" in comparison["failures"]["model / idle"]
    monkeypatch.setattr(execution, "sweep_outcome", None)
    shutil.rmtree(empty_cache / "states")
    status, comparison = study()
    assert (status, len(comparison["runs"])) == (0, 2) and not list((empty_cache / "rescued").iterdir())


def names(comparison):
    return [run["name"] for run in comparison["runs"]]


def test_scores_on_replaced_data_leave_the_comparison(study, tmp_path, monkeypatch):
    _, whole = study()
    data = tmp_path / "words.jsonl"
    original = data.read_text()
    data.write_text("".join(original.splitlines(keepends=True)[::-1]))
    status, comparison = study("--cell", 1)
    assert (status, names(comparison)) == (0, ["model / idle"])
    assert comparison["failures"] == {"model / read": "Not run since its inputs changed."}
    with monkeypatch.context() as patch:
        patch.setattr(execution, "sweep_outcome", None)
        status, comparison = study()
    assert (status, names(comparison), comparison["differences"]) == (1, ["model / idle"], [])
    data.write_text(original.replace('"read"', '"renamed"').replace('"idle"', '"too"'))
    status, comparison = study()
    assert (status, names(comparison), len(comparison["failures"])) == (1, [], 2)
    data.write_text(original)
    assert study() == (0, whole)


def test_a_cell_is_swept_again_when_its_confound_is_corrected(tiny_gpt2, tmp_path):
    def planned_after(shift):
        rows = [{"text": f"w{n} w{n % 7}", "label": "ab"[n % 2], "kind": (n + shift) % 3} for n in range(60)]
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return lp.study(tmp_path / "kinds.toml", tmp_path / "kinds", dry_run=True)[0].state

    (tmp_path / "kinds.toml").write_text(
        f"models = [{str(tiny_gpt2)!r}]\ndata = ['rows.jsonl']\nconfound = 'kind'\n"
        "layers = '1'\nfolds = 1\nuntrained = false\n"
    )
    planned_after(0)
    lp.study(tmp_path / "kinds.toml", tmp_path / "kinds")
    assert planned_after(0) == "done" != planned_after(1)


def test_what_was_added_by_hand_outlives_a_cell_that_is_swept_again(study, tmp_path):
    folder = (tmp_path / "out" / study("--cell", 0)[1]["runs"][0]["link"]).parent
    data = tmp_path / "words.jsonl"
    lines = data.read_text().splitlines(keepends=True)
    (tmp_path / "other.jsonl").write_text("".join(lines[-20:]))
    evaluated = lp.evaluate(folder, tmp_path / "other.jsonl").result
    data.write_text("".join(lines[::-1]))
    assert not study("--cell", 0)[1]["runs"][0]["result"]["evaluations"]
    (copy,) = (tmp_path / "out" / "replaced").iterdir()
    assert lp.load(copy).result == evaluated


def test_a_new_release_sweeps_again_and_keeps_the_old_run(study, tmp_path, monkeypatch):
    study("--cell", 0)
    monkeypatch.setattr(execution, "library_versions", lambda: {"layerprobe": "99"})
    assert study("--dry-run")[1][0]["state"] == "to run"
    assert names(study("--cell", 0)[1]) == ["model / read"] and study("--dry-run")[1][0]["state"] == "done"
    assert len(list((tmp_path / "out" / "replaced").glob("*/results.json"))) == 1


def test_ctrl_c_while_a_cell_is_drawn_repeats_no_work(study, tmp_path, monkeypatch):
    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("layerprobe.run.folder.write_report", press_ctrl_c)
        lp.study(tmp_path / "study.toml", tmp_path / "out")
    monkeypatch.setattr(execution, "sweep_outcome", None)
    status, comparison = study("--cell", 0)
    assert status == 0 and (tmp_path / "out" / comparison["runs"][0]["link"]).exists()


@pytest.mark.parametrize("nested", ["[" * 5000 + "]" * 5000, "{" + ".".join("a" * 2000) + " = 1}"], ids=len)
def test_a_deeply_nested_study_file_gets_a_message(nested, cli, tmp_path):
    (tmp_path / "study.toml").write_text(f"models = ['m']\ndata = ['sample:']\nlayers = {nested}")
    status, _, errors = cli("run", tmp_path / "study.toml", "--out", tmp_path / "out")
    assert status == 2 and "study.toml" in errors and "nested too deeply" in errors
