"""Five-fold cross-validation, whose interval must cover the mean score over fresh training sets."""

from functools import partial

import numpy as np

import layerprobe as lp
from benchmarks.calibration.gaussians import CHANCE, Gaussians, mean_accuracy
from benchmarks.calibration.world import CONTEXTUAL, DECODABLE, INVERTED, Study, World, read_study

FOLDS = 5


def blank_rows(seed: int) -> Study:
    source = np.random.default_rng(seed)
    labels = source.integers(2, size=120)
    states = {layer: Gaussians(0, 8).states(source, labels) for layer in range(2)}
    return read_study(lp.sweep_arrays(states, labels, folds=FOLDS, seed=seed), CHANCE)


def blank_groups(seed: int) -> Study:
    source, groups = np.random.default_rng(seed), np.arange(30).repeat(20)
    labels = source.integers(2, size=30)[groups]
    states = {0: Gaussians(0).states(source, labels, groups)}
    return read_study(lp.sweep_arrays(states, labels, groups=groups, folds=FOLDS, seed=seed), CHANCE)


def clear_effect(classes: Gaussians, rows: int, blank_layers: int, seed: int) -> Study:
    """Each effect is over four standard errors above chance, even if overlapping folds double the variance."""
    source = np.random.default_rng(seed)
    labels = source.integers(2, size=rows)
    layers = [Gaussians(0, classes.width)] * blank_layers + [classes]
    states = {number: layer.states(source, labels) for number, layer in enumerate(layers)}
    run = lp.sweep_arrays(states, labels, folds=FOLDS, seed=seed)

    # Rounded, so that the truth is estimated once and not for each study's slightly different folds.
    train = 8 * round(np.mean([fold.train_rows for fold in run.result.cross_validation.folds]) / 8)
    held_out = rows // FOLDS
    dev = rows - held_out - train
    if dev < held_out / 4:  # the folds chose on their training rows, which is at least as good as this
        dev = held_out
    return read_study(run, {"score": mean_accuracy(classes, train, dev, blank_layers)})


WORLDS = (
    World(
        "folds-null",
        "Nothing: 120 rows and two layers, in five folds",
        blank_rows,
        false=(DECODABLE, CONTEXTUAL, INVERTED),
    ),
    World(
        "folds-groups-null",
        "Nothing: 30 groups, each with its own vector and a random label, in five folds",
        blank_groups,
        false=(DECODABLE, INVERTED),
    ),
    World(
        "folds-120-rows",
        "Accuracy .8 in one of two layers, on 120 rows in five folds",
        partial(clear_effect, Gaussians(2, 8), 120, 1),
        clear=(DECODABLE,),
    ),
    World(
        "folds-200-rows",
        "Accuracy .75 on 200 rows in five folds",
        partial(clear_effect, Gaussians(1.6), 200, 0),
        clear=(DECODABLE,),
    ),
)
