"""Any torch module as a model, against plain hooks and against answers that were wired in."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import layerprobe as lp
from tests import tiny
from tests.network.own_modules import Recurrent, Transformer, Wired, convolutional, hooked, wired_data

QUICK = {"l2": 0.01, "folds": 1}
BLOCKS = ["embed", "blocks.0", "blocks.1"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("batch_first", [True, False])
def test_layers_are_outputs_even_where_every_size_coincides(batch_first):
    module, ids = Transformer(batch_first), torch.randint(5, (8, 8))
    net = lp.Network(module, layers=BLOCKS)
    each, last = lp.extract(net, ids, unit="position"), lp.extract(net, ids.numpy(), pool="last")
    assert module.training and module.blocks[0].dropout.training and tiny.hooks_on(module) == 0
    for layer, name in enumerate(BLOCKS):
        states = hooked(module, name, ids)
        states = states if batch_first or not layer else states.transpose(0, 1)
        close(each[layer], states.flatten(0, 1))
        close(last[layer], states[:, -1])


def test_ragged_and_padded_inputs_are_read_without_padding():
    module, rows = Recurrent(), [[1, 2, 3, 4], [2], [0, 3], [4, 4, 1, 0]]
    net = lp.Network(module, layers=["embed", "rnn"])
    expected = [hooked(module, "rnn", torch.tensor([row]))[0].mean(0) for row in rows]
    close(lp.extract(net, rows)[1], np.stack(expected))
    mask = [[0] * (4 - len(row)) + [1] * len(row) for row in rows]
    padded = {"input": [[3] * (4 - len(row)) + row for row in rows], "attention_mask": torch.tensor(mask)}
    close(lp.extract(net, padded)[1], np.stack(expected))


def test_a_module_that_takes_time_first_is_given_time_first():
    module, ids = Recurrent(batch_first=False), torch.randint(5, (4, 4))
    close(lp.extract(lp.Network(module, ["rnn"]), ids)[0], hooked(module, "rnn", ids.T).mean(0))


def test_the_layers_of_a_cnn_are_their_means_before_any_change_in_place():
    module, images = convolutional(), np.random.default_rng(0).normal(size=(6, 1, 6, 6))
    net = lp.Network(module, layers=["0", "3", "5"])
    states, batch = lp.extract(net, {"input": images}), torch.tensor(images).float()
    close(states[0], hooked(module, "0", batch).mean((2, 3)))
    close(states[1], hooked(module, "3", batch).mean((2, 3)))
    close(states[2], module(batch).detach())
    with pytest.raises(lp.LayerprobeError, match=r"16 positions, and the layers have 16 \(0\), 4 \(3\), 1"):
        lp.sweep(net, {"input": torch.randn(60, 1, 6, 6), "y": torch.randint(2, (60, 16))}, label="y")


class Mixer(nn.Module):
    """It takes one size of input, and moves its axes after its last weights."""

    def __init__(self):
        super().__init__()
        self.across, self.along, self.out = nn.Linear(4, 4), nn.Linear(4, 4), nn.Identity()

    def forward(self, steps):
        return self.out(self.along(self.across(steps).mT).mT)


def test_doubtful_axes_are_asked_about():
    module, steps = Mixer(), torch.randn(4, 4, 4)
    with pytest.raises(lp.LayerprobeError, match=r"\(2, 4, 4\).*axes=.*'batch positions width'"):
        lp.extract(lp.Network(module, ["out"]), steps)
    for axes, time in (("batch positions width", 1), ({"out": "batch width positions"}, 2)):
        close(lp.extract(lp.Network(module, ["out"], axes=axes), steps)[0], module(steps).mean(time).detach())
    with pytest.raises(lp.LayerprobeError, match="can only be 'batch width positions'"):
        lp.extract(lp.Network(nn.Sequential(nn.Conv1d(4, 4, 1)), ["0"], axes="batch positions width"), steps)


class Centred(nn.Module):
    def forward(self, rows):
        return rows - rows.mean()


@pytest.mark.parametrize(
    ("module", "layers", "data", "message"),
    [
        (Transformer(), ["blocks.1", "embed"], [[1, 2]], "order that they run"),
        (Transformer(), ["blocks"], [[1, 2]], "ran 0 times"),
        (Transformer(), ["embed"], [[0.5, 2]], r"fails on a batch of these inputs, float32 \(2, 2\)"),
        (Transformer(), ["embed"], ["a text"], "reads tensors"),
        (Transformer(), ["embed"], {"input": [[1], [2]], "y": [0]}, "differ in length"),
        (Transformer(), ["embed"], {"input": [[1, 2]], "y": [[0, 1, 1]]}, "values for 3 positions"),
        (nn.Sequential(Centred()), ["0"], [[0.5, 2], [1, 7]], "depends on the rest of its batch"),
        (nn.Sequential(nn.Flatten(0, 1)), ["0"], torch.ones(3, 2, 2), "no axis holds the inputs"),
    ],
)
def test_what_would_be_misread_is_refused(module, layers, data, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.extract(lp.Network(module, layers), data)
    assert module.training and tiny.hooks_on(module) == 0


def test_states_follow_the_module_as_it_changes():
    module, rows = nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU()), torch.randn(5, 3)
    net = lp.Network(module, ["1"])
    lp.extract(net, rows)
    module[1].negative_slope = 0.5
    close(lp.extract(net, rows)[0], module(rows).detach())


def swept(each_position, label, **options):
    net = lp.Network(Wired(each_position), layers=["embed", "mix"])
    return net, lp.sweep(net, wired_data(each_position), label=label, **QUICK | options)


@pytest.mark.parametrize("each_position", [False, True])
@pytest.mark.parametrize(("label", "is_used"), [("read", True), ("carried", False)])
def test_only_what_the_module_reads_is_found_to_be_used(each_position, label, is_used):
    _, run = swept(each_position, label, untrained=False)
    assert run.result.at(1).score.value == 1
    lp.steer(lp.erase(run, layers=[1]), source=0, target=1, layers=[1], doses=[1])
    (erasure,), pushes = run.result.erasure, run.result.steering
    assert (run.result.verdict.causal == "used") == is_used == pushes[0].beats_random
    assert erasure.metric == ("task_loss" if is_used else "own_answer_loss")
    if is_used:  # its logits are -2x and 2x, and the classes lie at x = -1 and 1
        assert erasure.base == pytest.approx(np.log1p(np.exp(-4)), abs=1e-4)
        assert (pushes[0].base, pushes[0].doses[-1].effect.value) == pytest.approx((-4, 8), abs=0.7)


def test_a_metric_and_a_saved_edit_reach_the_users_own_module():
    net, run = swept(False, "read", untrained=False)
    ids, read = wired_data(False)["input"][:40], wired_data(False)["read"][:40]
    module = net.module
    lp.erase(run, layers=[1], metric=lambda _: nn.CrossEntropyLoss(reduction="none")(module(ids), read))
    lp.steer(run, source=0, target=1, layers=[0], doses=[1], metric=lambda model: model(ids).diff()[:, 0])
    assert run.result.verdict.causal == "used" and run.result.steering[0].beats_random
    eraser = run.eraser(1)
    with eraser.applied(net):
        erased = module(ids)
    close(erased.detach(), module.head(eraser(hooked(module, "mix", ids)).mean(1)).detach())
    assert tiny.hooks_on(module) == 0
    with pytest.raises(lp.LayerprobeError, match="never ran the model"):
        lp.erase(run, metric=lambda _: torch.ones(9))


def test_an_mlp_is_scrubbed_and_steered_on_given_splits_with_truth_values_for_labels():
    module, rows = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 2)), torch.randn(200, 5)
    data = {name: {"input": x, "y": x[:, 0] > 0} for name, x in (("train", rows[:140]), ("test", rows[140:]))}
    run = lp.sweep(lp.Network(module, ["0", "1"]), data, label="y", untrained=False, **QUICK)
    lp.steer(lp.erase(run, scrub=True, draws=2), source=False, target=True, draws=2, doses=[1])
    assert run.result.erasure[0].measured_rows == 60 and run.result.steering[0].target == "true"
    assert [one.label for one in run.probe(0).predict([[3.0, 0, 0, 0, 0]])] == ["true"]


def test_edits_that_could_not_be_measured_are_refused():
    data = {"input": torch.randint(5, (80, 6)), "y": torch.arange(80) % 2}
    run = lp.sweep(lp.Network(Recurrent(), ["rnn"]), data, label="y", untrained=False, **QUICK)
    with pytest.raises(lp.LayerprobeError, match="ignores the first"):
        lp.erase(run)
    module = nn.Sequential(nn.Embedding(5, 4), nn.Flatten(), nn.Linear(24, 1))
    run = lp.sweep(lp.Network(module, ["0"]), data, label="y", untrained=False, **QUICK)
    with pytest.raises(lp.LayerprobeError, match="metric="):
        lp.erase(run)


def test_the_twin_shares_no_trained_weight_and_leaves_the_module_alone():
    module, seen = Transformer(), {}
    module.register_forward_pre_hook(lambda called, _: seen.update({id(called): called}))
    before, state = {k: v.clone() for k, v in module.state_dict().items()}, torch.get_rng_state()
    ids = torch.from_numpy(np.random.default_rng(0).integers(5, size=(60, 6)))
    run = lp.sweep(lp.Network(module, ["embed"]), {"input": ids, "y": ids[:, 0] % 2}, label="y", **QUICK)
    assert {"untrained", "raw_input"} <= set(run.result.baselines)
    assert run.result.baselines["raw_input"].score.value == 1 and torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    (twin,) = (called for called in seen.values() if called is not module)
    drawn = [name for name, weight in before.items() if weight.std() > 0]
    assert not any((twin.state_dict()[name] == before[name]).any() for name in drawn)
    assert twin.places.std().item() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("each_position", [False, True])
def test_a_run_and_its_probe_are_saved_and_used_again(each_position, tmp_path):
    net, run = swept(each_position, "read")
    data, fresh = wired_data(each_position), wired_data(each_position, 30)
    assert (run.result.at(1).selectivity is not None) == each_position
    lp.steer(lp.erase(run, layers=[1], draws=2), source=0, target=1, draws=2, doses=[1])
    assert lp.evaluate(run, fresh).result.evaluations[0].layers[1].score.value == 1
    assert lp.load(run.save(tmp_path / "run")).result.model.layers == ["embed", "mix"]
    with pytest.raises(lp.LayerprobeError, match=r"Network\(module, layers=\['embed', 'mix'\]\)"):
        lp.erase(tmp_path / "run", data=data)
    page = (tmp_path / "run" / "report.html").read_text()
    prose = re.sub(
        r"<(script|style|svg)\b.*?</\1>|<[^>]*>", " ", page.partition("Every setting")[0], flags=re.S
    )
    assert not re.findall(r".{0,50}\b(?:texts?|words?|prompts?|sentences?)\b.{0,50}", prose, flags=re.I)

    probe = lp.Probe.load(run.probe(1).save(tmp_path / "probe.safetensors"), model=net)
    assert [int(one.label) for one in probe.predict(fresh["input"])] == fresh["read"].flatten().tolist()
    with torch.no_grad():
        net.module.mix.bias += 1
    with pytest.raises(lp.LayerprobeError, match="is not the model"):
        probe.predict(fresh["input"])


def test_missing_labels_and_copies_count_as_they_do_for_texts():
    data = wired_data(True, 80)
    data["input"][-1], data["read"][-1] = data["input"][0], data["read"][0]
    data["read"][:, 0] = -100
    data |= {"split": ["train"] * 50 + ["dev"] * 10 + ["test"] * 20}
    result = lp.sweep(lp.Network(Wired(True), ["mix"]), data, label="read", untrained=False, **QUICK).result
    assert (result.data.counts.train, result.data.overlap, result.method.resample_count) == (250, 1, 19)


def test_a_transformers_model_reads_token_ids_exactly_as_given(tmp_path, quick_reports):
    model, tokenizer = tiny.model("gpt2")
    ids = torch.randint(5, 12, (60, 7))
    expected = model.eval()(ids, output_hidden_states=True).hidden_states[1].detach()
    close(lp.extract(model, ids, unit="position")[1], expected.flatten(0, 1))
    close(lp.extract((model, tokenizer), {"input_ids": ids}, pool="last")[1], expected[:, -1])
    with pytest.raises(lp.LayerprobeError, match="holds the id -1"):
        lp.extract(model, [[3, -1]])

    model.save_pretrained(tmp_path / "model")
    rows = (json.dumps({"input_ids": row.tolist(), "labels": (row % 2).tolist()}) for row in ids)
    (tmp_path / "ids.jsonl").write_text("\n".join(rows))
    lp.sweep(tmp_path / "model", tmp_path / "ids.jsonl", layers=[1], **QUICK).save(tmp_path / "run")
    run = lp.steer(lp.erase(tmp_path / "run", draws=2), source=0, target=1, draws=2, doses=[1])
    assert (run.result.method.unit, run.result.erasure[0].metric) == ("position", "next_token_loss")
    assert run.result.steering[0].prompts and not run.result.steering[0].generations
    assert len(run.probe(1).predict(ids[:2])) == 14


def test_the_example_runs(tmp_path, quick_reports, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", "--out", str(tmp_path / "run"), "--steps", "5", "--games", "30"])
    result = runpy.run_path(str(Path(__file__).parents[2] / "examples/own_network.py"))["result"]
    assert [entry.metric for entry in result.erasure] == ["illegal_move_loss"] * 2 and result.steering
