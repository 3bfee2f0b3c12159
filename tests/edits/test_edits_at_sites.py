"""Erasure and steering at the parts of a block, in a model whose circuit is planted."""

import json

import pytest
import torch

import layerprobe as lp
from tests import tiny, wired
from tests.internals import (
    EraseSettings,
    LabelledText,
    Piece,
    Walk,
    chosen_sites,
    figures,
    network_of,
    visiting,
)

QUICK = {"measure_tokens": 400, "fit_words": 1200, "draws": 4}
PUSH = {"source": "lo", "target": "hi", "doses": 1, "generations": 1, "new_tokens": 2, "fit_words": 1200}
PROMPTS = {"prompts": [f"w1 w{n}" for n in range(0, 40, 2)], "readout": (" w3", " w150")}


def swept(**options):
    return lp.sweep(
        wired.circuit(), wired.sentences(), label="read", l2=0.01, untrained=False, **{"folds": 1} | options
    )


def used(run):
    return [place.key for entry in run.result.erasure if entry.beats_controls for place in entry.places]


@pytest.mark.parametrize(
    ("site", "planted"),
    [("attention", "layer_1.attention"), ("mlp", "layer_2.mlp"), ("neurons", "layer_2.neurons")],
)
def test_only_the_part_on_the_circuit_is_used(site, planted):
    run = lp.erase(swept(), site=site, **QUICK)
    assert [entry.layers for entry in run.result.erasure] == [[1], [2]] and used(run) == [planted]
    assert lp.Site.from_key(planted).label in run.result.findings["erasure"]
    lp.steer(run, site=site, layers="1,2", **PUSH, **PROMPTS)
    effects = {entry.places[0].key: entry.doses[-1].effect.value for entry in run.result.steering}
    assert effects.pop(planted) > 3 and abs(effects.popitem()[1]) < 0.2


def test_a_named_head_is_edited_alone_and_its_eraser_knows_its_site(tmp_path):
    run = lp.erase(swept(layers=1), head="1.2,1.3,2.1", **QUICK)
    assert used(run) == ["layer_1.head_2"] and run.result.erasure[2].probe_before > 0.7
    run.eraser(id="leace-layer1.2-heads").save(tmp_path / "eraser.safetensors")
    eraser, (network, _) = lp.Eraser.load(tmp_path / "eraser.safetensors"), wired.circuit()
    assert eraser.site == lp.Site(1, "head", 2)

    def erase_by_hand(_, args):
        heads = args[0].clone()
        heads[:, 1:, 32:48] = eraser(heads[:, 1:, 32:48])
        return heads

    ids = torch.arange(10, 20)[None]
    with network.transformer.h[0].attn.c_proj.register_forward_pre_hook(erase_by_hand):
        expected = network(ids).logits
    with eraser.applied(network):
        torch.testing.assert_close(network(ids).logits, expected)
    with pytest.raises(lp.LayerprobeError, match=r"head 2 of layer 1.*heads 0 to 1"):
        eraser.applied(wired.network()[0])
    assert all("Head 2 of layer 1" in panel.ticks.values() for panel in figures(run.result)["erasure"])


def test_a_property_that_fills_its_site_cannot_be_tested():
    network, _ = pair = wired.circuit()
    network.transformer.h[0].attn.c_proj.weight.data[:, 24:] = 0  # now its output varies along one line
    run = lp.sweep(pair, wired.sentences(), label="read", layers=1, l2=0.01, untrained=False, folds=1)
    result = lp.erase(run, site="attention", **QUICK).result
    assert result.verdict.causal == "untested" and "every direction" in result.findings["erasure"]


def test_only_an_edit_outside_the_residual_stream_needs_the_newer_file_format():
    def header(**site):
        content = lp.Direction(
            layer=1, **site, norm_limit=1.0, method="probe", source="a", target="b", vector=torch.ones(2)
        ).to_bytes()
        layout = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return json.loads(layout["__metadata__"]["header"])

    assert header()["format_version"] == 1 and "component" not in header()
    assert header(component="mlp")["format_version"] == 2


@pytest.mark.parametrize("architecture", ["gpt2", "albert"])
@pytest.mark.parametrize("site", ["residual", "mlp", "heads"])
def test_a_walk_with_edits_equals_whole_passes_under_the_same_edits(architecture, site):
    model = network_of(tiny.model(architecture))
    sites, sequences = model.choose_sites([1, 3], site), [list(range(10, 10 + n)) for n in (4, 9, 6)]
    pieces = [[Piece(position, 0, True) for position in range(1, len(ids))] for ids in sequences]
    texts = [LabelledText(ids, range(len(ids)), 1, own) for ids, own in zip(sequences, pieces, strict=True)]
    walk = Walk(model, texts, sites)
    first, last = sites[0], sites[-1]
    push = lp.Direction(
        layer=1, component=first.component, index=first.index, norm_limit=1e9, method="probe", source="a",
        target="b", vector=torch.linspace(-3, 3, model.width(first)),
    )  # fmt: skip
    walk.states(first)
    walk.edit(push.at_dose(1))
    seen = []
    with (
        push.applied(model.module, positions="all"),
        torch.no_grad(),
        visiting(model.trunk, model.layout, {last: lambda states: seen.append(states[0, 1:])}, first=False),
    ):
        for ids in sequences:
            model.module(torch.tensor([ids]))
    torch.testing.assert_close(walk.states(last), torch.cat(seen), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"site": "heads", "layers": 1}, "none is known to be best"),
        ({"head": "1.9"}, "heads 0 to 3"),
        ({"head": 1.1}, "as text"),
        ({"head": "1.1", "layers": 1}, "leave out"),
        ({"heads": 2, "site": "mlp"}, "leave out"),
        ({"site": "mlp"}, "only layer 0"),
    ],
)
def test_impossible_sites_are_refused(options, cause):
    with pytest.raises(lp.LayerprobeError, match=cause):
        lp.erase(swept(layers=0), **options)


def test_a_tie_among_the_best_heads_is_pointed_out(caplog):
    result, model = swept(site="heads").result, network_of(wired.circuit())
    chosen_sites(model, result, EraseSettings(heads=2), None)
    assert "partly arbitrary" not in caplog.text
    level = [entry.model_copy(update={"dev_score": 1.0}) for entry in result.layers]
    chosen_sites(model, result.model_copy(update={"layers": level}), EraseSettings(heads=2), None)
    assert f"left out ({len(result.layers) - 2} of them)" in caplog.text


def test_a_run_of_heads_edits_the_best_on_dev_against_random_heads():
    run = swept(site="heads")
    lp.erase(run, heads=2, **QUICK)
    assert [entry.heads for entry in run.result.erasure] == [[(1, 2)], [(2, 1)]]
    assert used(run) == ["layer_1.head_2"] and run.eraser().site == lp.Site(1, "head", 2)
    scrub = lp.erase(run, scrub=True, **QUICK).result.erasure[-1]
    assert len(scrub.heads) == 4 and scrub.beats_controls
    assert {run.eraser(at, head=n, scrub=True).site for at, n in scrub.heads} == set(scrub.places)

    for entry in lp.steer(run, heads=2, **PUSH, **PROMPTS).result.steering:
        dose = entry.doses[-1]
        assert entry.heads == [(1, 2), (2, 1)] and entry.beats_random_heads and "random heads" in entry.text
        assert dose.effect.low > 3 and abs(dose.random_heads_effect.value) < 0.2
    assert [entry.direction for entry in run.result.steering] == ["probe", "mean_difference"]
    assert run.direction("layer_2.head_1").site == lp.Site(2, "head", 1)
    assert not lp.steer(run, head="2.1", **PUSH, **PROMPTS).result.steering[-1].beats_random_heads


def test_a_runs_own_site_is_the_default():
    run = lp.steer(lp.erase(swept(site="neurons", layers=2), **QUICK), **PUSH, **PROMPTS)
    assert used(run) == ["layer_2.neurons"] and len(run.direction(kind="probe").vector) == 24


@pytest.mark.parametrize("options", [{"offsets": "-1..0"}, {"folds": 3}])
def test_runs_with_neighbours_or_folds_are_edited_at_the_word_itself(options):
    run = lp.steer(lp.erase(swept(layers=1, **options), **QUICK), **PUSH, **PROMPTS)
    assert used(run) == ["layer_1"] and all(entry.doses[-1].effect.low > 3 for entry in run.result.steering)


def test_a_run_that_masked_its_words_is_refused(few_sentences):
    pair = tiny.model("bert", head="MaskedLM")
    masked = lp.sweep(
        pair, few_sentences, label="upos", layers=1, l2=0.1, mask=True, untrained=False, folds=1
    )
    with pytest.raises(lp.LayerprobeError, match="read a mask"):
        lp.erase(masked)
