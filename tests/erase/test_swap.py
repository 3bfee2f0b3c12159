"""The swap test: what it does to states, and what it concludes in planted models."""

from pathlib import Path

import numpy as np
import pytest
import torch

import layerprobe as lp
from benchmarks.calibration import causal
from tests import wired
from tests.internals import Donors, EraserFitter, NewErasures, Origins, Swap, read_outcome

QUICK = {"layers": 1, "measure_tokens": 500, "fit_words": 1500, "draws": 5}
DESIGN_SEEDS = range(1000, 1005)


def swept(label, size=1.0, rows=None, **options):
    rows = rows or wired.sentences()
    return lp.sweep(
        wired.network(size), rows, label=label, l2=0.01, layers=1, untrained=False, folds=1, **options
    )


def test_a_token_takes_its_donors_component_and_keeps_the_rest():
    torch.manual_seed(0)
    labels, states = torch.arange(600) % 2, torch.randn(600, 8)
    states[:, 0] = 6.0 * labels - 3
    eraser = EraserFitter(states, lp.Site(1), norm_limit=50).leace(labels)
    donors = Donors.of_tokens(np.arange(600), np.random.default_rng(0))
    swap, origins = Swap.of(eraser, donors, states), Origins(torch.arange(600) // 6, torch.arange(600) % 6)
    swapped, lenders = swap.edited(states, origins), states[donors.pieces[donors.lending_to(origins)]]
    torch.testing.assert_close(swapped[:, 0], lenders[:, 0])
    torch.testing.assert_close(eraser(swapped), eraser(states))
    assert 0.4 < (swapped[:, 0].sign() != states[:, 0].sign()).float().mean() < 0.6
    later = Origins(origins.rows[300:], origins.positions[300:])
    torch.testing.assert_close(swap.edited(states[300:], later), swapped[300:])
    assert torch.equal(swap.edited(100 * states, origins), 100 * states)


def test_a_text_has_one_donor_and_its_first_piece_gets_the_donors_first():
    texts = np.repeat(np.arange(30), np.arange(30) * 2 + 1)
    donors = Donors.of_texts(np.arange(len(texts)), texts, np.random.default_rng(0))
    origins = Origins(torch.arange(40).repeat_interleave(25), torch.arange(25).repeat(40))
    lenders = donors.pieces[donors.lending_to(origins)].reshape(40, 25)
    assert (texts[lenders] == texts[lenders[:, :1]]).all() and len(set(texts[lenders[:, 0]])) > 15
    np.testing.assert_array_equal(lenders[:, 0], np.searchsorted(texts, texts[lenders[:, 0]]))


@pytest.mark.parametrize("size", [1, 4])
def test_a_property_is_used_however_large_it_is_stored(size):
    read, idle = (lp.erase(swept(label, size), **QUICK).result for label in ("read", "idle"))
    assert (read.verdict.causal, idle.verdict.causal) == ("used", "no_effect_found")
    assert "read, or something that goes with it in this data" in read.findings["erasure"]
    assert "No effect found on next-token loss" in idle.findings["erasure"]
    assert read.erasure[0].swap_increase.low > read.erasure[0].increase.high


def test_the_swaps_damage_is_that_of_a_wrong_class_at_half_the_words():
    network, _ = wired.network()
    words = torch.arange(wired.WORDS)
    with torch.no_grad():
        chances = network(words[:, None]).logits[:, 0].log_softmax(1)
    right_over_wrong = (chances[:, 0] - chances[:, wired.WORDS - 1]).abs().mean().item()
    (entry,) = lp.erase(swept("read"), layers=0).result.erasure
    # Nine of a sentence's ten words are predicted from a word.
    assert entry.swap_increase.value == pytest.approx(0.9 * right_over_wrong / 2, rel=0.12)


def test_a_sentences_property_is_swapped_whole():
    source = np.random.default_rng(0)
    rows = [
        {"text": " ".join(f"w{2 * n + 101 * (row % 2)}" for n in source.integers(50, size=8)), "odd": row % 2}
        for row in range(300)
    ]
    (entry,) = lp.erase(swept("odd", rows=rows), **QUICK).result.erasure
    assert entry.beats_controls


def test_the_damage_by_a_column_of_the_runs_data_adds_up():
    (entry,) = lp.erase(swept("read"), by="idle", **QUICK).result.erasure
    assert [part.name for part in entry.by["idle"]] == ["hi", "lo"]
    total = sum(part.rows * part.swap_increase.value for part in entry.by["idle"])
    assert total == pytest.approx(entry.measured_rows * entry.swap_increase.value)


def test_erasures_without_a_swap_keep_their_test_when_others_join_them():
    fixture = Path(__file__).parents[1] / "fixtures" / "format-1"
    run = lp.Run(read_outcome(next(fixture.rglob("results.json")).parent))
    old = run.result.erasure
    new = lp.erase(swept("idle"), seed=3, **QUICK).result.erasure
    run.add(NewErasures(new, {}))
    result = run.result
    kept = result.erasure[: len(old)]
    assert all(e.text for e in kept)
    assert [(e.uncorrected_p, e.beats_controls) for e in kept] == [
        (e.uncorrected_p, e.beats_controls) for e in old
    ]
    assert result.verdict.causal == "used" and all(entry.swap_increase is None for entry in kept)
    used, no_effect = result.findings["erasure"].split("No effect found")
    assert "erasing it harms" in used and "swapping" not in used and "swapping" in no_effect


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_planted_used_property_is_found_among_13_layers(size):
    assert all(causal.used_property(seed, size) for seed in DESIGN_SEEDS[:2])


def test_a_planted_unread_property_is_not_called_used():
    assert not any(causal.unread_property(seed) for seed in DESIGN_SEEDS)


def test_an_unread_property_that_goes_with_a_read_one_can_be_called_used():
    """This is why a finding says "or something that goes with it"."""
    assert any(causal.correlated_unread_property(seed) for seed in DESIGN_SEEDS)
