"""Scores and intervals against scikit-learn, scipy and closed forms."""

import numpy as np
import pytest
from scipy import sparse, stats
from sklearn import metrics

from tests.internals import (
    Resampler,
    Scorer,
    across_seeds,
    alarm_threshold,
    auroc,
    block_ends,
    class_scores,
    confusions,
    detection,
    holm,
    matthews_correlation,
    trees,
)


@pytest.fixture
def source():
    return np.random.default_rng(0)


def test_class_scores_match_scikit_learn_on_the_data_and_on_a_resample(source):
    gold = source.choice(4, 400, p=[0.6, 0.2, 0.15, 0.05])
    said = np.where(source.random(400) < 0.7, gold, source.integers(4, size=400))
    resampler = Resampler(np.arange(400) // 8, 0)
    scorer, odds = Scorer("accuracy", resampler), np.round(source.standard_normal(400) + (gold > 0), 1)
    for draw in (0, 17):
        weights = {"sample_weight": resampler.weights[draw, resampler.units]}
        found = [scorer.score(gold, said), scorer.balanced_accuracy(gold, said), scorer.macro_f1(gold, said)]
        found += [auroc(resampler, (gold > 0).astype(int), odds), matthews_correlation(resampler, gold, said)]
        assert [statistic.draws[0, draw] for statistic in found] == pytest.approx(
            [
                metrics.accuracy_score(gold, said, **weights),
                metrics.balanced_accuracy_score(gold, said, **weights),
                metrics.f1_score(gold, said, average="macro", **weights),
                metrics.roc_auc_score(gold > 0, odds, **weights),
                metrics.matthews_corrcoef(gold, said, **weights),
            ]
        )
    ours = [(c.precision, c.recall, c.f1, c.support) for c in class_scores(gold, said, tuple("abcd"))]
    np.testing.assert_allclose(ours, np.transpose(metrics.precision_recall_fscore_support(gold, said)))
    matrix = metrics.confusion_matrix(gold, said)
    assert confusions(gold, said) == [(i, j, count) for (i, j), count in np.ndenumerate(matrix) if count]


def test_regression_scores_match_scikit_learn_and_scipy(source):
    gold = source.standard_normal((300, 2)) * [1, 50] + 1000
    said = gold + source.standard_normal((300, 2))
    scorer = Scorer("r2", Resampler(np.arange(300), 0))
    assert scorer.score(gold, said).value == pytest.approx(metrics.r2_score(gold, said))
    expected = np.mean([stats.spearmanr(gold[:, i], said[:, i]).statistic for i in range(2)])
    assert scorer.spearman(gold, said).value == pytest.approx(expected)


@pytest.mark.parametrize("groups", [60, 9000])
def test_an_interval_is_that_of_the_groups_and_not_of_the_rows(source, groups):
    means = source.standard_normal(groups)
    found = Resampler(np.repeat(np.arange(groups), 20), 0).mean(np.repeat(means, 20)).estimate()
    low, high = stats.ttest_1samp(means, 0).confidence_interval()
    assert found.high - found.low == pytest.approx(high - low, rel=0.1)


def test_the_spread_between_seeds_widens_by_students_t():
    resampler, values = Resampler(np.arange(100), 0), [0.5, 0.6, 0.7]
    found = across_seeds([resampler.mean(np.full(100, value)) for value in values]).estimate()
    assert (found.low, found.high) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


def test_differences_are_paired(source):
    resampler, values = Resampler(np.arange(100), 0), source.standard_normal(100)
    difference = (resampler.mean(values + 0.01) - resampler.mean(values)).estimate()
    assert (difference.low, difference.high) == pytest.approx((0.01, 0.01))


def test_few_groups_get_students_t_and_fewer_get_no_bounds(source):
    means = source.standard_normal(8)
    found = Resampler(np.repeat(np.arange(8), 50), 0).mean(np.repeat(means, 50)).estimate()
    low, high = stats.ttest_1samp(means, 0).confidence_interval()
    assert found.high - found.low == pytest.approx(high - low, rel=0.1)
    assert Resampler(np.arange(1000) // 250, 0).mean(source.random(1000)).estimate().low is None
    assert Resampler(np.arange(19), 0).mean(source.random(19)).estimate().low is None


def test_a_lead_stays_within_what_is_possible():
    scorer, gold = Scorer("accuracy", Resampler(np.arange(27), 0)), np.arange(27) % 9
    lead = scorer.score(gold, gold) - scorer.score(gold, np.where(np.arange(27) < 1, gold, 9))
    assert lead.estimate().high == 1


def test_few_rows_get_at_least_wilsons_interval():
    said = np.arange(40) > 0
    found = Scorer("accuracy", Resampler(np.arange(40), 0)).score(np.ones(40), said).estimate()
    assert found.low == pytest.approx(stats.binomtest(39, 40).proportion_ci(method="wilson").low)


def test_folds_add_the_spread_between_training_sets(source):
    folds, noise = np.arange(1000) % 5, source.standard_normal(1000)

    def width(values, **options):
        found = Resampler(np.arange(1000), 0, **options).mean(values).estimate()
        return found.high - found.low

    alike = noise - np.bincount(folds, noise)[folds] / 200
    assert width(alike, folds=folds) == pytest.approx(2**0.5 * width(alike))
    assert width(alike + folds, folds=folds) > 10 * width(alike + folds)


def test_holm():
    assert holm([0.04, 0.01, None, 0.012]) == pytest.approx([0.08, 0.04, None, 0.04])


def test_the_threshold_allows_one_percent_of_dev_negatives():
    gold, odds = np.repeat([0, 1], 300), np.concatenate([np.arange(300.0), np.arange(300.0) + 147])
    assert alarm_threshold(gold, odds) == pytest.approx(297.001)
    assert alarm_threshold(gold[202:], odds[202:]) is None
    found = detection(Resampler(np.arange(600), 0), gold, odds, 296, ("no", "yes"))
    assert (found.false_positive_rate.value, found.recall_at_1_fpr.value) == (0.01, 0.5)


def test_calibration_error_tells_honest_scores_from_overconfident_ones(source):
    odds = source.standard_normal(5000)
    gold = (source.random(5000) < stats.logistic.cdf(odds)).astype(int)
    honest, bold = (
        detection(Resampler(np.arange(5000), 0), gold, odds * k, None, ("no", "yes")) for k in (1, 5)
    )
    assert honest.calibration_error.value < 0.03 < 0.15 < bold.calibration_error.value
    assert sum(honest.histograms["yes"]) == gold.sum()


def test_code_blocks_never_cut_a_group(source):
    groups = np.repeat(np.arange(200), source.integers(1, 40, 200))
    ends = block_ends(groups)
    assert ends[-1] == len(groups) and len(ends) > 7
    assert all(groups[end - 1] != groups[end] for end in ends[:-1])


def test_tree_distances_and_spanning_trees_match_scipy(source):
    parents = np.array([[-1, *(source.integers(word) for word in range(1, 12))] for _ in range(10)])
    distances, depths = trees.tree_geometry(parents)
    points = source.random((10, 12, 3))
    gaps = np.linalg.norm(points[:, :, None] - points[:, None], axis=3)
    included = source.random((10, 12)) < 0.8
    found = trees.spanning_parents(gaps, included)
    for row in range(10):
        graph = sparse.coo_array((np.ones(11), (np.arange(1, 12), parents[row, 1:])), (12, 12))
        expected = sparse.csgraph.shortest_path(graph.toarray(), directed=False)
        assert np.array_equal(distances[row], expected) and np.array_equal(depths[row], expected[0])
        kept = np.flatnonzero(included[row])
        edges = sparse.csgraph.minimum_spanning_tree(gaps[row][np.ix_(kept, kept)]).nonzero()
        assert trees.edges_of(found[row]) == sorted(
            tuple(sorted(kept[[a, b]])) for a, b in zip(*edges, strict=True)
        )
    expected = stats.spearmanr(gaps[0, 3], distances[0, 3]).statistic
    assert trees.spearman(gaps, distances)[0, 3] == pytest.approx(expected)


def test_a_control_tree_depends_on_word_types_alone():
    words, order = np.array(list("abcdefg")), [3, 0, 6, 1, 5, 2, 4]
    plain, shuffled = (
        trees.control_distances(trees.control_points(w, 0)[None])[0] for w in (words, words[order])
    )
    assert np.array_equal(plain[np.ix_(order, order)], shuffled)


def test_a_perfect_score_has_the_exact_binomial_bound():
    found = Scorer("accuracy", Resampler(np.arange(20), 0)).score(np.ones(20), np.ones(20)).estimate()
    assert (found.low, found.high) == pytest.approx(tuple(stats.binomtest(20, 20).proportion_ci()))


def test_a_random_direction_beats_other_random_ones_at_the_stated_rate(source):
    resampler, wins = Resampler(np.arange(20), 0), 0
    for effects in source.standard_normal((800, 6)):
        real, *others = (resampler.mean(np.full(20, effect)) for effect in effects)
        wins += real.beyond(across_seeds(others)).p_not_positive() < 0.025
    assert 10 <= wins <= 32


def test_the_lead_of_a_nearly_perfect_score_is_covered(source):
    """Each group is a minimal pair, of which a blind guess always gets one right."""
    gold, scorer = np.tile([0, 1], 18), Scorer("accuracy", Resampler(np.arange(18).repeat(2), 0))
    blind, covered = scorer.score(gold, np.zeros_like(gold)), []
    for _ in range(200):
        score = scorer.score(gold, np.where(source.random(36) < 0.97, gold, 1 - gold))
        lead, lag = (score - blind).estimate(), (blind - score).estimate()
        assert lead.above_zero and (lag.low, lag.high) == pytest.approx((-lead.high, -lead.low))
        covered.append(lead.low <= 0.47 <= lead.high)
    assert np.mean(covered) >= 0.9


def test_two_perfect_scores_may_still_differ():
    gold, scorer = np.tile([0, 1], 18), Scorer("accuracy", Resampler(np.arange(18).repeat(2), 0))
    lead = (scorer.score(gold, gold) - scorer.score(gold, gold)).estimate()
    assert (lead.low, lead.high) == pytest.approx(np.array([-1, 1]) * stats.beta.ppf(0.975, 1, 18))
