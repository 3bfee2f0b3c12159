"""Synthetic words whose states hold exactly what a test puts there."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Words:
    keys: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    identity: np.ndarray  # one random vector for each type
    context: np.ndarray  # the label itself, and noise
    noise: np.ndarray

    @property
    def columns(self):
        return {"labels": self.labels, "groups": self.groups, "keys": self.keys}


def words(seed=0, rows=3000, types=300, classes=4, width=32, ambiguity=0.2):
    """Zipfian types with a usual label, which a share of their tokens departs from."""
    source = np.random.default_rng(seed)
    frequency = 1 / np.arange(10, types + 10)
    keys = source.choice(types, rows, p=frequency / frequency.sum())
    usual = source.integers(classes, size=types)[keys]
    labels = np.where(source.random(rows) < ambiguity, source.integers(classes, size=rows), usual)
    noise = source.standard_normal((rows, width)).astype(np.float32)
    context = (source.standard_normal((classes, width))[labels] + noise).astype(np.float32)
    identity = source.standard_normal((types, width)).astype(np.float32)[keys]
    return Words(keys, labels, np.arange(rows) // 15, identity, context, noise)
