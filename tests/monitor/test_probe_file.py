"""A probe as one file. Never regenerate the fixtures: every later version must open them."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import layerprobe as lp
from tests import tiny
from tests.monitor.texts import QUICK, pair, prompts, question_run, questions, states_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
OLD = FIXTURES / "format-1"
TEXTS = ["Is it so?", "The cat sat on the mat."]


def header_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["header"])


@pytest.fixture(scope="module")
def folder(tiny_gpt2, tmp_path_factory):
    """A saved run of a model and data that load by name."""
    place = tmp_path_factory.mktemp("exported")
    rows = [row | {"split": ("train", "dev", "test")[n % 3]} for n, row in enumerate(questions(150))]
    (place / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = lp.sweep(tiny_gpt2, place / "data.jsonl", probe="attention", layers="1,2", folds=1, **QUICK)
    return run.save(place / "run")


@pytest.mark.parametrize(
    "options", [{"pool": "max"}, {"probe": "attention"}, {"probe": "rolling", "window": 3}], ids=str
)
def test_a_loaded_probe_predicts_and_watches_as_the_runs_does(options, tmp_path):
    network, probe = pair()[0], question_run(**options).probe()
    alarm = probe.calibrate(on="ask", false_alarms=0.2)
    loaded = pickle.loads(pickle.dumps(lp.Probe.load(probe.save(tmp_path / "probe.safetensors"))))
    assert (loaded.alarm, loaded.classes, loaded.site) == (alarm, probe.classes, probe.site)
    with probe.watching(network) as ours, loaded.watching(network) as theirs:  # the file has the tokenizer
        ours.stopping(false_alarms=0.5)
        theirs.stopping(false_alarms=0.5)
        network.generate(**prompts(*TEXTS), max_new_tokens=3)
    assert np.array_equal(ours.scores, theirs.scores, equal_nan=True) and ours.alarms == theirs.alarms
    assert loaded.predict(TEXTS, model=pair()) == probe.predict(TEXTS)


@pytest.mark.parametrize(
    "options",
    [{}, {"pool": "max"}, {"pool": "last"}, {"probe": "attention"}, {"probe": "rolling", "window": 3}],
    ids=str,
)
def test_a_probe_takes_a_batch_of_token_states_with_a_mask(options):
    probe = question_run(**options).probe()
    states, mask = torch.full((3, 30, tiny.WIDTH), torch.nan), torch.zeros(3, 30, dtype=torch.long)
    for row, (text, start) in enumerate(zip(TEXTS, (5, 0), strict=True)):
        own = states_of(pair()[0], prompts(text).input_ids[0])[0, 1:]
        states[row, start : start + len(own)], mask[row, start : start + len(own)] = own, 1
    scores = probe(states, mask)
    expected = [list(said.probabilities.values()) for said in probe.predict(TEXTS)]
    assert np.abs(scores[:2] - expected).max() < 1e-4 and np.isnan(scores[2]).all()
    assert np.array_equal(probe(states.numpy(), mask.bool().numpy()), scores, equal_nan=True)
    for bad in ((states, mask[:, 1:]), (states, mask - 1), (states[..., 1:], mask), (states[0], mask[0])):
        with pytest.raises(lp.LayerprobeError, match=r"A mask holds|This probe takes"):
            probe(*bad)


def test_export_predict_and_evaluate_need_no_run(cli, folder, tiny_gpt2, tmp_path):
    run, path, data = lp.load(folder), tmp_path / "probe.safetensors", folder.parent / "data.jsonl"
    other = 3 - run.result.verdict.layer
    arguments = (
        "export",
        folder,
        "--out",
        path,
        "--layer",
        other,
        "--alarm-on",
        "ask",
        "--false-alarms",
        0.1,
    )
    status, printed, _ = cli(*arguments)
    assert status == 0 and "probability of ask exceeds" in printed and "already exists" in cli(*arguments)[2]
    header, entry = header_of(path), run.result.at(other)
    assert header["model"]["fingerprint"] == run.result.model.fingerprint and header["classes"] == [
        "ask",
        "tell",
    ]
    assert (header["site"], header["pooling"]["rule"], header["threshold"]["on"]) == (
        f"layer_{other}",
        "attention",
        "ask",
    )
    assert header["test"]["score"] == entry.score.model_dump() and entry.score.low is not None
    assert not any(
        row["text"][:25].encode() in path.read_bytes() for row in questions(150) if len(row["text"]) > 15
    )

    assert (
        cli("predict", path, TEXTS[0], "--json")[1]
        == cli("predict", folder, TEXTS[0], "--layer", other, "--json")[1]
    )
    assert "holds only the probe of" in cli("predict", path, TEXTS[0], "--layer", 3 - other)[2]
    before, (status, printed, _) = path.read_bytes(), cli("evaluate", path, data)
    assert status == 0 and f"layer {other} has accuracy {entry.score.value:.3f}" in " ".join(printed.split())
    assert path.read_bytes() == before and "Report:" not in printed
    (evaluation,) = lp.evaluate(lp.Probe.load(path), questions(150)).result.evaluations
    assert evaluation.shared_texts == run.result.data.counts.train and len(evaluation.layers) == 1

    tuned = tiny.saved(tiny.model(head="CausalLM", seed=1), tmp_path / "tuned")
    for command in (("predict", path, TEXTS[0]), ("evaluate", path, data)):
        assert "add --allow-other-model" in cli(*command, "--model", tuned)[2]
        status, _, said = cli(*command, "--model", tuned, "--allow-other-model")
        assert status == 0 and "may not hold" in said


def test_saving_sets_up_the_alarm_by_itself_or_says_why_not(folder, tmp_path, caplog):
    path, network = tmp_path / "probe.safetensors", pair()[0]
    with lp.Probe.load(lp.load(folder).probe().save(path)).watching(network) as watch:
        watch.stopping(on="ask", false_alarms=0.1)
        with pytest.raises(lp.LayerprobeError, match="needs at least 99 texts"):
            watch.stopping(on="ask")
    lp.load(folder).probe(data=tmp_path / "gone.jsonl").save(path)
    assert "no threshold to stop a generation at" in caplog.text
    probe = lp.Probe.load(path)
    with probe.watching(network) as watch, pytest.raises(lp.LayerprobeError, match="no threshold yet"):
        watch.stopping(on="ask")
    with pytest.raises(lp.LayerprobeError, match="Give calibrate harmless texts"):
        probe.calibrate(on="ask")
    assert probe.calibrate(TEXTS * 5, on="ask", false_alarms=0.2).harmless_texts == 10


def test_a_probe_of_arrays_is_saved_too(tmp_path):
    states = np.random.default_rng(0).normal(size=(80, 4))
    labels = np.where(states[:, 0] > 0, "up", "down")
    run = lp.sweep_arrays({"one": states, "two": -states}, labels, l2=0.1, folds=1)
    path = run.probe("two").save(tmp_path / "probe.safetensors")
    assert np.array_equal(lp.Probe.load(path)(states), run.probe("two")(states))
    evaluated = lp.evaluate(path, {"two": -states}, labels=labels, keep_training_rows=True)
    assert evaluated.result.evaluations[0].layers[0].score.value > 0.9


def test_a_probe_of_a_format_1_run_is_saved_too(tmp_path):
    run = lp.load(shutil.copytree(OLD / "run", tmp_path / "run"))
    probe = lp.Probe.load(run.probe(1).save(tmp_path / "probe.safetensors"), model=OLD / "model")
    assert [said.label for said in probe.predict("w1 w2 w7")] == ["hi", "lo", "hi"]
    assert probe.result.at(1).score == run.result.at(1).score


def test_a_file_of_version_1_opens_and_gives_the_same_scores():
    probe = lp.Probe.load(FIXTURES / "probe-1.safetensors", model=OLD / "model")
    assert header_of(FIXTURES / "probe-1.safetensors")["format_version"] == 1
    scores = [said.probabilities["seven"] for said in probe.predict(["w2 w7 w4", "w2 w3 w4"])]
    assert scores == pytest.approx([0.99515, 0.01211], abs=1e-4)
    assert (probe.alarm.on, probe.alarm.false_alarms, probe.alarm.warm_up) == ("seven", 0.1, 1)
    assert probe.calibrate(false_alarms=0.1) == probe.alarm and probe.result.judged.score.low > 0.5


def test_a_file_of_version_2_opens_and_gives_the_same_scores():
    probe = lp.Probe.load(FIXTURES / "probe-2.safetensors", model=OLD / "model")
    assert header_of(FIXTURES / "probe-2.safetensors")["format_version"] == 2
    scores = [said.probabilities["seven"] for said in probe.predict(["w2 w7 w4", "w2 w3 w4"])]
    assert scores == pytest.approx([0.99793, 0.00437], abs=1e-4)
    assert (probe.alarm.on, probe.alarm.false_alarms, probe.alarm.at) == ("seven", 0.1, "end")
    assert probe.alarm.threshold == pytest.approx(0.009964, abs=1e-6)
    assert probe.calibrate(false_alarms=0.1, at="end") == probe.alarm and probe.result.judged.score.value == 1


def rewritten(content, path, **changes):
    path.write_bytes(content)
    return safetensors.numpy.save(
        safetensors.numpy.load(content), {"header": json.dumps(header_of(path) | changes)}
    )


def test_a_damaged_foreign_or_newer_file_gets_a_clear_message(cli, tmp_path):
    good, path = (FIXTURES / "probe-1.safetensors").read_bytes(), tmp_path / "probe.safetensors"
    cases = [
        (b"", "not a safetensors file"),
        (b"text,label\n" * 9, "not a safetensors file"),
        (good[:-10], "is damaged"),
        (good[:-10] + bytes([good[-10] ^ 1]) + good[-9:], "changed since it was saved"),
        (rewritten(good, path, classes=["a", "b"]), "changed since it was saved"),
        (rewritten(good, path, format_version=3), "has format 3.*Upgrade"),
        (rewritten(good, path, format_version="1"), "header is unreadable"),
        ((OLD / "model" / "model.safetensors").read_bytes(), "not a saved probe"),
        ((OLD / "run" / "probes" / "layer_1.safetensors").read_bytes(), "Make one with layerprobe export"),
        (next((OLD / "run" / "directions").iterdir()).read_bytes(), "a saved direction, not a probe"),
    ]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(lp.LayerprobeError, match=message):
            lp.Probe.load(path)
    assert cli("predict", path, "w1")[0] == cli("evaluate", path, OLD / "words.jsonl")[0] == 2
    for place, message in ((tmp_path / "none.safetensors", "no probe file"), (OLD / "run", "Open a RUN")):
        with pytest.raises(lp.LayerprobeError, match=message):
            lp.Probe.load(place)
    with pytest.raises(lp.LayerprobeError, match="holds a saved probe"):
        lp.Direction.load(FIXTURES / "probe-1.safetensors")


def test_export_refuses_what_it_cannot_write(cli, folder, tmp_path):
    cases = {
        ("x.pt",): "End it in .safetensors",
        ("x.safetensors", "--dose", 2): "no use for --dose",
        ("x.safetensors", "--false-alarms", 5): "between 0 and 1",
        ("x.safetensors", "--alarm-on", "shout"): "no class 'shout'",
        ("x.gguf",): "Run steer first",
    }
    for (name, *flags), message in cases.items():
        status, _, said = cli("export", folder, "--out", tmp_path / name, *flags)
        assert status == 2 and message in said
    assert not list(tmp_path.iterdir())
