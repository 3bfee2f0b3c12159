"""Gaussian classes of unequal sizes. Their true scores come from a large fresh sample of each class."""

from functools import partial

import numpy as np

import layerprobe as lp
from benchmarks.calibration.sampling import noise, split_of, zipf
from benchmarks.calibration.world import DECODABLE, INVERTED, Study, World, read_study

WIDTH = 16
_FRESH_ROWS = 30_000


def skewed_classes(count: int, signal: float, seed: int, *, shifted: bool = False) -> Study:
    """`signal` is the deviation of the class means in each feature. A shift reverses the shares in test."""
    source, split = np.random.default_rng(seed), split_of(700, 150, 300)
    means, shares = signal * noise(source, count, WIDTH), zipf(count)
    test_shares = shares[::-1] if shifted else shares
    labels = source.choice(count, len(split), p=shares)
    labels[split == "test"] = source.choice(count, (split == "test").sum(), p=test_shares)
    run = lp.sweep_arrays(
        {0: means[labels] + noise(source, len(labels), WIDTH)}, labels, split=split, seed=seed
    )

    probe, fresh = run.probe(), np.arange(count).repeat(_FRESH_ROWS // count)
    names = np.array(probe.classes, dtype=int)
    predicted = names[probe(means[fresh] + noise(source, len(fresh), WIDTH)).argmax(1)]
    recalls = (predicted == fresh).reshape(count, -1).mean(1)
    tested = np.unique(labels[split == "test"])
    return read_study(run, {"score": recalls @ test_shares, "balanced_accuracy": recalls[tested].mean()})


WORLDS = (
    World(
        "many-classes-null",
        "Nothing: 20 classes of Zipfian sizes",
        partial(skewed_classes, 20, 0),
        false=(DECODABLE, INVERTED),
    ),
    World(
        "many-classes", "Accuracy .55 on those classes", partial(skewed_classes, 20, 0.5), clear=(DECODABLE,)
    ),
    World(
        "class-shift-null",
        "Nothing: of four classes, the commonest in train is the rarest in test",
        partial(skewed_classes, 4, 0, shifted=True),
        false=(DECODABLE, INVERTED),
    ),
)
