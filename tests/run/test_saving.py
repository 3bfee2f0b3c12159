"""Finished work survives kills, rivals, full disks and damage."""

import errno
import json
import os
import re
import shlex
import shutil
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import layerprobe as lp
from tests import disks, planted
from tests.internals import folder as run_folder

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


@dataclass
class Remark:
    """An addition that brings a file, as an erasure does."""

    text: str

    def added_to(self, outcome):
        result = outcome.result.model_copy(update={"notes": [*outcome.result.notes, self.text]})
        return replace(
            outcome, result=result, files={**outcome.files, f"erasers/{self.text}.safetensors": b"1"}
        )


def small_run(layers=(0, 2)):
    words = planted.words(rows=300, types=20, width=4)
    return lp.sweep_arrays(dict.fromkeys(layers, words.context), words.labels, l2=0.1, folds=1)


@pytest.fixture
def saved(tmp_path, quick_reports, empty_cache):
    """A run with erasers and directions, and files of the user's own."""
    folder = shutil.copytree(FORMAT_1 / "run", tmp_path / "disk" / "run")
    lp.load(folder).save(folder)
    for name in ("notes.txt", "probes/mine.safetensors", "figures/mine.png", "sparse.csv"):
        (folder / name).write_text("mine")
    (folder / "slices.csv").write_text("layer,column,value,score,score_low,score_high")  # ours
    return folder


def visible_files(folder):
    files = disks.contents(folder).items()
    return {name: content for name, content in files if content is not None and not name.startswith(".")}


def kept_folder(message):
    return Path(re.search(r"is kept in (.+?)\. (To|Run) ", message)[1])


@pytest.mark.parametrize("change", ["new", "overwrite", "addition"])
def test_a_kill_at_any_file_operation_leaves_the_old_run_or_the_new(change, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    run = lp.load(saved) if change == "addition" else small_run()
    if change == "new":
        shutil.rmtree(saved)
    old_result, old_files = (None, {}) if change == "new" else (lp.load(saved).result, visible_files(saved))

    def work():
        run.add(Remark("added")) if change == "addition" else run.save(saved, overwrite=change == "overwrite")

    states = disks.states_during(work, saved.parent)
    new_result, new_files = lp.load(saved).result, visible_files(saved)
    assert len(states) > 10 and new_result != old_result
    assert change == "new" or list(new_files.values()).count(b"mine") == 4
    assert change != "overwrite" or not any(name.startswith(("erasers", "slices")) for name in new_files)
    undrawn = {name: new_files[name] for name in new_files.keys() - {"report.html", "figures/overview.svg"}}
    are_new = []
    for number, state in enumerate(states):
        folder = disks.restore(state, tmp_path / f"killed{number}") / "run"
        with disks.unwritable(folder.parent):
            found = lp.load(folder).result if folder.exists() else None
        assert found in (old_result, new_result)
        are_new.append(found == new_result)
        if found:
            assert lp.load(folder).result == found
            assert visible_files(folder) in ([new_files, undrawn] if are_new[-1] else [old_files])
        lp.load(saved).save(folder, overwrite=found is not None)
        assert visible_files(folder) == new_files and not list(folder.parent.rglob("*.partial"))
    assert are_new == sorted(are_new) and not are_new[0] and are_new[-1]


def test_a_reader_that_a_writer_overtakes_gets_one_whole_run(saved, monkeypatch):
    newer, read_csv = [small_run()], run_folder.read_csv

    def overtaken(path):
        while newer:
            newer.pop().save(saved, overwrite=True)
        return read_csv(path)

    monkeypatch.setattr(run_folder, "read_csv", overtaken)
    run = lp.load(saved)
    assert [entry.layer for entry in run.result.layers] == [0, 2] and "layer_2" in run.outcome.predictions[0]


def test_two_writers_with_different_caches_both_keep_their_entry(saved, tmp_path, monkeypatch):
    first, second, write_report = lp.load(saved), lp.load(saved), run_folder.write_report
    rival = threading.Thread(target=second.add, args=[Remark("second")])

    def let_the_rival_in(result, folder):
        if not rival.ident:
            monkeypatch.setenv("LAYERPROBE_CACHE", str(tmp_path / "another cache"))
            rival.start()
            rival.join(0.5)
        write_report(result, folder)

    monkeypatch.setattr(run_folder, "write_report", let_the_rival_in)
    first.add(Remark("first"))
    rival.join()
    assert lp.load(saved).result.notes[-2:] == ["first", "second"]


def test_someone_elses_half_moved_run_cannot_reach_outside_its_folder(saved):
    (saved.parent / "thesis.txt").write_text("mine")
    (saved / ".run.incoming" / "link").mkdir(parents=True)
    (saved / ".run.incoming" / ".obsolete").write_text(json.dumps(["../thesis.txt"]))
    (saved / ".run.incoming" / "link" / "thesis.txt").write_text("theirs")
    (saved / "link").symlink_to(saved.parent)
    lp.load(saved)
    (saved / "link").unlink()
    lp.load(saved)
    assert (saved.parent / "thesis.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "command", [["erase"], ["steer", "--source", "lo", "--target", "hi"], ["evaluate", "sample:"]]
)
def test_a_read_only_run_is_refused_before_the_work(command, saved, cli):
    with disks.unwritable(saved):
        status, _, errors = cli(command[0], saved, *command[1:], "--model", "./never/loaded")
    assert status == 2 and "Read-only file system. Copy the run" in errors


def test_a_read_only_run_is_still_reported(saved, cli):
    with disks.unwritable(saved):
        status, printed, errors = cli("report", saved, "--json")
    assert status == 0 and json.loads(printed)["erasure"] and "not drawn again" in errors


@pytest.mark.parametrize("accident", ["stray file", "full disk"])
def test_a_failed_last_save_keeps_the_run_and_its_advice_works(accident, saved, cli, tmp_path, monkeypatch):
    words, out, save = planted.words(rows=300, types=20, width=4), saved.parent / "out", lp.Run.save
    np.savez(tmp_path / "states.npz", layer_3=words.context, labels=words.labels)

    def unlucky_save(run, *arguments, **options):
        if accident == "stray file":
            out.mkdir()
            (out / "notes.txt").write_text("mine")
        with disks.unwritable(saved.parent if accident == "full disk" else saved, errno.ENOSPC):
            return save(run, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(lp.Run, "save", unlucky_save)
        status, _, errors = cli(
            "sweep-arrays", tmp_path / "states.npz", "--l2", "0.1", "--out", out, "--folds", 1
        )
    assert status == 2 and set(disks.contents(out)) <= {"notes.txt"}
    assert "failed save: 1" in cli("cache", "list")[1]
    advice = shlex.split(re.search(r"`layerprobe (report .*?) FOLDER`", errors)[1])
    assert cli(*advice, tmp_path / "recovered")[0] == 0
    assert lp.load(tmp_path / "recovered").probe(3)(words.context).shape == (300, 4)
    assert (tmp_path / "recovered" / "report.html").exists()


def test_an_addition_that_cannot_be_saved_is_kept_in_the_cache_and_in_memory(saved):
    run = lp.load(saved)
    with (
        disks.unwritable(saved, errno.ENOSPC),
        pytest.raises(lp.LayerprobeError, match="No space left") as failure,
    ):
        run.add(Remark("late"))
    assert lp.load(kept_folder(str(failure.value))).result.notes[-1] == "late"
    lp.load(saved).add(Remark("meanwhile"))
    run.save(saved)
    assert lp.load(saved).result.notes[-2:] == ["meanwhile", "late"]


def press_ctrl_c(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("change", ["new", "overwrite", "addition"])
@pytest.mark.parametrize(
    ("accident", "raised"), [(press_ctrl_c, KeyboardInterrupt), (lambda *_: 1 / 0, lp.LayerprobeError)]
)
def test_results_are_saved_before_their_report(change, accident, raised, saved, cli, monkeypatch, caplog):
    run = lp.load(saved) if change == "addition" else small_run()
    folder = saved.with_name("new") if change == "new" else saved
    with monkeypatch.context() as patch, pytest.raises(raised) as stopped:
        patch.setattr(run_folder, "write_report", accident)
        run.add(Remark("added")) if change == "addition" else run.save(folder, overwrite=True)
    assert f"`layerprobe report {folder}`" in f"{stopped.value} {caplog.text}"
    assert lp.load(folder).result == run.result and run.folder == folder
    assert change != "addition" or run.result.notes[-1] == "added"
    assert not (folder / "report.html").exists()  # the old one would tell of other results
    assert (
        f"layerprobe report {folder}" in cli("sweep", "./unused", "sample:", "--out", folder, "--folds", 1)[2]
    )
    assert cli("report", folder)[0] == 0 and (folder / "report.html").exists()


def test_an_interrupted_redrawing_leaves_the_report(saved, monkeypatch):
    before = visible_files(saved)
    monkeypatch.setattr(run_folder, "write_report", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        lp.load(saved).save(saved)
    assert visible_files(saved) == before


def test_ctrl_c_before_the_results_are_in_place_keeps_them_in_the_cache(saved, monkeypatch, caplog):
    run = lp.load(saved)
    monkeypatch.setattr(run_folder, "changing", press_ctrl_c)  # as while another command holds the lock
    with pytest.raises(KeyboardInterrupt):
        run.add(Remark("late"))
    assert lp.load(kept_folder(caplog.text)).result.notes[-1] == "late"


def test_no_output_file_replaces_a_part_of_a_run(saved, cli, tmp_path):
    before, run = visible_files(saved), lp.load(saved)
    (tmp_path / "link").symlink_to(saved / "probes")
    probe_file = next(name for name in run.result.files if name.startswith("probes/layer"))
    for target in (saved / probe_file, tmp_path / "link" / Path(probe_file).name, saved / "results.json"):
        status, _, errors = cli("extract", "./unused", "sample:", "--out", target, "--overwrite")
        assert status == 2 and "would no longer open" in errors
        with pytest.raises(lp.LayerprobeError, match="would no longer open"):
            run.eraser(id=run.result.erasure[0].id).save(target)
    export = ("export", saved, "--model", FORMAT_1 / "model", "--overwrite", "--out")
    assert cli(*export, saved / probe_file)[0] == 2
    assert visible_files(saved) == before
    assert cli(*export, saved / "probes/mine.safetensors")[0] == 0


@pytest.mark.parametrize("kept_bytes", [0, 10, 500])
def test_overwrite_replaces_a_damaged_run(kept_bytes, saved):
    (saved / "results.json").write_bytes((saved / "results.json").read_bytes()[:kept_bytes])
    with pytest.raises(lp.LayerprobeError, match="overwrite"):
        run_folder.check_destination(saved, overwrite=False)
    small_run().save(saved, overwrite=True)
    left = {name for name in visible_files(saved) if name.endswith((".safetensors", ".jsonl"))}
    assert left == set(lp.load(saved).result.files) - {"predictions.csv"} | {"probes/mine.safetensors"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_are_saved_and_found_again(cli, tmp_path):
    data, out = (tmp_path / os.fsdecode(name) for name in (b"w\xf6rter.jsonl", b"l\xe4ufe"))
    shutil.copy(FORMAT_1 / "words.jsonl", data)
    options = ["--label", "read", "--layers", "1", "--l2", "0.1", "--limit", "60", "--out", out]
    status, printed, errors = cli("sweep", FORMAT_1 / "model", data, *options, "--folds", 1)
    assert status == 0 and "rter.jsonl" in printed, errors
    assert Path(lp.load(out).result.data.source) == data
    assert json.loads(cli("report", out, "--json")[1])["data"]["name"] == data.name


@pytest.mark.parametrize("parents", [[], ["new"]])
@pytest.mark.parametrize(
    "command",
    [["sweep", "./unused", "sample:"], ["extract", "./unused", "sample:"], ["compare", "first", "second"]],
)
def test_an_out_that_is_too_long_is_refused_before_the_work(command, parents, cli, tmp_path):
    status, _, errors = cli(*command, "--out", tmp_path.joinpath(*parents, "x" * 300))
    assert status == 2 and "Cannot write to" in errors and "name too long" in errors
    assert not list(tmp_path.iterdir())


def test_compare_on_a_full_disk(saved, cli, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("layerprobe.questions.grid.comparing.write_comparison", fill_the_disk)
    status, _, errors = cli("compare", saved, FORMAT_1 / "run", "--out", tmp_path / "index")
    assert status == 2 and f"Cannot write to {tmp_path / 'index'}: No space left" in errors
