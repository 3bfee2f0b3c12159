"""Comparing runs from Python, at any kind of site."""

import json

import numpy as np
import pytest

import layerprobe as lp
from tests import planted
from tests.internals import (
    Cell,
    Compared,
    Outcome,
    comparison_warnings,
    has_stale_steps,
    missing_steps,
    peaks,
)
from tests.report import synthetic, synthetic_sites

ROWS = 200


def run_with(result, column, right):
    """The named column has `right` of its rows right, and every other site's has none."""
    columns = dict.fromkeys([column, *(entry.place.key for entry in result.layers)])
    rows = [
        [row // 4, row, "a", *("a" if name == column and row < right else "b" for name in columns)]
        for row in range(ROWS)
    ]
    return lp.Run(Outcome(result, (["group", "sentence", "gold", *columns], rows)))


def test_runs_are_paired_at_the_sites_that_their_verdicts_judge():
    heads, positions = synthetic_sites.heads(), synthetic_sites.heads_and_positions()
    keys = [result.verdict.place.key for result in (heads, positions)]
    runs = {"heads": run_with(heads, keys[0], 180), "positions": run_with(positions, keys[1], 100)}
    (difference,) = lp.compare(runs).differences
    assert [difference.first_site, difference.second_site] == keys and "head" in keys[0]
    assert difference.score.low < difference.score.value == pytest.approx(0.4)
    assert f"at head {heads.verdict.index} of layer {heads.verdict.layer}>" in repr(runs["heads"])


def test_cross_validated_runs_are_paired_on_what_each_fold_chose_and_only_with_each_other():
    folds, single = synthetic_sites.folds(), synthetic.sweep()
    runs = [run_with(folds, "chosen", 150), run_with(single, "layer_0", 0), run_with(folds, "chosen", 130)]
    comparison = lp.compare(runs)
    (difference,) = comparison.differences
    assert (difference.first, difference.second) == ("gpt2 / upos", "gpt2 / upos (3)")
    assert difference.score.value == pytest.approx(0.1)
    assert any("do not all share their test rows" in warning for warning in comparison.warnings)


def test_a_cross_validated_difference_counts_the_spread_over_training_sets():
    def width(result, column):
        (difference,) = lp.compare([run_with(result, column, right) for right in (150, 110)]).differences
        return difference.score.high - difference.score.low

    single = synthetic.sweep()
    assert width(synthetic_sites.folds(), "chosen") == pytest.approx(
        2**0.5 * width(single, single.verdict.place.key)
    )


@pytest.mark.parametrize(
    ("other", "phrase"), [("mlp", "(residual, mlp)"), ("positions", "offsets"), ("folds", "number of folds")]
)
def test_reading_elsewhere_is_named(other, phrase):
    results = {"plain": synthetic.sweep(), other: getattr(synthetic_sites, other)()}
    warnings = comparison_warnings([Compared(name=name, result=result) for name, result in results.items()])
    assert any(phrase in warning for warning in warnings)


def test_saved_and_unsaved_runs_compare_alike(tmp_path, quick_reports, monkeypatch):
    words = planted.words(rows=600, types=30, width=8)
    arrays = [{"noise": words.noise, "top": words.context}, {"stem": words.identity + words.noise}]
    first, second = (
        lp.sweep_arrays(states, words.labels, groups=words.groups, l2=0.1, folds=1) for states in arrays
    )
    monkeypatch.chdir(tmp_path)
    (unsaved,) = lp.compare([first, second]).differences
    assert not list(tmp_path.iterdir()) and (unsaved.first_site, unsaved.second_site) == ("top", "stem")
    gap = first.result.at("top").score.value - second.result.at("stem").score.value
    assert unsaved.score.value == pytest.approx(gap) and repr(first).endswith(" at top>")

    second.save("b")
    comparison = lp.compare([str(first.save("a")), second, "b"], out="index")
    assert [(run.name, run.link) for run in comparison.runs] == [(n, f"../{n}/report.html") for n in "ab"]
    assert comparison.differences[0].score == unsaved.score
    with pytest.raises(lp.LayerprobeError, match="at least two different runs"):
        lp.compare([first, "a"])


def test_peaks_are_shown_with_their_ties(tmp_path, cli, quick_reports):
    words = planted.words(rows=600, types=30, width=8)
    arrays = {"flat": [words.noise, *[words.context] * 3], "sharp": [words.noise, words.context, words.noise]}
    for name, layers in arrays.items():
        lp.sweep_arrays(dict(enumerate(layers)), words.labels, l2=0.1, folds=1).save(tmp_path / name)
    flat, sharp = peaks(lp.compare([tmp_path / name for name in arrays]))
    assert (flat["Layer"], flat["Tied with"], sharp["Tied with"]) == (1, "layers 2-3", None)
    printed = cli("compare", tmp_path / "flat", tmp_path / "sharp", "--out", tmp_path / "out")[1]
    assert "at layer 1; the test set cannot tell it from layers 2-3" in " ".join(printed.split())


def test_sweep_arrays_takes_a_file(tmp_path):
    words = planted.words(rows=300, types=20, width=4)
    np.savez(tmp_path / "states.npz", layer_3=words.context, **words.columns)
    by_name = lp.sweep_arrays(tmp_path / "states.npz", "labels", groups="groups", l2=0.1, folds=1)
    direct = lp.sweep_arrays({3: words.context}, words.labels, groups=words.groups, l2=0.1, folds=1)
    assert by_name.result.at(3).score == direct.result.at(3).score
    with pytest.raises(lp.LayerprobeError, match="by the name of an array"):
        lp.sweep_arrays(tmp_path / "states.npz", words.labels, folds=1)


def test_an_erasure_is_done_again_when_its_pairs_change(tmp_path):
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text(json.dumps({"prompt": "The cats", "good": " are", "bad": " is"}))
    cell = Cell(0, "cell", "sweep", "gpt2", "sample:", {}, erase=({"on": str(pairs)},))
    done = json.loads(json.dumps(missing_steps(cell, [])))
    assert not missing_steps(cell, done) and not has_stale_steps(cell, done)
    pairs.write_text(json.dumps({"prompt": "The cat", "good": " is", "bad": " are"}))
    assert missing_steps(cell, done) and has_stale_steps(cell, done)
