"""A few seeded studies in some planted worlds. `python -m benchmarks.calibration` runs them all in full."""

import pytest
from scipy.stats import binom

from benchmarks.calibration.suite import WORLDS, studies_in
from benchmarks.calibration.tally import LEAST_COVERED, MOST_FALSE, MOST_MISSED, Tally, table

FIRST_SEED = 1000
STUDIES = {
    "very-few-groups": 10,
    "last-layer": 12,
    "rare-class": 10,
    "few-test-positives": 20,
    "small-set": 4,
    "reversed": 4,
    "one-head": 1,
    "class-shift-null": 5,
    "folds-groups-null": 8,
    "folds-120-rows": 6,
    "context": 4,
    "letter-ngrams": 4,
    "frequency": 5,
    "relu-of-embeddings": 4,
    "position-removed": 4,
    "few-types-null": 4,
    "few-types": 4,
    "untrained-words-twin": 5,
    "learnt-sentences": 3,
}


def most_lapses(total, rate):
    """What a world at the very edge of its promise would stay within 98 times in 100."""
    return min(binom.ppf(0.98, total, rate), total - 1)  # even one study must be able to fail


@pytest.mark.parametrize(("name", "count"), STUDIES.items())
def test_verdicts_and_intervals_keep_their_promises(name, count):
    tally = Tally(WORLDS[name], studies_in(name, range(FIRST_SEED, FIRST_SEED + count)))
    shown = table([tally])
    for rate in tally.false_claims:
        assert rate.count <= most_lapses(rate.total, MOST_FALSE), shown
    for rate in tally.misses:
        assert rate.count <= most_lapses(rate.total, MOST_MISSED), shown
    for rate in tally.coverage:
        if rate.total:
            assert rate.total - rate.count <= most_lapses(rate.total, 1 - LEAST_COVERED), shown
