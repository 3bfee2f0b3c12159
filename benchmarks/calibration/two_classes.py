"""Rows such as sentences, with two classes and one split: few groups, rare classes, shifts and many sites."""

from functools import partial

import numpy as np

import layerprobe as lp
from benchmarks.calibration.gaussians import Gaussians, mean_accuracy
from benchmarks.calibration.sampling import split_of
from benchmarks.calibration.world import (
    ADVISES_FOLDS,
    CONTEXTUAL,
    DECODABLE,
    INVERTED,
    OVER_TRAINING_SETS,
    PLANTED_SITE,
    Study,
    World,
    read_study,
)

HEADS = [f"layer_{layer}.head_{head}" for layer in range(1, 13) for head in range(12)]
LAYERS = ["layer_0", "layer_1", "layer_2"]


def _one_layer(classes: Gaussians, source, labels, seed, *, positives=0.5, groups=None, **options) -> Study:
    states = classes.states(source, labels, groups)
    run = lp.sweep_arrays({0: states}, labels, groups=groups, folds=1, seed=seed, **options)
    return read_study(run, classes.truths(run, positives))


def few_groups(fewest: int, most: int, seed: int, **options) -> Study:
    source = np.random.default_rng(seed)
    count = source.integers(fewest, most + 1)
    groups = np.arange(count).repeat(50)
    labels = source.integers(2, size=count)[groups]
    return _one_layer(Gaussians(0, 32), source, labels, seed, groups=groups, **options)


def unequal_groups(distance: float, seed: int) -> Study:
    """Sizes are log-normal, so the 30 or so test groups count for about 12 equal ones.

    At a distance of 3 the accuracy is about .9, which is over four standard errors above chance even so.
    """
    source, count = np.random.default_rng(seed), 200
    groups = np.arange(count).repeat(np.ceil(source.lognormal(1.5, 1, count)).astype(int))
    return _one_layer(
        Gaussians(distance), source, source.integers(2, size=count)[groups], seed, groups=groups
    )


def rare_class(seed: int) -> Study:
    """With 25 test positives, an AUROC of .78 is over four standard errors above chance."""
    source = np.random.default_rng(seed)
    share = source.choice([0.02, 0.05, 0.1])
    split = split_of(*(round(positives / share) for positives in (50, 15, 25)))
    labels = source.binomial(1, share, len(split))
    return _one_layer(
        Gaussians(source.uniform(1.2, 1.8), 8), source, labels, seed, positives=share, split=split
    )


def few_positives(distance: float, trained_share: float, seed: int) -> Study:
    """Even five positives with an AUROC of .98 give a rank test a p-value near .0001."""
    source = np.random.default_rng(seed)
    tested = source.integers(5, 11)
    sides = [(600 * trained_share, 600), (200 * trained_share, 200), (tested, 200)]
    labels = np.concatenate([np.arange(rows) < positives for positives, rows in sides]).astype(int)
    split = split_of(*(rows for _, rows in sides))
    return _one_layer(Gaussians(distance, 8), source, labels, seed, positives=tested / 200, split=split)


def small_set(seed: int) -> Study:
    """An accuracy of .75 on 30 test rows is no clear effect, so only the advice and the intervals are judged."""
    source = np.random.default_rng(seed)
    return _one_layer(Gaussians(1.5), source, source.integers(2, size=source.integers(200, 401)), seed)


def small_training_set(seed: int) -> Study:
    source, classes = np.random.default_rng(seed), Gaussians(1.5, 32)
    split = split_of(200, 100, 2000)
    labels = source.integers(2, size=len(split))
    run = lp.sweep_arrays({0: classes.states(source, labels)}, labels, split=split, seed=seed)
    return read_study(run, classes.truths(run) | {OVER_TRAINING_SETS: mean_accuracy(classes, 200, 100)})


def label_shift(distance: float, seed: int) -> Study:
    source, split = np.random.default_rng(seed), split_of(400, 100, 200)
    labels = source.binomial(1, np.where(split == "test", 0.75, 0.25))
    return _one_layer(Gaussians(distance), source, labels, seed, positives=0.75, split=split)


def reversed_in_test(seed: int) -> Study:
    source, split = np.random.default_rng(seed), split_of(400, 100, 200)
    labels = source.integers(2, size=len(split))
    states = Gaussians(1.5).states(source, np.where(split == "test", 1 - labels, labels))
    run = lp.sweep_arrays({0: states}, labels, split=split, seed=seed)
    return read_study(run, Gaussians(-1.5).truths(run))


def _among_noise(classes: Gaussians, sites: list[str], planted: str, rows: int, source, seed: int) -> Study:
    labels = source.integers(2, size=rows)
    at = dict.fromkeys(sites, Gaussians(0, classes.width)) | {planted: classes}
    run = lp.sweep_arrays(
        {site: at[site].states(source, labels) for site in sites}, labels, folds=1, seed=seed
    )
    chosen = run.result.verdict.place.key
    study = read_study(run, at[chosen].truths(run))
    return study.claiming(PLANTED_SITE) if chosen == planted else study


def last_layer(distance: float, seed: int) -> Study:
    classes = Gaussians(distance, 32, in_one_feature=True)
    return _among_noise(classes, LAYERS, LAYERS[-1], 1500, np.random.default_rng(seed), seed)


def one_head(distance: float, seed: int) -> Study:
    """On 60 dev rows the best of 143 blank heads scores about .67, and one at a distance of 2.5 about .89."""
    source = np.random.default_rng(seed)
    return _among_noise(Gaussians(distance, 4), HEADS, str(source.choice(HEADS)), 400, source, seed)


NOTHING = (DECODABLE, INVERTED)

WORLDS = (
    World(
        "very-few-groups",
        "Nothing: 30 to 50 groups of 50 rows, each group with its own vector and a random label",
        partial(few_groups, 30, 50),
        false=NOTHING,
    ),
    World("few-groups", "The same, with 51 to 100 groups", partial(few_groups, 51, 100), false=NOTHING),
    World(
        "few-groups-weak-penalty",
        "The same, with 30 to 100 groups and `--l2 0.01`",
        partial(few_groups, 30, 100, l2=0.01),
        false=NOTHING,
    ),
    World(
        "unequal-groups-null",
        "Nothing: 200 groups of very unequal sizes",
        partial(unequal_groups, 0),
        false=NOTHING,
    ),
    World("unequal-groups", "Accuracy .9 in such groups", partial(unequal_groups, 3), clear=(DECODABLE,)),
    World("blank-layers", "Nothing, in three layers", partial(last_layer, 0), false=(*NOTHING, CONTEXTUAL)),
    World(
        "last-layer",
        "Accuracy .997 in the last of three layers, and nothing before it",
        partial(last_layer, 5.6),
        clear=(DECODABLE, PLANTED_SITE),
    ),
    World("rare-class", "AUROC .78 to .90, with 2 to 10% positives", rare_class, (INVERTED,), (DECODABLE,)),
    World(
        "few-positives-null",
        "Nothing: 5 to 10 test positives",
        partial(few_positives, 0, 0.05),
        false=NOTHING,
    ),
    World("few-positives", "AUROC .98 with as few", partial(few_positives, 3, 0.05), clear=(DECODABLE,)),
    World(
        "few-test-positives",
        "The same, after training on equal classes",
        partial(few_positives, 3, 0.5),
        clear=(DECODABLE,),
    ),
    World("small-set", "Accuracy .75 on 200 to 400 rows, split once", small_set, clear=(ADVISES_FOLDS,)),
    World(
        "small-training-set",
        "Accuracy .73, with 200 training rows and 2,000 test rows",
        small_training_set,
        clear=(DECODABLE, ADVISES_FOLDS),
        unpromised=(OVER_TRAINING_SETS,),
    ),
    World(
        "label-shift-null",
        "Nothing: 25% positives in train and 75% in test",
        partial(label_shift, 0),
        false=NOTHING,
    ),
    World("label-shift", "AUROC .83 under that shift", partial(label_shift, 1.5), (INVERTED,), (DECODABLE,)),
    World("reversed", "The classes change places in test", reversed_in_test, (DECODABLE,), (INVERTED,)),
    World("heads-null", "Nothing, in 144 narrow heads", partial(one_head, 0), false=NOTHING),
    World("one-head", "Accuracy .89 in one of them", partial(one_head, 2.5), clear=(DECODABLE, PLANTED_SITE)),
)
