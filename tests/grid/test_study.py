import json
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import numpy as np
import pytest

import layerprobe as lp
from tests import planted, tiny, wired
from tests.internals import Runner, check_cells, execution, extraction, full_settings, read_csv, read_study
from tests.internals import cluster as cluster_module


def write_study(folder, text):
    (folder / "study.toml").write_text(text)
    return folder / "study.toml"


def results_of(printed):
    return {run["name"]: run["result"] for run in json.loads(printed)["runs"]}


def test_the_grid_is_the_product_of_its_axes(tmp_path):
    study = """
        models = ["gpt2", { name = "org/pythia", revisions = ["step1", "step2"] }]
        data = ["corpus"]
        labels = ["upos", { label = "Number", steer = { source = "Sing", target = "Plur" } }, { study = "structure" }]
        settings = [{ seed = 0 }, { seed = 1 }]
        l2 = 0.1
        erase = true
    """
    cells = {cell.name: cell for cell in read_study(write_study(tmp_path, study))}
    assert len(cells) == len({cell.folder_name for cell in cells.values()}) == 18
    number, trees = cells["org/pythia@step2 / Number / seed=1"], cells["gpt2 / structure / seed=0"]
    assert number.options == {"revision": "step2", "label": "Number", "seed": 1, "l2": 0.1}
    assert (number.data, number.erase, len(number.steer)) == (str(tmp_path / "corpus"), ({},), 1)
    assert (trees.options, trees.erase) == ({"seed": 0}, ())


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("lables = ['upos']", "unknown key 'lables' at the top level. Did you mean 'labels'"),
        ("labels = ['upos', { label = 'Number', wher = 'a=b' }]", "entry 2 of labels. Did you mean 'where'"),
        ("[erase]\nmetod = 'inlp'", "Did you mean 'method'"),
        ("[steer]\nsource = 'a'", "`target` is required"),
        ("layers = 'top'", "`layers`"),
        ("epochs = 3", "'epochs' applies to none"),
        ("labels = ['upos', 'upos']", "two cells are both called"),
        ("layers = ", "line 3"),
        ("label = 'upos'\npool = 'max'", "pool = 'max' applies to none"),
        (
            "label = 'upos'\nsettings = [{ align = 'first' }, { pool = 'max' }]",
            "pool = 'max' applies to none",
        ),
        ("label = 'upos'\nsettings = [{ pool = 'mean' }, { pool = 'max' }]", "are the same sweep"),
    ],
)
def test_a_wrong_file_is_refused_before_any_work(extra, message, cli, tmp_path):
    study = write_study(tmp_path, f"models = ['gpt2']\ndata = ['sample:']\n{extra}\n")
    status, _, errors = cli("run", study, "--out", tmp_path / "out")
    assert status == 2 and message in errors and not (tmp_path / "out").exists()


def test_a_study_file_is_read_as_any_editor_saves_unicode(tmp_path):
    text, path = "models = ['gpt2']\r\ndata = ['wörter.csv']\r\n", tmp_path / "study.toml"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert read_study(path)[0].data == str(tmp_path / "wörter.csv")
    path.write_bytes(text.encode("cp1252"))
    with pytest.raises(lp.LayerprobeError, match="line 2 is not UTF-8"):
        read_study(path)


def test_words_and_texts_may_share_a_study_that_sets_both_rules(tmp_path):
    (tmp_path / "texts.csv").write_text(
        "text,label\n" + "".join(f"text {n},{'ab'[n % 2]}\n" for n in range(60))
    )
    study = """
        models = ["gpt2"]
        data = [{ path = "sample:", label = "upos" }, "texts.csv"]
        settings = [{ align = "first", pool = "max" }, {}]
    """
    cells = read_study(write_study(tmp_path, study))
    check_cells(cells)
    rules = [(settings.align, settings.pool) for settings, _ in map(full_settings, cells)]
    assert rules == [("first", None), ("last", None), (None, "max"), (None, "mean")]


def test_failures_are_recorded_and_a_second_run_does_only_what_is_missing(
    cli, tmp_path, empty_cache, monkeypatch
):
    tiny.saved(tiny.model(), tmp_path / "causal")
    study = write_study(
        tmp_path,
        "models = ['./masked', './causal']\ndata = ['sample:']\nlabels = ['upos', 'Number']\nlayers = '1-2'",
    )
    command = ("run", study, "--out", tmp_path / "out", "--json")
    costs = json.loads(cli(*command, "--dry-run")[1])
    assert [cost["bytes"] for cost in costs] == [
        0,
        0,
        2 * 4 * tiny.WIDTH * len(lp.sample().per_word("form")),
        0,
    ]
    assert "would fail" in costs[0]["state"] and not (tmp_path / "out").exists()

    swept, sweep = [], execution.sweep_outcome
    monkeypatch.setattr(
        execution, "sweep_outcome", lambda *arguments: swept.append(arguments[2].label) or sweep(*arguments)
    )
    status, printed, _ = cli(*command, "--cell", 3)
    assert (status, list(results_of(printed))) == (0, ["causal / Number"])
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", None)  # this model and text are already extracted
        status, printed, _ = cli(*command)
    assert status == 1 and list(results_of(printed)) == ["causal / upos", "causal / Number"]
    assert all("no model folder" in cause for cause in json.loads(printed)["failures"].values())

    tiny.saved(tiny.model("bert"), tmp_path / "masked")
    swept.clear()
    status, printed, _ = cli(*command)
    comparison, results = json.loads(printed), results_of(printed)
    assert (status, swept, comparison["failures"]) == (0, ["upos", "Number"], {})
    assert {(result["method"]["rule"], result["method"]["l2"]) for result in results.values()} == {
        ("last", 0.01)
    }
    assert any("cannot see to the right" in warning for warning in comparison["warnings"])
    assert len(comparison["differences"]) == 2
    assert all((tmp_path / "out" / run["link"]).exists() for run in comparison["runs"])

    tiny.saved(tiny.model(seed=1), tmp_path / "causal")
    changed = results_of(cli(*command, "--cell", 2)[1])
    assert (
        changed["causal / upos"]["model"]["fingerprint"] != results["causal / upos"]["model"]["fingerprint"]
    )


def test_an_edited_study_keeps_only_the_interventions_that_it_now_asks_for(tmp_path, monkeypatch):
    tiny.saved(wired.network(), tmp_path / "model")
    (tmp_path / "words.jsonl").write_text("".join(json.dumps(row) + "\n" for row in wired.sentences(200)))

    def run(steps, only=None):
        labels = f"labels = [{{ label = 'read', {steps} }}, 'idle']"
        study = write_study(
            tmp_path, f"models = ['model']\ndata = ['words.jsonl']\nlayers = 1\nfolds = 1\n{labels}"
        )
        comparison = lp.study(study, tmp_path / "out", cell=only)
        assert not comparison.just_failed
        return {run.name: run.result for run in comparison.runs}.get("model / read")

    first = run("erase = true, steer = { source = 'lo', target = 'hi', doses = 1, generations = 1 }")
    assert first.verdict.causal == "used" and first.steering
    monkeypatch.setattr(execution, "sweep_outcome", None)  # the probes stay
    assert run("erase = { layers = 0 }", only=1) is None
    second = run("erase = { layers = 0 }")
    assert ([entry.layers for entry in second.erasure], second.steering) == ([[0]], [])
    assert second.erasure[0].p_value == second.erasure[0].uncorrected_p
    last = run("erase = false")
    assert last.verdict.causal == "untested" and not {"erasure", "steering"} & set(last.findings)
    assert {path.parent.name for path in (tmp_path / "out").glob("runs/*/*/*")} == {"probes"}


def test_compare_pairs_only_runs_with_the_same_test_rows(cli, tmp_path):
    words = planted.words()
    options = {
        "good": (words.context, {"l2": 0.01}),
        "=poor_": (words.identity, {"l2": 0.1}),
        "other": (words.context, {"seed": 1}),
    }
    runs = {
        name: lp.sweep_arrays({0: states}, folds=1, **words.columns, **some)
        for name, (states, some) in options.items()
    }
    folders = [run.save(tmp_path / name) for name, run in runs.items()]
    _, printed, errors = cli("compare", *folders, "--out", tmp_path / "out", "--json")
    comparison = json.loads(printed)
    assert "Warning: The runs differ in the penalty" in errors
    (difference,) = comparison["differences"]
    gap = runs["good"].result.layers[0].score.value - runs["=poor_"].result.layers[0].score.value
    assert difference["score"]["low"] < difference["score"]["value"] == pytest.approx(gap)
    assert any("the penalty" in w for w in comparison["warnings"]) and any(
        "test rows" in w for w in comparison["warnings"]
    )
    assert (
        len(read_csv(tmp_path / "out" / "comparison.csv")[1]) >= 3
        and r"poor\_" in (tmp_path / "out" / "peaks.tex").read_text()
    )
    header, *lines = (folders[1] / "predictions.csv").read_text().splitlines(keepends=True)
    (folders[1] / "predictions.csv").write_text("".join([header, *sorted(lines)]))
    assert "cannot be paired" in cli("compare", *folders, "--out", tmp_path / "out")[2]
    (folders[0] / "figures").mkdir(exist_ok=True)  # as its report would, which tests do not draw
    status, _, errors = cli("compare", *folders[::2], "--out", folders[0])
    assert status == 2 and "would be replaced" in errors


def test_a_paired_interval_respects_either_runs_groups_in_either_order(tmp_path):
    rows = np.arange(3000)
    labels, groups = rows % 2, rows // 20
    split = np.array(["train"] * 1600 + ["dev"] * 400 + ["test"] * 1000)
    patchy = np.where(groups % 4 == 0, 1 - labels, labels)  # wrong in whole groups
    for name, states, own in (("rows", labels, None), ("groups", patchy, groups)):
        run = lp.sweep_arrays({0: states[:, None]}, labels, groups=own, split=split, l2=0.1)
        run.save(tmp_path / name)
    forth, back = (
        lp.compare([tmp_path / name for name in names], tmp_path / "out").differences[0].score
        for names in (["rows", "groups"], ["groups", "rows"])
    )
    assert (forth.low, forth.high) == pytest.approx((-back.high, -back.low))
    assert forth.high - forth.low == pytest.approx(4 * np.sqrt(0.26 * 0.74 / 50), rel=0.15)


@pytest.fixture
def scheduler():
    """A real scheduler and two worker processes, with no nanny to restart them."""
    distributed = pytest.importorskip("distributed")
    with ExitStack() as stack:
        options = {
            "host": "127.0.0.1",
            "scheduler_port": 0,
            "dashboard_address": "127.0.0.1:0",
            "protocol": "tcp",
        }
        local = stack.enter_context(distributed.LocalCluster(n_workers=0, **options))
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            local.scheduler_address,
            "--host",
            "127.0.0.1",
        ]
        command += ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        workers = [
            stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)) for _ in range(2)
        ]
        for worker in workers:
            stack.callback(worker.kill)
        local.wait_for_workers(2, timeout=60)
        yield local, workers


@pytest.mark.slow
def test_a_cluster_gives_the_local_results_even_when_a_worker_is_killed(
    scheduler, cli, tmp_path, monkeypatch
):
    local, workers = scheduler
    monkeypatch.setattr(extraction, "_SHARD_TOKENS", 300)
    tiny.saved(wired.network(), tmp_path / "model")
    (tmp_path / "words.jsonl").write_text("".join(json.dumps(row) + "\n" for row in wired.sentences()))
    study = write_study(
        tmp_path,
        "models = ['model']\ndata = ['words.jsonl']\nlabel = 'read'\nfolds = 1\n"
        "untrained = true\nl2 = 'auto'\nerase = { layers = 1 }",
    )
    monkeypatch.setenv("LAYERPROBE_CACHE", str(tmp_path / "own"))
    (expected,) = results_of(cli("run", study, "--out", tmp_path / "here", "--json")[1]).values()

    monkeypatch.setenv("LAYERPROBE_CACHE", str(tmp_path / "shared"))
    monkeypatch.setattr(Runner, "run", None)  # the driver extracts nothing
    finished, shards_at_the_kill = threading.Event(), []

    def kill_midway():
        while not finished.wait(0.005):
            if shards := list((tmp_path / "shared").rglob("*.bin")):
                workers[0].send_signal(signal.SIGKILL)
                shards_at_the_kill.append(len(shards))
                return

    killer = threading.Thread(target=kill_midway)
    killer.start()
    try:
        status, printed, errors = cli(
            "run", study, "--out", tmp_path / "there", "--cluster", local.scheduler_address, "--json"
        )
    finally:
        finished.set()
        killer.join()
    assert status == 0, errors
    assert workers[0].wait(10) == -signal.SIGKILL
    assert shards_at_the_kill[0] < len(list((tmp_path / "shared").rglob("*.bin")))
    (found,) = results_of(printed).values()

    def numbers(result):
        measures = [layer[name] for layer in result["layers"] for name in ("score", "control", "untrained")]
        return [list(measure.values()) for measure in [*measures, result["erasure"][0]["increase"]]]

    np.testing.assert_allclose(numbers(found), numbers(expected), atol=1e-5)
    assert found["verdict"] == expected["verdict"] and found["verdict"]["causal"] == "used"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_worker_that_cannot_see_the_store_is_a_clear_error(scheduler, cli, tmp_path, monkeypatch):
    study = write_study(tmp_path, "models = ['unused']\ndata = ['sample:']")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERPROBE_CACHE", "/proc/self/cwd/cache")  # a different folder in each process
    status, _, errors = cli(
        "run", study, "--out", tmp_path / "out", "--cluster", scheduler[0].scheduler_address
    )
    assert status == 2 and "cannot see the store" in errors


def test_an_unreachable_scheduler_is_a_clear_error(cli, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(cluster_module, "_CONNECT_SECONDS", 0.5)
    study = write_study(tmp_path, "models = ['unused']\ndata = ['sample:']")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, _, errors = cli(
            "run", study, "--out", tmp_path / "out", "--cluster", f"127.0.0.1:{closed.getsockname()[1]}"
        )
    assert status == 2 and "Cannot reach a Dask scheduler" in errors
