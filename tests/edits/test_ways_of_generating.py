"""A saved edit follows the right tokens however the model is called, or refuses."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
import transformers

import layerprobe as lp
from tests import tiny

PROMPT = torch.tensor([[11, 7, 8, 9, 7, 8, 9, 7]])
NEW = 4
VECTOR = 2 * torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(1))
POSITIONS = ["last", "prompt", "generated", "all"]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def direction(layer=1):
    return lp.Direction(layer=layer, norm_limit=1e9, method="probe", source="a", target="b", vector=VECTOR)


@cache
def network_of(architecture, seed=0):
    if architecture in tiny.CAUSAL:
        return tiny.model(architecture, head="CausalLM", seed=seed)[0]
    torch.manual_seed(seed)
    sizes = {"hidden_size": tiny.WIDTH, "num_hidden_layers": 3, "vocab_size": 50, "initializer_range": 0.2}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(architecture, **sizes, pad_token_id=0)
    ).eval()


def by_hand(network, ids, prompt_length, positions):
    """[tokens, vocabulary] from one unpadded, uncached pass, with a plain hook on the second block."""
    last = prompt_length - 1
    start, end = {
        "last": (last, last + 1),
        "prompt": (1, last + 1),
        "generated": (last, None),
        "all": (1, None),
    }[positions]

    def push(_, args):
        states = args[0].clone()
        states[0, start:end] += VECTOR
        return (states, *args[1:])

    blocks = next(module for module in network.modules() if isinstance(module, torch.nn.ModuleList))
    with blocks[1].register_forward_pre_hook(push):
        return network(ids[None], use_cache=False).logits[0]


def generate(network, *args, **options):
    options = {"max_new_tokens": NEW, "do_sample": False, "eos_token_id": None} | options
    return network.generate(*args, return_dict_in_generate=True, output_logits=True, **options)


def assert_steered(network, output, prompts, positions):
    logits = torch.stack(output.logits, dim=1)
    for row, prompt in enumerate(prompts):
        ids = torch.cat([prompt, output.sequences[row, -NEW:-1]])
        expected = by_hand(network, ids, len(prompt), positions)[-NEW:]
        torch.testing.assert_close(logits[row], expected, atol=2e-3, rtol=0)


WAYS = {
    "chunks": lambda network: {"input_ids": PROMPT, "prefill_chunk_size": 3},
    "lookup": lambda network: {"inputs": PROMPT, "prompt_lookup_num_tokens": 3},
    "assistant": lambda network: {"input_ids": PROMPT, "assistant_model": network_of("llama", seed=1)},
    "its own assistant": lambda network: {"input_ids": PROMPT, "assistant_model": network},
    "static": lambda network: {"input_ids": PROMPT, "cache_implementation": "static"},
    "embeddings": lambda network: {"inputs_embeds": network.get_input_embeddings()(PROMPT)},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("positions", POSITIONS)
def test_each_way_of_generating_equals_a_plain_hook(way, positions):
    network = network_of("llama")
    with direction().applied(network, positions=positions):
        output = generate(network, **WAYS[way](network))
    assert_steered(network, output, PROMPT, positions)


@pytest.mark.parametrize("architecture", ["mamba", "rwkv", "mistral"])
@pytest.mark.parametrize("positions", ["last", "all"])
def test_caches_that_forget_their_tokens_are_followed(architecture, positions):
    network = network_of(architecture)
    with direction().applied(network, positions=positions):
        output = generate(network, PROMPT)
    assert_steered(network, output, PROMPT, positions)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"prefill_chunk_size": 3}])
@pytest.mark.parametrize("positions", ["last", "all"])
def test_padded_prompts_with_several_return_sequences(architecture, options, positions):
    network = network_of(architecture)
    mask = torch.tensor([[1] * 8, [0] * 4 + [1] * 4])
    with direction().applied(network, positions=positions):
        output = generate(
            network, PROMPT * mask, attention_mask=mask, do_sample=True, num_return_sequences=2, **options
        )
    assert_steered(network, output, [PROMPT[0]] * 2 + [PROMPT[0, 4:]] * 2, positions)


@pytest.mark.parametrize("positions", ["last", "generated"])
def test_each_beam_scores_what_a_plain_hook_gives(positions):
    network = network_of("llama")
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "prefill_chunk_size": 5}
    with direction().applied(network, positions=positions):
        output = generate(network, PROMPT, output_scores=True, **options)
    for ids, score in zip(output.sequences, output.sequences_scores, strict=True):
        chances = by_hand(network, ids[:-1], 8, positions)[-NEW:].log_softmax(1)
        assert float(chances.gather(1, ids[-NEW:, None]).sum()) == pytest.approx(float(score), abs=2e-3)


def cache_of(network, length):
    return network(PROMPT[:, :length], use_cache=True).cache


def test_endings_of_a_shared_prefix_are_each_steered_at_their_own_end():
    network = network_of("llama")
    prefix = cache_of(network, 4)
    with direction().applied(network, positions="last"):
        ends = {n: network(PROMPT[:, 4:n], cache=copy.deepcopy(prefix)).logits for n in (8, 6, 5)}
        output = generate(network, PROMPT, cache=copy.deepcopy(prefix))
    for length, logits in ends.items():
        torch.testing.assert_close(logits[0], by_hand(network, PROMPT[0, :length], length, "last")[4:])
    assert_steered(network, output, PROMPT, "last")


@pytest.mark.parametrize("positions", POSITIONS)
def test_a_decoding_loop_and_a_prompt_fed_in_parts(positions):
    network = network_of("llama")
    with direction().applied(network, positions=positions):
        loop, other = cache_of(network, 6), cache_of(network, 3)
        network(PROMPT[:, 3:4], cache=other)
        steps = [network(PROMPT[:, [n]], cache=loop).logits[0] for n in (6, 7)]
    with direction().applied(network, positions=positions, prompt_length=6):
        rest = network(PROMPT[:, 3:], cache=cache_of(network, 3)).logits[0]
    expected = by_hand(network, PROMPT[0], 6, positions)
    torch.testing.assert_close(torch.cat(steps), expected[6:], atol=1e-4, rtol=0)
    torch.testing.assert_close(rest, expected[3:], atol=1e-4, rtol=0)


def test_calls_that_cannot_be_followed_are_refused():
    network = network_of("llama")
    unedited = cache_of(network, 4)
    with (
        direction().applied(network, positions="all"),
        pytest.raises(lp.LayerprobeError, match="without the edit"),
    ):
        generate(network, PROMPT, cache=unedited)
    with direction().applied(network, positions="last"):
        prefix = cache_of(network, 4)
        with pytest.raises(lp.LayerprobeError, match="more of the prompt or its continuation"):
            network(PROMPT[:, 4:], cache=copy.deepcopy(prefix))
        with pytest.raises(lp.LayerprobeError, match="this prompt goes on"):
            generate(network, PROMPT, cache=prefix)
        with pytest.raises(lp.LayerprobeError, match="guidance_scale"):
            generate(network, PROMPT, guidance_scale=2.0)
        with pytest.raises(lp.LayerprobeError, match="Continuous batching"):
            network.generate(PROMPT, cache_implementation="paged")


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "opt", "bloom"])
@pytest.mark.parametrize("layer", [0, 2])
def test_the_edited_layer_shows_its_edit(architecture, layer):
    network = network_of(architecture)
    plain = network(PROMPT, output_hidden_states=True).hidden_states[layer]
    with direction(layer).applied(network, positions="last"):
        named = network(PROMPT, output_hidden_states=True).hidden_states
        unnamed = network(PROMPT, output_hidden_states=True, return_dict=False)[-1]
    for states in (named, unnamed):
        torch.testing.assert_close(states[layer][0, -1], plain[0, -1] + VECTOR)
        assert torch.equal(states[layer][0, :-1], plain[0, :-1])


@pytest.mark.parametrize("layer", [0, 2, tiny.DEPTH])
def test_extract_shows_the_edit(layer):
    pair, texts = (network_of("llama"), tiny.tokenizer()), ["The dog barks.", "A much longer text than that."]
    plain = lp.extract(pair, texts, pool="last")[layer]
    with direction(layer).applied(pair[0], positions="last"):
        edited = lp.extract(pair, texts, pool="last")[layer]
    np.testing.assert_allclose(edited - plain, VECTOR.expand(2, -1), atol=1e-3)


def test_a_dose_that_overflows_is_blamed(few_sentences):
    run = lp.sweep((network_of("gpt2"), tiny.tokenizer()), few_sentences, label="upos", layers=1, folds=1)
    with pytest.raises(lp.LayerprobeError, match="smaller `doses`"):
        lp.steer(run, source="NOUN", target="VERB", doses=[1e30], draws=2)


def test_two_nested_edits_both_follow_a_prompt_that_is_given_by_position():
    network = network_of("gpt2")

    def logits():
        options = {"max_new_tokens": NEW, "do_sample": False, "return_dict_in_generate": True}
        return torch.stack(network.generate(PROMPT, output_logits=True, **options).logits)

    with direction().applied(network, dose=2):
        expected = logits()
    with direction().applied(network), direction().applied(network):
        torch.testing.assert_close(logits(), expected, atol=1e-4, rtol=0)
