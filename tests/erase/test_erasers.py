import numpy as np
import pytest
import torch
from concept_erasure import LeaceEraser
from sklearn.linear_model import LogisticRegression

import layerprobe as lp
from tests.internals import EraserFitter, ScaledErasure, rms_length


@pytest.fixture(scope="module")
def data():
    torch.manual_seed(0)
    labels = torch.multinomial(torch.tensor([0.5, 0.3, 0.15, 0.05]), 3000, replacement=True)
    states = (torch.randn(3000, 24) + torch.randn(4, 24)[labels]) @ (
        torch.eye(24) + torch.randn(24, 24) / 6
    ) + 5
    return states, labels, EraserFitter(states, lp.Site(1), norm_limit=1000.0)


@pytest.mark.parametrize("kind", ["classes", "numbers"])
def test_leace_matches_the_concept_erasure_package(data, kind):
    states, labels, fitter = data
    concept = torch.nn.functional.one_hot(labels).double()
    if kind == "numbers":
        labels = concept = (states[:, :2] + torch.randn(3000, 2)).double() * torch.tensor([1, 1000])
    exact = {"shrinkage": False, "constrain_cov_trace": False, "svd_tol": 1e-9}
    oracle, eraser = LeaceEraser.fit(states.double(), concept, **exact), fitter.leace(labels)
    unseen = torch.randn(50, 24)
    assert eraser.rank == (3 if kind == "classes" else 2)
    torch.testing.assert_close(eraser(unseen), oracle(unseen.double()).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["leace", "mean_projection", "inlp"])
def test_an_independent_classifier_learns_before_erasure_and_not_after(data, method):
    states, labels, _ = data
    fitter = EraserFitter(states[:2000], lp.Site(1), norm_limit=1000.0)
    if method == "inlp":
        eraser, rounds = fitter.inlp(labels[:2000], np.arange(2000) % 5 == 0, 0.01)
        assert rounds[0] > 0.95 and rounds[-1] < 0.56 and eraser.rank == 3 * (len(rounds) - 1)
        assert fitter.inlp(labels[:2000], np.arange(2000) % 5 == 0, 0.01, rank=4)[0].rank == 4
    else:
        eraser = getattr(fitter, method)(labels[:2000])
    assert eraser.rank == torch.linalg.matrix_rank(eraser.write @ eraser.read)
    torch.testing.assert_close(eraser(eraser(states)), eraser(states), atol=1e-3, rtol=0)

    def score(rows):
        return (
            LogisticRegression(max_iter=3000)
            .fit(rows[2000:2500], labels[2000:2500])
            .score(rows[2500:], labels[2500:])
        )

    assert score(states) > 0.95 and score(eraser(states)) < 0.58


def test_a_control_is_ScaledErasure_the_real_edit_and_outliers_are_left_alone(data):
    states, _, fitter = data
    random = fitter.random_subspace(3, np.random.default_rng(0))
    shifts = ScaledErasure(random, 7.0).shift(torch.cat([states, 1e4 * states[:1]]))
    assert rms_length(shifts[:-1]) == pytest.approx(7.0, rel=1e-4) and not shifts[-1].any()
    real = fitter.leace(data[1])
    assert rms_length(ScaledErasure(random, real).shift(3 * states)) == pytest.approx(
        rms_length(real.shift(3 * states)), rel=1e-4
    )
    assert shifts[:-1].mean(0).norm() < 1e-3  # a projection about the mean


def test_an_eraser_survives_a_file_and_is_not_taken_for_a_direction(data, tmp_path):
    states, labels, fitter = data
    path = tmp_path / "eraser.safetensors"
    fitter.leace(labels).save(path)
    assert torch.equal(lp.Eraser.load(path)(states), fitter.leace(labels)(states))
    with pytest.raises(lp.LayerprobeError, match="holds a saved eraser"):
        lp.Direction.load(path)
    path.write_bytes(b"nonsense")
    with pytest.raises(lp.LayerprobeError, match="not a saved eraser"):
        lp.Eraser.load(path)
