"""Patching, with all its shortcuts, against whole passes under plain hooks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import layerprobe as lp
from tests import tiny
from tests.internals import Prefixes, Shortcuts, effects, network_of, proved_shortcuts, random_directions


def row(base, source, base_next, source_next):
    return {"base": base.split("|"), "source": source.split("|")} | {
        "base_next": base_next,
        "source_next": source_next,
    }


# Unequal token counts, empty regions, and continuations of one token, of several, and with a shared start.
PAIRS = [
    row("The|man|in|the house", "The|extraordinary women|in|the house", " is", " are"),
    row("A|zookeeper||over there", "A|we||over there", " quizzes", " to"),
    row("|dog|next to|it", "So|dogs|next to|it", " jumps", " walked quickly"),
    row("The|cat|by|us", "The|cats|by|us", " in the", " in a"),
]
GPT2_INPUTS = {"residual": "h.{}", "heads": "h.{}.attn.c_proj", "neurons": "h.{}.mlp.c_proj"}
GPT2_OUTPUTS = {"attention": "h.{}.attn.c_proj", "mlp": "h.{}.mlp"}


class PlainHooks:
    """One text at a time, every pass whole."""

    def __init__(self, pair, module, is_input, columns=slice(None)):
        (self.network, self.tokenizer), self.columns = pair, columns
        self.module, self.is_input = pair[0].base_model.get_submodule(module), is_input

    def ids(self, regions):
        return [self.tokenizer.bos_token_id, *self.tokenizer(" ".join(filter(None, regions))).input_ids]

    @torch.no_grad()
    def logits(self, ids, visit):
        if self.is_input:
            hook = self.module.register_forward_pre_hook(lambda _, args: (visit(args[0].clone()), *args[1:]))
        else:
            hook = self.module.register_forward_hook(lambda _, __, output: visit(output.clone()))
        with hook:
            return self.network(torch.tensor([ids])).logits[0]

    def state(self, regions, position):
        seen = []
        self.logits(self.ids(regions), lambda states: seen.append(states.clone()) or states)
        return seen[0][0, len(self.ids(regions[: position + 1])) - 1, self.columns]

    def chance(self, regions, continuation, position=0, state=None):
        def visit(states):
            if state is not None:
                states[0, len(self.ids(regions[: position + 1])) - 1, self.columns] = state
            return states

        context, tokens = self.ids(regions), self.tokenizer(continuation).input_ids
        chances = self.logits(context + tokens, visit).log_softmax(-1)[len(context) - 1 :]
        return sum(chances[step, token].item() for step, token in enumerate(tokens))

    def effect(self, pair, position, direction=None):
        """The mean of the pair's two directions."""
        total, states = 0, {side: self.state(pair[side], position) for side in ("base", "source")}
        for own, other in (("base", "source"), ("source", "base")):
            before, given = states[own], states[other]
            if direction is not None:
                given = before + direction * (direction @ (given - before))
            for side, sign in ((other, 1), (own, -1)):
                question = (pair[own], pair[f"{side}_next"])
                total += sign * (self.chance(*question, position, given) - self.chance(*question)) / 2
        return total


def hooks_at(pair, cell, site="residual", blocks="h", final="ln_f"):
    if site == "residual":
        is_last = cell.layer == tiny.DEPTH
        return PlainHooks(pair, final if is_last else f"{blocks}.{cell.layer}", not is_last)
    columns = slice(8 * cell.index, 8 * cell.index + 8) if site == "heads" else slice(None)
    return PlainHooks(
        pair, (GPT2_INPUTS | GPT2_OUTPUTS)[site].format(cell.layer - 1), site in GPT2_INPUTS, columns
    )


def assert_agrees(result, hooks_for):
    for cell in result.patching:
        present = [pair for pair in PAIRS if pair["base"][cell.position] and pair["source"][cell.position]]
        expected = np.mean([hooks_for(cell).effect(pair, cell.position) for pair in present])
        assert (cell.pairs, cell.effect.value) == (len(present), pytest.approx(expected, abs=2e-4)), cell
    assert max(abs(cell.effect.value) for cell in result.patching) > 0.02


@pytest.fixture(scope="module")
def gpt2():
    return tiny.model("gpt2", head="CausalLM")


@pytest.mark.parametrize(
    ("site", "options"),
    [
        ("residual", {"layers": "0,2,3"}),
        ("heads", {"layers": 2, "positions": 1}),
        ("attention", {"layers": 3, "positions": "1,3"}),
        ("mlp", {"layers": "1,3", "positions": "1,3"}),
        ("neurons", {"layers": 2, "positions": "2-3"}),
    ],
)
def test_whole_swaps_agree_with_plain_hooks_at_every_site(gpt2, site, options):
    result = lp.patch(gpt2, PAIRS, site=site, method="whole", **options).result
    assert_agrees(result, lambda cell: hooks_at(gpt2, cell, site))
    assert tiny.hooks_on(gpt2[0]) == tiny.hooks_on(tiny.model("gpt2", head="CausalLM")[0])


@pytest.mark.parametrize(
    ("architecture", "blocks", "reuses_keys"),
    [("gemma2", "layers", True), ("bloom", "h", True), ("lfm2", "layers", False), ("rwkv", "blocks", False)],
)
def test_only_proved_shortcuts_are_taken(architecture, blocks, reuses_keys):
    """A sliding window with capped logits, ALiBi, a convolution, and a recurrence."""
    pair = tiny.model(architecture, head="CausalLM")
    assert proved_shortcuts(network_of(pair)).skip_tokens == reuses_keys
    result = lp.patch(pair, PAIRS, layers=1, positions="1-2", method="whole").result
    assert_agrees(result, lambda cell: hooks_at(pair, cell, blocks=blocks))


def test_gpt2_takes_every_shortcut_unless_the_user_has_hooked_it(gpt2):
    assert proved_shortcuts(network_of(gpt2)) == Shortcuts(True, True, True)
    with gpt2[0].transformer.h[0].register_forward_hook(lambda *_: None):
        assert proved_shortcuts(network_of(gpt2)) == Shortcuts()


def test_half_precision_keeps_the_shortcuts_and_about_the_same_effects(gpt2):
    assert proved_shortcuts(network_of(gpt2, dtype="bfloat16")) == Shortcuts(True, True, True)
    full, half = (
        [cell.effect.value for cell in lp.patch(gpt2, PAIRS, layers=1, dtype=dtype).result.patching]
        for dtype in ("float32", "bfloat16")
    )
    assert half == pytest.approx(full, abs=0.1)


def test_the_proof_catches_keys_that_belong_to_another_row(gpt2, monkeypatch):
    right = Prefixes.cache
    monkeypatch.setattr(Prefixes, "cache", lambda self, rows, *rest: right(self, rows.sort().values, *rest))
    assert proved_shortcuts(network_of(gpt2)) == Shortcuts(True, False, True)


def test_the_mean_difference_is_fitted_on_the_other_groups(gpt2):
    pairs = [PAIRS[0], PAIRS[3]]
    _, cell = lp.patch(gpt2, pairs, layers=1, positions=1).result.patching
    hooks = hooks_at(gpt2, cell)
    differences = [hooks.state(pair["source"], 1) - hooks.state(pair["base"], 1) for pair in pairs]
    expected = [hooks.effect(p, 1, d / d.norm()) for p, d in zip(pairs, differences[::-1], strict=True)]
    assert (cell.method, cell.effect.value) == ("mean", pytest.approx(np.mean(expected), abs=1e-4))


def test_a_random_direction_moves_the_state_as_far_as_the_method_does():
    source = torch.Generator().manual_seed(0)
    site, sides, differences = lp.Site(1), np.arange(4), torch.randn(4, 2, 3, 8, generator=source)
    swap = effects.Interchange({site: random_directions((2, 2, 3, 8), "own")}, rounds=np.array([0, 0, 1, 1]))
    random = random_directions((2, 2, 3, 8), "random")
    control = replace(swap, random={site: random}, draws=np.array([1, -1, -1, 0]))
    own, moved = (some.shifts(site, sides, differences) for some in (swap, control))
    assert torch.allclose(moved[[0, 3]].norm(dim=-1), own[[0, 3]].norm(dim=-1)) and not moved[1:3].any()
    assert torch.allclose(torch.cosine_similarity(moved[[0, 3]], random[[1, 0]], -1).abs(), torch.tensor(1.0))


def test_a_whole_swap_at_the_last_layer_and_position_gives_the_sources_own_odds(gpt2):
    pair = PAIRS[0]
    result = lp.patch(gpt2, [pair], layers=tiny.DEPTH).result
    hooks = PlainHooks(gpt2, "ln_f", False)
    assert len(hooks.ids(pair["base"])) != len(hooks.ids(pair["source"]))
    base, source = (hooks.chance(pair[s], " are") - hooks.chance(pair[s], " is") for s in ("base", "source"))
    assert [cell.effect.value for cell in result.patching] == [
        0,
        0,
        0,
        pytest.approx(source - base, abs=1e-4),
    ]
    assert result.patch_summary.gap.value == pytest.approx(source - base, abs=1e-4)


def test_a_continuation_that_begins_the_other_stands_for_not_going_on(gpt2):
    pair, hooks = row("The|cat", "The|cats", " in the", " in"), PlainHooks(gpt2, "ln_f", False)
    _, rows = lp.patch(gpt2, [pair], layers=0).outcome.predictions
    longer, shorter = (np.exp(hooks.chance(pair["base"], text)) for text in (" in the", " in"))
    assert rows[0][-1] == pytest.approx(np.log(longer / (shorter - longer)), abs=1e-4)


def test_memory_and_batch_size_change_no_answer(gpt2, monkeypatch):
    options = {"layers": 1, "positions": "1,3", "method": "mean,das", "das_steps": 2}
    roomy = lp.patch(gpt2, PAIRS, **options).result
    monkeypatch.setattr(effects, "_MOST_KEPT_BYTES", 100_000)
    with torch.inference_mode():
        tight = lp.patch(gpt2, PAIRS, batch_tokens=30, **options).result
    assert [cell.effect.value for cell in tight.patching] == pytest.approx(
        [cell.effect.value for cell in roomy.patching], abs=1e-3
    )
    assert all(weight.grad is None for weight in gpt2[0].parameters())
