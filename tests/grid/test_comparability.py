import pytest

from tests.internals import Compared, comparison_warnings
from tests.report import synthetic


def warnings_of(**results):
    return comparison_warnings([Compared(name=name, result=result) for name, result in results.items()])


def run_with(probe="linear", long_texts=1, control_key="word", **settings):
    result = synthetic.sweep(layers=[0], warnings=[])
    return synthetic.revised(
        result,
        method={"probe": probe, "control_key": control_key, "settings": settings},
        data={"conversations": True},
        alignment=result.alignment.model_dump() | {"long_texts": long_texts},
    )


@pytest.mark.parametrize(
    ("probe", "option", "values", "phrase"),
    [
        ("mlp", "hidden", ([8], [8, 8]), "hidden widths (8, 8 and 8)"),
        ("mlp", "dropout", (0.0, 0.5), "dropout (0.0, 0.5)"),
        ("mean", "covariance", (False, True), "covariance"),
        ("linear", "rank", (None, 4), "rank (full, 4)"),
        ("linear", "control_key", ("word", "lemma"), "control key (word, lemma)"),
        ("linear", "long", ("truncate", "window"), "long texts (truncate, window)"),
        ("linear", "role", (None, "user"), "turn (last, user)"),
        ("linear", "store_dtype", ("float32", "float16"), "stored states"),
    ],
)
def test_a_setting_that_moves_scores_is_named(probe, option, values, phrase):
    first, second = (run_with(probe, **{option: value}) for value in values)
    (warning,) = warnings_of(a=first, b=second)
    assert phrase in warning


def test_the_window_of_a_rolling_probe_is_named():
    first, second = (
        synthetic.revised(run_with("rolling", window=window), method={"rule": "rolling"})
        for window in (5, 20)
    )
    (warning,) = warnings_of(a=first, b=second)
    assert "window (5, 20)" in warning


def test_a_setting_without_effect_is_not():
    first, second = run_with(long_texts=0, long="drop", hidden=[8]), run_with(long="window", hidden=[9])
    assert warnings_of(a=first, b=second) == []


def test_each_runs_own_warnings_are_passed_on_once():
    first, second = (synthetic.sweep(layers=[0], warnings=own) for own in (["Leaky."], ["Leaky.", "Small."]))
    assert warnings_of(a=first, b=second) == ["Every run: Leaky.", "b: Small."]
