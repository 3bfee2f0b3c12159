"""Named arrays have no order unless they are given one, and can be evaluated like texts."""

import numpy as np
import pytest
import safetensors.numpy

import layerprobe as lp
from tests import planted

WORDS = planted.words(rows=1200, types=100)
NAMED = {"late": WORDS.context, "early": WORDS.identity}


def sweep(states, **options):
    return lp.sweep_arrays(states, folds=1, **WORDS.columns, l2=0.01, **options)


def test_the_first_named_array_is_not_layer_0():
    result = sweep({"head a": WORDS.identity, "head b": WORDS.context}).result
    assert (result.ordered, result.verdict.name, result.verdict.contextual) == (False, "head b", None)
    assert result.at("head b").over_layer_0 is None and "layer 0" not in result.verdict.text


def test_an_order_gives_them_a_layer_0():
    result = sweep(NAMED, order=["early", "late"]).result
    assert [entry.name for entry in result.layers] == ["early", "late"]
    assert (result.ordered, result.verdict.layer, result.verdict.contextual) == (True, 1, True)
    with pytest.raises(lp.LayerprobeError, match="must name each array once"):
        sweep(NAMED, order="early")


def test_conditional_bits_without_an_order_say_what_they_are_beyond():
    result = sweep({"a": WORDS.identity, "b": WORDS.context}, conditional=True).result
    assert result.at("b").conditional_bits.above_zero
    assert any("took the first, a, as its base" in warning for warning in result.warnings)


def test_keys_that_extract_writes_are_sites():
    states = {"layer_2.head_1": WORDS.context, "layer_10.head_0": WORDS.noise, "layer_2.head_0": WORDS.noise}
    result = sweep(states).result
    assert [(entry.layer, entry.index) for entry in result.layers] == [(2, 0), (2, 1), (10, 0)]
    assert (result.verdict.site, result.verdict.layer, result.verdict.index) == ("head", 2, 1)


def test_evaluate_takes_arrays_under_the_runs_names(tmp_path, cli, quick_reports):
    folder, new = sweep(NAMED).save(tmp_path / "run"), slice(0, 300)
    labels = np.where(np.arange(300) < 75, (WORDS.labels[new] + 1) % 4, WORDS.labels[new])
    arrays = {name: states[new] + 0.1 for name, states in reversed(NAMED.items())}
    run = lp.evaluate(folder, arrays, labels=labels, groups=WORDS.groups[new])
    expected = [np.mean(run.probe(name)(arrays[name]).argmax(1) == labels) for name in NAMED]
    assert [entry.score.value for entry in run.result.evaluations[0].layers] == expected
    safetensors.numpy.save_file(arrays | {"tags": labels}, tmp_path / "new.safetensors")
    assert cli("evaluate", folder, tmp_path / "new.safetensors", "--label", "tags")[0] == 0
    assert [entry.score.value for entry in lp.load(folder).result.evaluations[1].layers] == expected


@pytest.mark.parametrize(
    ("states", "labels", "message"),
    [
        ({"late": WORDS.context}, WORDS.labels, "probed early, which the states lack"),
        (NAMED | {"early": WORDS.noise[:, :5]}, WORDS.labels, "takes 32 features"),
        (NAMED, WORDS.labels + 1, "'4'"),
        (NAMED, WORDS.labels[:-1], "1,199 labels"),
    ],
)
def test_arrays_that_do_not_fit_the_run_are_refused(states, labels, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.evaluate(sweep(NAMED), states, labels=labels)
