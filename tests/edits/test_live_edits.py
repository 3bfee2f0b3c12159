"""Edits around the user's own calls."""

import pytest
import torch

import layerprobe as lp
from tests import tiny
from tests.internals import EraserFitter, PredictionQuality, Trial, network_of, run_trials, visiting

PROMPTS = ["The dog", "A much longer prompt than that one"]


def direction(layer, size=3.0, width=tiny.WIDTH):
    vector = size * torch.randn(width, generator=torch.Generator().manual_seed(1))
    return lp.Direction(layer=layer, norm_limit=1e9, method="probe", source="a", target="b", vector=vector)


def generate(network, tokenizer, prompts, **options):
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    output = network.generate(
        **inputs,
        max_new_tokens=5,
        min_new_tokens=5,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return torch.stack(output.logits, dim=1)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "opt", "bloom"])
@pytest.mark.parametrize("positions", ["last", "prompt", "generated", "all"])
def test_generation_agrees_with_and_without_the_cache_batched_and_not(architecture, positions):
    network, _ = pair = tiny.model(architecture, head="CausalLM")
    plain = generate(*pair, PROMPTS)
    with direction(1).applied(network, positions=positions):
        cached, uncached = (generate(*pair, PROMPTS, use_cache=flag) for flag in (True, False))
        single = torch.cat([generate(*pair, [prompt]) for prompt in PROMPTS])
    torch.testing.assert_close(uncached, cached, atol=1e-3, rtol=0)
    torch.testing.assert_close(single, cached, atol=1e-3, rtol=0)
    assert (cached - plain)[:, 0].abs().amax(1).min() > 0.01


@pytest.mark.parametrize("architecture", ["gpt2", "bloom", "bert", "albert", "t5"])
@pytest.mark.parametrize("layer", [0, 2, tiny.DEPTH])
def test_an_edit_lands_exactly_where_states_are_read(architecture, layer):
    network, _ = tiny.model(architecture)
    trunk, ids = network.get_encoder() if architecture == "t5" else network, torch.arange(10, 16)[None]
    before = trunk(input_ids=ids, output_hidden_states=True).hidden_states
    push, seen = direction(layer), {}
    model = network_of((network, tiny.tokenizer()))
    watch = {lp.Site(layer): lambda states: seen.update(states=states[0])}
    with (
        visiting(trunk, model.layout, watch, first=False),
        push.applied(network, dose=2, positions="all"),
    ):
        after = trunk(input_ids=ids).last_hidden_state
    torch.testing.assert_close(seen["states"][1:], before[layer][0, 1:] + 2 * push.vector)
    assert torch.equal(seen["states"][0], before[layer][0, 0])
    assert not torch.allclose(after, before[-1])


def test_an_edit_at_the_last_layer_comes_after_the_final_norm():
    network, _ = tiny.model(head="CausalLM")
    ids, push = torch.arange(10, 16)[None], direction(tiny.DEPTH)
    before = network(ids).logits
    with push.applied(network):
        change = network(ids).logits - before
    torch.testing.assert_close(change[0, -1], network.lm_head(push.vector), atol=1e-4, rtol=0)
    assert not change[0, :-1].any()


def test_dose_0_and_an_empty_eraser_change_nothing():
    network, _ = pair = tiny.model(head="CausalLM")
    plain = generate(*pair, PROMPTS)
    empty = EraserFitter(torch.randn(50, tiny.WIDTH), lp.Site(1), norm_limit=1e9).empty
    with direction(0).applied(network, dose=0, positions="all"), empty.applied(network):
        assert torch.equal(generate(*pair, PROMPTS), plain)


def test_only_our_hooks_are_gone_after_an_exception():
    network, _ = tiny.model(head="CausalLM")
    network.transformer.h[1].register_forward_pre_hook(lambda *_: None)
    with pytest.raises(ZeroDivisionError), direction(1).applied(network):
        assert tiny.hooks_on(network) > 1
        raise ZeroDivisionError
    assert tiny.hooks_on(network) == 1 and "generate" not in vars(network)


def test_an_edit_for_another_model_is_refused():
    with pytest.raises(lp.LayerprobeError, match="64 wide"):
        direction(1, width=64).applied(tiny.model()[0])


@pytest.mark.parametrize(
    ("architecture", "head"), [("gpt2", "CausalLM"), ("bloom", "CausalLM"), ("albert", "MaskedLM")]
)
def test_resuming_from_a_layer_equals_a_whole_pass_without_running_the_blocks_below(
    architecture, head, monkeypatch
):
    network, _ = pair = tiny.model(architecture, head=head)
    model = network_of(pair)
    trials = [Trial(list(range(10, 10 + n)), list(range(1, n)), list(range(n))) for n in (4, 9, 8)]
    edits = {layer: [direction(layer).at_dose(1)] for layer in range(tiny.DEPTH + 1)}
    assert model.can_resume
    work = []
    first_block = model.trunk.get_submodule(model.layout.blocks[0])
    next(m for m in first_block.modules() if isinstance(m, torch.nn.LayerNorm)).register_forward_hook(
        lambda *_: work.append(1)
    )
    measured = run_trials(model, trials, edits, PredictionQuality(), "").edited
    resumed = len(work)
    run_trials(model, trials, edits, PredictionQuality(), "", resume=False)
    assert resumed < len(work) - resumed
    for layer in edits:
        expected = []
        for trial in trials:
            before = network(torch.tensor([trial.ids])).logits[0].log_softmax(1)
            with direction(layer).applied(network, positions="all"):
                after = network(torch.tensor([trial.ids])).logits[0].log_softmax(1)
            loss = torch.nn.functional.nll_loss(after, before.argmax(1), reduction="none")
            agrees = after.argmax(1) == before.argmax(1)
            expected.append(torch.stack([loss, agrees, (before.exp() * (before - after)).sum(1)], 1))
        torch.testing.assert_close(
            torch.tensor(measured[layer]).float(), torch.cat(expected), atol=1e-3, rtol=0
        )
