"""A number that is linear in Gaussian states, so that a probe's true R² has a closed form."""

from functools import partial

import numpy as np

import layerprobe as lp
from benchmarks.calibration.sampling import grouped_noise
from benchmarks.calibration.world import DECODABLE, Study, World, read_study

WIDTH = 16


def linear_number(explained: float, group_count: int, group_size: int, seed: int) -> Study:
    """The states explain that share of the number's variance, which is 1. The rest is mostly its group's."""
    source = np.random.default_rng(seed)
    groups = np.arange(group_count).repeat(group_size)
    states, slopes = grouped_noise(source, groups, WIDTH, 0.5), np.full(WIDTH, (explained / WIDTH) ** 0.5)
    values = states @ slopes + (1 - explained) ** 0.5 * grouped_noise(source, groups, 1, 0.8)[:, 0]
    run = lp.sweep_arrays({0: states}, values, groups=groups, folds=1, seed=seed)

    bias, *on_axes = run.probe()(np.eye(WIDTH + 1, WIDTH, k=-1))[:, 0]
    squared_error = np.sum((np.array(on_axes) - bias - slopes) ** 2) + bias**2 + 1 - explained
    return read_study(run, {"score": 1 - squared_error})


WORLDS = (
    World(
        "regression-null",
        "Nothing: a number that mostly follows the group, in 100 groups of 10 rows",
        partial(linear_number, 0, 100, 10),
        false=(DECODABLE,),
    ),
    # A correlation of .7 is over five standard errors from zero on the 45 test groups alone.
    World(
        "regression",
        "R² .5, in 300 groups of 3 rows",
        partial(linear_number, 0.5, 300, 3),
        clear=(DECODABLE,),
    ),
)
