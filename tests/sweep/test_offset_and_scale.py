"""Scores do not depend on the units that labels or features come in."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import layerprobe as lp

SOURCE = np.random.default_rng(0)
FEATURES = SOURCE.standard_normal((400, 6))
VALUES = 10 * FEATURES[:, 0] + SOURCE.standard_normal(400)
CLASSES = (FEATURES[:, 1] + 0.5 * SOURCE.standard_normal(400) > 0).astype(int)
KEYS = SOURCE.integers(30, size=400)

SCALES = st.integers(-100, 100).map(lambda power: 10.0**power)
OFFSETS = st.sampled_from([0, 1, -1e4, 1e8])  # in units of the scale


def scores(features, labels, **options):
    result = lp.sweep_arrays({0: features}, labels, **options).result
    assert result.judged.converged
    found = [result.judged.score.value, result.judged.score.low, result.judged.measures["ranking"].value]
    return pytest.approx(
        [*found, *(baseline.score.value for baseline in result.baselines.values())], abs=2e-3
    )


@settings(max_examples=8)
@given(SCALES, OFFSETS)
@example(1.0, 1.7e9)
@example(1e40, 0)
def test_a_regression_ignores_the_offset_and_scale_of_its_labels(scale, offset):
    options = {"regression": True, "keys": KEYS}
    assert scores(FEATURES, (VALUES + offset) * scale, **options).expected == scores(
        FEATURES, VALUES, **options
    )


@settings(max_examples=12)
@given(SCALES, OFFSETS, st.sampled_from(["linear", "mean", "ridge"]))
@example(1e20, 0, "linear")
@example(1e-25, 0, "linear")
@example(1.0, 1e8, "linear")
def test_a_probe_ignores_the_offset_and_scale_of_its_features(scale, offset, probe):
    labels, options = (VALUES, {}) if probe == "ridge" else (CLASSES, {"probe": probe})
    assert scores((FEATURES + offset) * scale, labels, **options).expected == scores(
        FEATURES, labels, **options
    )


@pytest.mark.parametrize("scale", [1e-36, 1e20, 1e37])
def test_so_it_does_in_float32(scale):
    assert scores((FEATURES * scale).astype("f"), CLASSES).expected == scores(FEATURES, CLASSES)


def test_a_saved_probe_keeps_both_offsets(tmp_path, quick_reports):
    lp.sweep_arrays({0: FEATURES + 1e8}, VALUES + 1.7e9).save(tmp_path / "run")
    predicted = lp.load(tmp_path / "run").probe()(FEATURES + 1e8)[:, 0]
    assert np.abs(predicted - 1.7e9 - VALUES).mean() < 1


def test_an_offset_that_float32_has_already_swallowed_gets_a_warning():
    result = lp.sweep_arrays({0: (10 * FEATURES + 1e8).astype("f")}, CLASSES).result
    assert any("count as constant" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("features", "labels", "options", "message"),
    [
        (FEATURES, VALUES * 1e200, {"regression": True}, "Rescale them"),
        (FEATURES * 1e200, CLASSES, {}, "beyond 1e150 in row 0"),
        (FEATURES, CLASSES, {"l2": 1e300}, "Bad value 1e.300 for `?l2"),
        (FEATURES, CLASSES, {"probe": "mlp", "hidden": 10**9}, "a narrower `?hidden"),
        (FEATURES, CLASSES, {"capacity": True, "hidden": 10**9}, "a narrower `?hidden"),
    ],
)
def test_numbers_past_the_limits_are_refused_with_the_remedy(features, labels, options, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.sweep_arrays({0: features}, labels, **options)
