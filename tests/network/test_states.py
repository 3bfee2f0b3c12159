"""States equal an unbatched transformers pass, on every architecture and by every path."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

import layerprobe as lp
from tests import oracles, tiny
from tests.internals import ModelSettings, encode, kernels, network_of, pooled_states, rows_of, untrained_twin
from tests.internals import kernels as products
from tests.internals import runner as runners


def encoded(model, corpus):
    rows = rows_of(corpus)
    return encode(model, rows.passages, rows.unit, ModelSettings())


@pytest.mark.parametrize("architecture", [*tiny.CAUSAL, *tiny.BIDIRECTIONAL])
def test_every_layer_equals_an_unbatched_pass(architecture, few_sentences):
    network, tokenizer = pair = tiny.model(architecture)
    tokenizer.padding_side = "left"
    causal = architecture in tiny.CAUSAL
    expected = oracles.word_states(
        network, tokenizer, few_sentences, "last" if causal else "mean", bos=causal
    )
    states = lp.extract(pair, few_sentences)
    assert list(states) == list(range(tiny.DEPTH + 1))
    for layer in states:
        assert oracles.relative_error(states[layer], expected[layer]) < 1e-4

    model = network_of(pair)
    assert model.layout.causal == causal
    assert model.can_resume
    encoding = encoded(model, few_sentences)
    tuned = runners.tuned_runner(model)
    fast = pooled_states(tuned, encoding.passages, encoding.rule, [lp.Site(tiny.DEPTH)])[lp.Site(tiny.DEPTH)]
    assert oracles.relative_error(fast.numpy(), expected[tiny.DEPTH]) < 1e-4
    if architecture in ("gpt2", "llama", "gpt_neox"):
        assert tuned.packs
    if architecture in ("mistral", "gemma2", "bloom", "bert"):  # windows, ALiBi, and both directions
        assert not tuned.packs


@pytest.mark.parametrize("rule", ["first", "last", "mean"])
def test_each_alignment_rule_without_bos(rule, few_sentences):
    pair = tiny.model()
    states = lp.extract(pair, few_sentences, align=rule, bos=False, layers=2, batch_tokens=50)
    assert (
        oracles.relative_error(states[2], oracles.word_states(*pair, few_sentences, rule, bos=False)[2])
        < 1e-4
    )


@pytest.mark.parametrize("pool", ["mean", "last", "first", "max"])
def test_sentence_pooling_covers_the_texts_own_tokens(pool):
    network, tokenizer = pair = tiny.model("bert")
    texts = ["The dog barks.", "Is a much longer sentence padded correctly, or not?"]
    found = lp.extract(pair, texts, pool=pool)[tiny.DEPTH]
    for row, text in zip(found, texts, strict=True):
        states = network(torch.tensor([tokenizer(text).input_ids])).last_hidden_state[0].detach()
        own = states[1:-1]
        expected = {"mean": own.mean(0), "last": own[-1], "first": states[0], "max": own.amax(0)}[pool]
        np.testing.assert_allclose(row, expected, atol=1e-4)


PACKINGS = {
    products.MklLinear: torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available(),
    products.OneDnnLinear: torch.backends.mkldnn.is_available(),
}


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_fused_gelu_changes_nothing(monkeypatch, kind):
    monkeypatch.setattr(kernels, "_CACHED_VALUES", 77)
    network, _ = tiny.model(kind)
    ids = torch.arange(10, 30)[None]
    swapped = kernels.with_fused_gelu(network)
    assert {type(module) for module in swapped.modules()} != {type(module) for module in network.modules()}
    with torch.no_grad():
        torch.testing.assert_close(swapped(ids)[0], network(ids)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", PACKINGS)
@torch.inference_mode()
def test_packed_weights_serve_any_number_of_rows(kind):
    if not PACKINGS[kind]:
        pytest.skip("this build of torch lacks the library")
    torch.manual_seed(0)
    for plain in (torch.nn.Linear(300, 530), torch.nn.Linear(300, 2, bias=False), Conv1D(530, 300)):
        packed = copy.deepcopy(kind(plain, 1024))
        for rows in (1, 2, 7, 129, 1024, 2500):
            for states in (torch.randn(1, rows, 300), torch.randn(rows, 2, 300)[:, 0]):
                torch.testing.assert_close(packed(states), plain(states), atol=1e-4, rtol=0)


@pytest.mark.skipif(not all(PACKINGS.values()), reason="this build of torch lacks MKL or oneDNN")
@pytest.mark.parametrize(
    "mkl, onednn, winner",
    [
        (1.1, 1.1, torch.nn.Linear),
        (0.9, 0.85, products.MklLinear),  # too close a race for a change of rounding
        (0.9, 0.7, products.OneDnnLinear),
        (1.1, 0.7, products.OneDnnLinear),
    ],
)
def test_weights_are_packed_only_by_the_winner_of_the_race(monkeypatch, mkl, onednn, winner):
    model = network_of(tiny.model(head="CausalLM"))
    monkeypatch.setattr(kernels, "_WORTH_SWAPPING", 0)
    seconds = {Conv1D: 1.0, products.MklLinear: mkl, products.OneDnnLinear: onednn}
    monkeypatch.setattr(products, "timeit", lambda product, number: seconds[type(product.func)])
    assert type(kernels.with_fast_kernels(model).module.lm_head) is winner


def test_a_wrong_or_failing_fast_path_is_dropped_and_the_others_kept(monkeypatch):
    model = network_of(tiny.model())
    wrong = tiny.model(seed=1)[0]
    monkeypatch.setattr(kernels, "with_fused_gelu", lambda _: wrong)
    monkeypatch.setattr(kernels, "fastest_packing", lambda *_: products.MklLinear)
    monkeypatch.setattr(kernels, "with_packed_weights", lambda *_: torch.ops.mkl.no_such_operator())
    tuned = runners.tuned_runner(model)
    assert tuned.model.trunk is model.trunk and tuned.packs
    monkeypatch.setattr(kernels, "_WORTH_SWAPPING", 0)
    monkeypatch.setattr(kernels, "with_packed_weights", lambda *_: wrong)
    assert kernels.with_fast_kernels(model).module is model.module


def test_a_gelu_that_errs_by_less_than_bfloat16s_rounding_is_dropped(monkeypatch):
    model = network_of(tiny.model(), dtype="bfloat16")
    monkeypatch.setattr(kernels, "fastest_packing", lambda *_: None)
    assert runners.tuned_runner(model).model.trunk is not model.trunk
    monkeypatch.setattr(kernels, "_TanhGelu", torch.nn.GELU)  # the exact one, where GPT-2 uses an estimate
    assert runners.tuned_runner(model).model.trunk is model.trunk


def test_blocks_are_not_skipped_if_a_middle_one_needs_more_than_its_input():
    model = network_of(tiny.model())
    first, second, _ = model.trunk.h
    handed_on = []
    model.trunk.drop.register_forward_hook(lambda *_: handed_on.clear())
    first.attn.c_proj.register_forward_hook(lambda _, __, output: handed_on.append(output))
    second.attn.c_proj.register_forward_hook(lambda _, __, output: output + sum(handed_on))
    assert not model.can_resume


def test_the_users_objects_are_left_as_found(few_sentences, empty_cache, monkeypatch):
    monkeypatch.setattr(runners, "_WORTH_TUNING", 0)
    network, tokenizer = tiny.model(head="CausalLM")
    network.train()
    before = (repr(network), copy.deepcopy(network.state_dict()), tokenizer.backend_tokenizer.to_str())
    first = lp.extract((network, tokenizer), few_sentences, dtype="bfloat16")[1]
    assert np.array_equal(first, lp.extract((network, tokenizer), few_sentences, dtype="bfloat16")[1])
    assert all(module.training for module in network.modules())
    assert tiny.hooks_on(network) == 0
    assert (repr(network), tokenizer.backend_tokenizer.to_str()) == (before[0], before[2])
    torch.testing.assert_close(network.state_dict(), before[1], atol=0, rtol=0)


def test_the_pass_stops_at_the_deepest_layer_and_skips_the_head(few_sentences):
    model = network_of(tiny.model(head="CausalLM"))
    ran = set()
    for name, module in model.module.named_modules():
        module.register_forward_hook(lambda *_, name=name: ran.add(name))
    passages = encoded(model, few_sentences).passages
    pooled_states(runners.plain_runner(model), passages, "last", [lp.Site(1)])
    assert "transformer.h.0" in ran and "transformer.h.1.ln_1" not in ran
    pooled_states(runners.plain_runner(model), passages, "last", [lp.Site(tiny.DEPTH)])
    assert "transformer.h.2" in ran and "lm_head" not in ran


def test_batches_are_halved_when_memory_runs_out(few_sentences):
    model = network_of(tiny.model())
    passages = encoded(model, few_sentences).passages
    expected = pooled_states(runners.plain_runner(model), passages, "last", [lp.Site(2)])[lp.Site(2)]
    room = 60

    def exhaust(_, args):
        if args[0].shape[:2].numel() > room:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.trunk.h[1].register_forward_pre_hook(exhaust)
    for runner in (runners.plain_runner(model), replace(runners.plain_runner(model), packs=True)):
        torch.testing.assert_close(
            pooled_states(runner, passages, "last", [lp.Site(2)])[lp.Site(2)], expected, atol=1e-4, rtol=0
        )
    room = 3
    with pytest.raises(lp.LayerprobeError, match="Out of memory on one text"):
        pooled_states(runners.plain_runner(model), passages, "last", [lp.Site(2)])


def test_the_untrained_twin_is_seeded_and_leaves_the_global_stream_alone():
    model = network_of(tiny.model("t5"))
    stream = torch.get_rng_state()
    prints = [untrained_twin(model, seed).fingerprint for seed in (0, 0, 1)]
    assert prints[0] == prints[1] and len({*prints, model.fingerprint}) == 3
    assert torch.equal(stream, torch.get_rng_state())


def test_a_head_does_not_change_the_fingerprint(tmp_path):
    folder = tiny.saved(tiny.model("roberta", head="MaskedLM"), tmp_path)
    prints = {network_of(folder, with_head=head).fingerprint for head in (False, False, True)}
    assert len(prints) == 1  # although the bare model gets a new random pooler each time


def test_a_checkpoint_in_half_precision_runs_in_float32(tmp_path):
    network, tokenizer = tiny.model()
    assert network_of(tiny.saved((network.bfloat16(), tokenizer), tmp_path)).dtype == "float32"


def test_a_state_space_model_still_gets_its_embeddings_as_layer_0():
    config = transformers.MambaConfig(vocab_size=tiny.VOCABULARY, hidden_size=16, num_hidden_layers=2)
    network, tokenizer = transformers.MambaModel(config).eval(), tiny.tokenizer()
    ids = torch.tensor([[2, *tokenizer("A dog").input_ids]])
    states = lp.extract((network, tokenizer), ["A dog"], pool="last")
    np.testing.assert_allclose(states[0][0], network.embeddings(ids)[0, -1].detach(), atol=1e-5)
    np.testing.assert_allclose(states[2][0], network(ids).last_hidden_state[0, -1].detach(), atol=1e-4)


def test_an_architecture_without_one_vector_for_each_token_is_refused():
    config = transformers.XLNetConfig(vocab_size=tiny.VOCABULARY, d_model=16, n_layer=2, n_head=2, d_inner=16)
    with pytest.raises(lp.LayerprobeError, match="Cannot find the layers of XLNetModel"):
        lp.extract((transformers.XLNetModel(config), tiny.tokenizer()), ["A dog"])


def test_missing_weights_are_refused_and_not_made_up(tmp_path):
    folder = tiny.saved(tiny.model(), tmp_path)
    config = transformers.AutoConfig.from_pretrained(folder, n_layer=tiny.DEPTH + 1)
    config.save_pretrained(folder)
    with pytest.raises(lp.LayerprobeError, match="lacks weights"):
        lp.extract(folder, ["A dog"])


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny.model()[0].save_pretrained(tmp_path)
    with pytest.raises(lp.LayerprobeError, match=r"vocabulary|Cannot load"):
        lp.extract(tmp_path, ["A dog"])


def test_remote_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "custom"
    tiny.saved(tiny.model(), folder)
    (folder / "own.py").write_text(
        "import pathlib\nimport transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(transformers.GPT2Config):\n    model_type = 'own'\n"
        "class OwnModel(transformers.GPT2Model):\n    config_class = OwnConfig\n"
    )
    mapping = '"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}'
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"model_type": "gpt2"', mapping))
    with pytest.raises(lp.LayerprobeError, match="trust_remote_code=True"):
        lp.extract(folder, ["A dog"])
    assert not (tmp_path / "ran").exists()
    assert lp.extract(folder, ["A dog"], trust_remote_code=True)[1].shape == (1, tiny.WIDTH)
    assert (tmp_path / "ran").exists()


def test_non_finite_and_overflowing_states_are_refused():
    network, tokenizer = tiny.model()
    network.h[0].mlp.c_proj.bias.data[0] = 1e5
    with pytest.raises(lp.LayerprobeError, match="overflows float16"):
        lp.extract((network, tokenizer), ["A dog"], store_dtype="float16")
    assert lp.extract((network, tokenizer), ["A dog"], store_dtype="bfloat16")[1][0, 0] == pytest.approx(
        1e5, rel=0.01
    )
    network.h[1].mlp.c_proj.bias.data[0] = torch.nan
    with pytest.raises(lp.LayerprobeError, match=r"non-finite states .* at layer 2"):
        lp.extract((network, tokenizer), ["A dog"])


def test_device_map_gives_the_same_states(tiny_gpt2, few_sentences, empty_cache):
    pytest.importorskip("accelerate")
    mapped = lp.extract(tiny_gpt2, few_sentences, device_map="auto", layers=2, store_dtype="float16")[2]
    assert (
        oracles.relative_error(mapped, lp.extract(tiny_gpt2, few_sentences, device="cpu", layers=2)[2]) < 2e-3
    )
