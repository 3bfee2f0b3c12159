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
    result = lp.sweep_arrays({0: features}, labels, folds=1, **options).result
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
    lp.sweep_arrays({0: FEATURES + 1e8}, VALUES + 1.7e9, folds=1).save(tmp_path / "run")
    predicted = lp.load(tmp_path / "run").probe()(FEATURES + 1e8)[:, 0]
    assert np.abs(predicted - 1.7e9 - VALUES).mean() < 1


def test_an_offset_that_float32_has_already_swallowed_gets_a_warning():
    result = lp.sweep_arrays({0: (10 * FEATURES + 1e8).astype("f")}, CLASSES, folds=1).result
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
        lp.sweep_arrays({0: features}, labels, folds=1, **options)


def with_huge_rows(kind, quantity=False):
    """Ordinary states, the same with one row in fifty at 100 times the size, and labels that a direction gives."""
    source = np.random.default_rng(1)
    states = source.standard_normal((2000, 32)).astype(np.float32)
    values = states[:, :4].sum(1) + source.standard_normal(2000)
    swollen = states.copy()
    swollen[::50] = 100 * (states[::50] if kind == "scaled" else source.standard_normal((40, 32)))
    return states, swollen, values if quantity else (values > 1).astype(int)


@pytest.mark.parametrize("kind", ["scaled", "replaced"])
@pytest.mark.parametrize("quantity", [False, True])
def test_a_few_huge_rows_do_not_sink_a_probe(kind, quantity):
    states, swollen, labels = with_huge_rows(kind, quantity)
    clean, found = (
        lp.sweep_arrays({0: one}, labels, folds=1).result.judged.score.value for one in (states, swollen)
    )
    assert found > clean - (0.2 if quantity else 0.025)  # a huge row's own quantity is still missed widely


def test_quantities_that_are_huge_with_their_states_are_still_read_exactly():
    _, swollen, _ = with_huge_rows("scaled")
    assert lp.sweep_arrays({0: swollen}, swollen[:, :4].sum(1), folds=1).result.judged.score.value > 0.999


def test_a_saved_probe_shortens_huge_rows_as_it_did_in_the_sweep_and_an_ordinary_one_stays_linear(
    tmp_path, quick_reports
):
    states, swollen, values = with_huge_rows("scaled", quantity=True)
    run = lp.sweep_arrays({0: swollen}, values, folds=1)
    run.save(tmp_path / "run")
    probe = lp.load(tmp_path / "run").probe()
    _, rows = run.outcome.predictions
    tested = [int(row[0]) for row in rows]
    swept = [float(row[-1]) for row in rows]
    np.testing.assert_allclose(probe(swollen[tested])[:, 0], swept, atol=1e-3)
    assert np.abs(probe(swollen)).max() < 50

    at_0, at_1, at_100 = lp.sweep_arrays({0: states}, values, folds=1).probe()(
        np.outer([0, 1, 100], states[0])
    )[:, 0]
    assert at_100 - at_0 == pytest.approx(100 * (at_1 - at_0), rel=1e-3)
