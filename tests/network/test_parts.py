"""Heads, neurons, attention and MLP outputs are read and edited where hooks written by hand find them."""

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import layerprobe as lp
from tests import oracles, tiny
from tests.internals import Encoded, OneDnnLinear, kernels, network_of, pooled_states, resumed_from, visiting
from tests.internals import runner as runners

# A block, its attention's projection and its MLP's; then any norms that their outputs go through.
GPT2 = ("h.{}", "attn.c_proj", "mlp.c_proj")
BERT = ("encoder.layer.{}", "attention.output.dense", "output.dense")
NEOX = ("layers.{}", "attention.dense", "mlp.dense_4h_to_h")
LLAMA = ("layers.{}", "self_attn.o_proj", "mlp.down_proj")
TINY = {
    "gpt2": (GPT2, {}),
    "bert": (BERT, {}),
    "gpt_neox": (NEOX, {}),  # parallel blocks
    "falcon": (("h.{}", "self_attention.dense", "mlp.dense_4h_to_h"), {}),  # which it sums in place
    "bloom": (("h.{}", "self_attention.dense", "mlp.dense_4h_to_h"), {}),  # its modules add the residual
    "llama": (LLAMA, {}),  # grouped queries
    "qwen3": (LLAMA, {"head_dim": 12}),  # a head width of its own
    "gemma2": ((*LLAMA, "post_attention_layernorm", "post_feedforward_layernorm"), {}),
    "opt": (("decoder.layers.{}", "self_attn.out_proj", "fc2"), {}),  # flattens its tokens
    "albert": (("encoder.albert_layer_groups.0.albert_layers.0", "attention.dense", "ffn_output"), {}),
}
REAL = {
    "gpt2": (GPT2, 12),
    "bert-base-cased": (BERT, 12),
    "EleutherAI/pythia-70m": (NEOX, 8),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (LLAMA, 9),
}
KINDS = ["attention", "mlp", "heads", "neurons"]
TEXTS = ["The dog barks at the cat.", "The dog sleeps.", "Why not?"]


def by_hand(network, names, heads, site, ids, edit=None):
    """The site's states [tokens, width], and the last layer's after the edit."""
    block, attention, mlp, *norms = names
    outputs = norms or (attention, mlp)
    module, side = {
        "head": (attention, "input"),
        "neurons": (mlp, "input"),
        "attention": (outputs[0], "output"),
        "mlp": (outputs[1], "output"),
    }[site.component]
    count, own = (heads, site.index) if site.component == "head" else (1, 0)

    def edit_own(states):
        pieces = list(states.chunk(count, dim=1))
        pieces[own] = edit(pieces[own])
        return torch.cat(pieces, dim=1)

    call = 0 if "{}" in block else site.layer - 1
    path = f"{block.format(site.layer - 1)}.{module}"
    states, last = oracles.hooked_pass(network, ids, path, side, edit and edit_own, call)
    return states.chunk(count, dim=1)[own], last


def every_token(ids):
    singles = [[position] for position in range(len(ids))]
    return Encoded(ids, 0, 0, singles, singles)


def check_reading(model, runner, names, heads, sites, tolerance):
    sequences = [model.tokenizer(text).input_ids for text in TEXTS]
    found = pooled_states(runner, list(map(every_token, sequences)), "last", sites)
    for site in sites:
        expected = torch.cat([by_hand(model.module, names, heads, site, ids)[0] for ids in sequences])
        assert found[site].shape[1] == model.width(site)
        assert oracles.relative_error(found[site].numpy(), expected.numpy()) < tolerance, site


@pytest.fixture(scope="module", params=TINY)
def family(request):
    names, config = TINY[request.param]
    return network_of(tiny.model(request.param, **config)), names


@pytest.mark.parametrize("fast", [False, True])
def test_every_part_equals_a_plain_hook(family, fast, monkeypatch):
    model, names = family
    if torch.backends.mkldnn.is_available():
        monkeypatch.setattr(
            kernels, "fastest_packing", lambda _, rows: lambda plain: OneDnnLinear(plain, rows)
        )
    runner = runners.tuned_runner(model) if fast else runners.plain_runner(model)
    if fast and names in (GPT2, NEOX, LLAMA):
        assert runner.packs and (
            runner.model.trunk is not model.trunk or not torch.backends.mkldnn.is_available()
        )
    sites = [site for kind in KINDS for site in model.choose_sites(None, kind)]
    assert len(sites) == tiny.DEPTH * (3 + 4)
    check_reading(model, runner, names, 4, sites, 1e-4)


@pytest.mark.checkpoint
@pytest.mark.parametrize("name", REAL)
def test_the_parts_of_real_models_equal_plain_hooks(name):
    names, heads = REAL[name]
    model = network_of(name)
    depth = model.layout.depth
    assert [len(model.choose_sites(None, kind)) for kind in KINDS] == [depth, depth, depth * heads, depth]
    sites = [lp.Site(1, "head", 0), lp.Site(depth, "head", heads - 1), lp.Site(depth // 2, "neurons")]
    sites += [lp.Site(2, "attention"), lp.Site(depth, "mlp")]
    # Pythia's own float32 pass is 6e-4 from its float64 one, so no batch shape can do better.
    check_reading(model, runners.tuned_runner(model), names, heads, sites, 5e-3 if "pythia" in name else 1e-4)


@pytest.mark.parametrize(
    "site",
    [lp.Site(2, "attention"), lp.Site(2, "mlp"), lp.Site(3, "head", 1), lp.Site(1, "neurons")],
    ids=lambda s: s.key,
)
def test_an_edit_equals_a_plain_hook_whether_or_not_the_pass_is_resumed(family, site):
    model, names = family
    sequences = [list(range(20, 26)), list(range(40, 46))]
    inputs = {"input_ids": torch.tensor(sequences)}

    def edit(states):
        return states.flip(-1) * 2 + torch.arange(6)[:, None]

    expected = torch.stack([by_hand(model.module, names, 4, site, ids, edit)[1] for ids in sequences])
    with torch.no_grad():
        unedited = model.trunk(**inputs).last_hidden_state
        with visiting(model.trunk, model.layout, {site: edit}):
            edited = model.trunk(**inputs).last_hidden_state
    torch.testing.assert_close(edited, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(edited, unedited, atol=1e-2)

    below, last = resumed_from(site), lp.Site(model.layout.depth)
    whole = model.run(inputs, read=[lp.Site(below), site])
    start = whole.saved(below)
    assert torch.equal(model.run(inputs, read=[site], start=start).states[site], whole.states[site])
    assert torch.equal(model.run(inputs, read=[last], edits={site: edit}, start=start).states[last], edited)


def test_several_heads_of_a_layer_are_edited_at_once():
    model = network_of(tiny.model())
    ids, silenced = list(range(20, 26)), torch.tensor([0, 1, 1, 0]).repeat_interleave(8)
    _, expected = oracles.hooked_pass(model.module, ids, "h.1.attn.c_proj", "input", lambda z: z * silenced)
    edits = {lp.Site(2, "head", 0): torch.zeros_like, lp.Site(2, "head", 3): torch.zeros_like}
    with torch.no_grad(), visiting(model.trunk, model.layout, edits):
        torch.testing.assert_close(model.trunk(torch.tensor([ids])).last_hidden_state[0], expected)


def test_a_pass_is_not_resumed_without_the_states_that_it_skips():
    model = network_of(tiny.model())
    inputs = {"input_ids": torch.arange(9)[None]}
    start = model.run(inputs, read=[lp.Site(2)]).saved(2)
    with pytest.raises(ValueError, match="no site below"):
        model.run(inputs, read=[lp.Site(3)], edits={lp.Site(1): torch.zeros_like}, start=start)
    with pytest.raises(ValueError, match="no site below"):
        model.run(inputs, read=[lp.Site(2, "mlp")], start=start)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "architecture, layers",
    [
        ("lfm2", {"attention": [2], "heads": [2], "mlp": [1, 2, 3], "neurons": [1, 2, 3]}),
        ("qwen3_5_text", {"attention": [1, 2, 3], "heads": [2], "mlp": [1, 2, 3], "neurons": [1, 2, 3]}),
        ("mixtral", {"attention": [1, 2, 3], "heads": [1, 2, 3], "mlp": [1, 2, 3]}),
    ],
)
def test_the_default_is_the_blocks_that_have_the_part(architecture, layers, dtype):
    model = network_of(tiny.model(architecture), dtype=dtype)
    found = {kind: sorted({site.layer for site in model.choose_sites(None, kind)}) for kind in layers}
    assert found == layers


def test_a_mixtures_output_is_that_of_all_its_experts():
    model = network_of(tiny.model("mixtral"))
    ids, site = list(range(20, 26)), lp.Site(2, "mlp")
    found = pooled_states(runners.plain_runner(model), [every_token(ids)], "last", [site])[site]
    torch.testing.assert_close(found, oracles.hooked_pass(model.module, ids, "layers.1.mlp", "output")[0])


@pytest.mark.parametrize(
    "architecture, options, message",
    [
        ("mixtral", {"site": "neurons"}, "mixture of experts.*another `site`"),
        ("qwen3_5_text", {"site": "heads", "layers": 1}, "Layer 1 has no heads.*linear.*`layers` from 2"),
        ("rwkv", {"site": "mlp"}, "Layer 1 has no MLP output"),
        ("gpt2", {"site": "mlp", "layers": "0-2"}, "Layer 0 has no MLP output.*`layers` from 1, 2, 3"),
        ("gpt2", {"site": "heads", "layers": 4}, "no layer 4"),
    ],
)
def test_a_part_that_is_not_there_is_refused_with_the_reason(architecture, options, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.extract(tiny.model(architecture), TEXTS, **options)


def test_a_bottlenecks_projection_is_not_taken_for_neurons():
    config = transformers.MobileBertConfig(vocab_size=tiny.VOCABULARY, num_hidden_layers=1)
    with pytest.raises(lp.LayerprobeError, match="has no neurons"):
        lp.extract((transformers.MobileBertModel(config), tiny.tokenizer("wordpiece")), TEXTS, site="neurons")


def test_a_reader_sees_what_a_users_hook_did_at_its_own_site():
    network, _ = pair = tiny.model()
    plain = lp.extract(pair, TEXTS, layers=1)[1]
    with network.h[1].register_forward_pre_hook(lambda _, args: (args[0] + 1, *args[1:])):
        np.testing.assert_allclose(lp.extract(pair, TEXTS, layers=1)[1], plain + 1, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_extract_names_each_tensor_after_its_site(kind, tiny_gpt2, cli, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    out = tmp_path / "states.safetensors"
    options = ["--site", kind, "--layers", "2", "--pool", "last", "--out", out]
    assert cli("extract", tiny_gpt2, tmp_path / "texts.txt", *options)[0] == 0
    saved = safetensors.numpy.load_file(out)
    names = [f"layer_2.head_{head}" for head in range(4)] if kind == "heads" else [f"layer_2.{kind}"]
    states = lp.extract(tiny_gpt2, TEXTS, site=kind, layers=2, pool="last")
    assert sorted(saved) == list(states) == names and states.layers == (2,) and 2 not in states
    network, tokenizer = tiny.model("gpt2", head="CausalLM")
    for name in names:
        sequences = [[2, *tokenizer(text).input_ids] for text in TEXTS]
        rows = [
            by_hand(network.transformer, GPT2, 4, lp.Site.from_key(name), ids)[0][-1] for ids in sequences
        ]
        np.testing.assert_allclose(saved[name], np.stack(rows), atol=1e-4)
        np.testing.assert_array_equal(states[name], saved[name])
