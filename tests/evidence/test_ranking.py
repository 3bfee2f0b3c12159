"""The ranking test against scikit-learn, scipy and pure chance."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from tests.internals import Ranking


def test_it_is_the_weighted_auroc_of_each_class_against_the_rest():
    source = np.random.default_rng(0)
    gold = source.choice(3, 500, p=[0.7, 0.2, 0.1])
    scores = np.round(np.eye(3)[gold] + source.standard_normal((500, 3)), 1)
    areas = [metrics.roc_auc_score(gold == c, scores[:, c]) for c in range(3)]
    shares = np.bincount(gold) / 500
    expected = np.average(areas, weights=shares * (1 - shares))
    assert Ranking.of(gold, scores, np.arange(3)).value == pytest.approx(expected)


def test_for_numbers_it_is_spearmans_correlation():
    gold, noise = np.random.default_rng(0).standard_normal((2, 300, 1))
    expected = stats.spearmanr(gold, gold + noise).statistic
    assert Ranking.of(gold, gold + noise, np.arange(0)).value == pytest.approx(expected)


def test_without_groups_its_chance_spread_is_mann_and_whitneys():
    gold, scores = (np.arange(300) < 12).astype(int), np.random.default_rng(1).random(300)
    scores[:12] = np.linspace(0.4, 0.6, 12)  # so that the spread which is seen is smaller
    found = Ranking.of(gold, np.stack([-scores, scores], 1), np.arange(2)).estimate(np.arange(300))
    assert found.high - found.value == pytest.approx(
        stats.t(299).ppf(0.975) * (301 / (12 * 12 * 288)) ** 0.5, rel=0.01
    )


def test_a_score_that_only_tells_strata_apart_ranks_nothing_within_them():
    source = np.random.default_rng(0)
    strata = source.integers(20, size=600)
    gold = (source.random(600) < strata / 20).astype(int)
    scores = np.stack([-strata, strata], 1).astype(float)
    assert Ranking.of(gold, scores, np.arange(2)).value > 0.75
    assert Ranking.of(gold, scores, np.arange(2), strata).value == 0.5


@pytest.mark.parametrize("groups", [6, 12, 40])
def test_scores_that_only_tell_groups_apart_pass_no_more_often_than_chance(groups):
    source, members, passes = np.random.default_rng(groups), np.repeat(np.arange(groups), 10), 0
    for _ in range(300):
        gold = source.integers(2, size=groups)[members]
        scores = source.standard_normal(groups)[members] + 0.1 * source.standard_normal(len(members))
        passes += (
            Ranking.of(gold, np.stack([-scores, scores], 1), np.arange(2)).estimate(members).is_above(0.5)
        )
    assert passes <= 12
