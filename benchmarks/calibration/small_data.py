"""Few rows or few groups, swept with no option: folds, the permutation test and the widened intervals.

Each world has a blank layer before the one with the effect. An interval must cover the mean score over fresh
training sets, which scikit-learn's probes give.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import ndtr
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

import layerprobe as lp
from benchmarks.calibration.sampling import grouped_noise, noise
from benchmarks.calibration.world import DECODABLE, INVERTED, Study, World, read_study

QUANTITY = 0  # in place of a number of classes
NEAR_THE_BEST = "an accuracy within 3 points of the best"
_TRAINING_SETS, _FRESH_GROUPS = 60, 300
_PENALTIES = (0.01, 0.1, 1.0)


@dataclass(frozen=True)
class Small:
    groups: int
    size: int = 1  # the rows of each; half of a state's noise is its group's
    classes: int = 2
    distance: float = 0  # between two classes, or two quantities that are two deviations apart
    mixed: bool = False  # whether each row has a label of its own, and not its group's
    width: int = 16
    rough: bool = False  # heavy-tailed states, and groups of unequal sizes
    named: bool = True  # whether the sweep is told of the groups
    shuffled: bool = False

    def __call__(self, seed: int) -> Study:
        source = np.random.default_rng(seed)
        layers, labels, groups = self.draw(source, self.groups)
        rows = source.permutation(len(labels)) if self.shuffled else slice(None)
        given = groups[rows] if self.size > 1 and self.named else None
        states = {number: layer[rows] for number, layer in enumerate(layers)}
        run = lp.sweep_arrays(states, labels[rows], groups=given, seed=seed)
        return read_study(run, {"score": mean_score(self)} if self.named else None)

    def draw(self, source, count: int) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """Two layers, the labels and the groups. Classes are as even as their number allows."""
        sizes = np.ceil(self.size * source.lognormal(-0.3, 0.8, count)) if self.rough else self.size
        groups = np.arange(count).repeat(np.asarray(sizes, dtype=int) if self.size > 1 else 1)
        drawn = len(groups) if self.mixed else count
        labels = source.permutation(drawn) % self.classes if self.classes else source.standard_normal(drawn)
        labels = labels if self.mixed else labels[groups]
        blank, states = (self._noise(source, groups) for _ in range(2))
        if self.classes:
            return [blank, states + self.distance / 2**0.5 * np.eye(self.width)[labels]], labels, groups
        return [blank, states + self.distance / 2 * np.outer(labels, np.eye(self.width)[0])], labels, groups

    def _noise(self, source, groups: np.ndarray) -> np.ndarray:
        if self.size == 1:
            spread = noise(source, len(groups), self.width)
        else:
            spread = grouped_noise(source, groups, self.width, shared=0.5)
        return spread / np.sqrt(source.chisquare(5, spread.shape) / 3) if self.rough else spread


@cache
def mean_score(world: Small) -> float:
    """Of a probe with a fold's share of the groups to train on, whose layer and penalty are chosen on dev."""
    if world.classes and not world.distance:
        return 1 / world.classes
    source, held_out = np.random.default_rng(0), world.groups // 5
    dev_groups = max((world.groups - held_out) // 5, 1 if world.mixed or not world.classes else 2)
    scores = []
    for _ in range(_TRAINING_SETS):
        layers, labels, groups = world.draw(source, world.groups - held_out)
        dev = groups < dev_groups
        while world.classes and not len(set(labels[dev])) > 1 < world.classes == len(set(labels[~dev])):
            dev = np.isin(groups, source.choice(groups.max() + 1, dev_groups, replace=False))
        fresh, fresh_labels, _ = world.draw(source, _FRESH_GROUPS)
        on_dev, on_fresh = [], []
        for states, new in zip(layers, fresh, strict=True):
            scale = StandardScaler().fit(states[~dev]).transform
            scaled = scale(states)
            probe, _ = min((_fitted(scaled, labels, dev, l2) for l2 in _PENALTIES), key=lambda fit: fit[1])
            on_dev.append(_dev_score(probe.predict(scaled[dev]), labels[dev]))
            on_fresh.append(probe.score(scale(new), fresh_labels))
        scores.append(on_fresh[np.argmax(on_dev)])
    return float(np.mean(scores))


def _fitted(states: np.ndarray, labels: np.ndarray, dev: np.ndarray, l2: float) -> tuple:
    """The probe, and its loss on dev."""
    penalty, train = l2 * (~dev).sum(), (states[~dev], labels[~dev])
    if labels.dtype == float:
        ridge = Ridge(penalty).fit(*train)
        return ridge, -_dev_score(ridge.predict(states[dev]), labels[dev])
    probe = LogisticRegression(C=1 / penalty).fit(*train)
    return probe, -probe.predict_log_proba(states[dev])[np.arange(dev.sum()), labels[dev]].mean()


def _dev_score(predicted: np.ndarray, labels: np.ndarray) -> float:
    return -np.mean((predicted - labels) ** 2) if labels.dtype == float else np.mean(predicted == labels)


def huge_rows(seed: int) -> Study:
    """The best possible accuracy is .841. With no huge rows, a probe on as many is about a point under that."""
    source, world = np.random.default_rng(seed), Small(1500, distance=2, width=32)

    def draw(count: int) -> tuple[np.ndarray, np.ndarray]:
        (_, states), labels, _ = world.draw(source, count)
        return np.where(source.random((count, 1)) < 0.02, 100, 1) * states, labels

    (states, labels), (fresh, fresh_labels) = draw(world.groups), draw(10_000)
    run = lp.sweep_arrays({0: states}, labels, seed=seed)
    accuracy = np.mean(run.probe()(fresh).argmax(1) == fresh_labels)
    study = read_study(run, {"score": accuracy})
    return study.claiming(NEAR_THE_BEST) if accuracy > ndtr(world.distance / 2) - 0.03 else study


def _pair(name: str, data: str, world: Small) -> tuple[World, World]:
    """A world with an effect, and the same with none."""
    null = World(f"{name}-null", f"Nothing: {data}", replace(world, distance=0), false=(DECODABLE, INVERTED))
    return null, World(
        name, f"The same, with an effect of {world.distance:g} deviations", world, clear=(DECODABLE,)
    )


UNNAMED = Small(30, 20, width=64, named=False)

WORLDS = (
    *_pair("60-rows", "two classes in 60 rows", Small(60, distance=2)),
    *_pair("60-rows-4-classes", "four classes in 60 rows", Small(60, classes=4, distance=2.5)),
    *_pair("60-rows-quantity", "a quantity in 60 rows", Small(60, classes=QUANTITY, distance=2)),
    *_pair("10-groups", "10 groups of 10 rows, with one label each", Small(10, 10, distance=4)),
    *_pair("12-groups-3-classes", "12 such groups of three classes", Small(12, 10, 3, distance=4)),
    *_pair("10-groups-quantity", "10 such groups with a quantity", Small(10, 10, QUANTITY, distance=6)),
    *_pair(
        "10-mixed-groups", "10 groups of 10 rows, with both labels in each", Small(10, 10, 2, 2, mixed=True)
    ),
    *_pair(
        "10-rough-groups",
        "10 unequal groups with four classes in each, and 128 heavy-tailed features",
        Small(10, 10, 4, 3, mixed=True, width=128, rough=True),
    ),
    World(
        "unnamed-runs",
        "Nothing: 30 groups of 20 rows with one label each, given in order but with no `groups`",
        UNNAMED,
        false=(DECODABLE,),
    ),
    World("unnamed-clusters", "The same, shuffled", replace(UNNAMED, shuffled=True), false=(DECODABLE,)),
    World(
        "huge-rows",
        "Accuracy .83 on 1,500 rows, of which 2% are 100 times the size",
        huge_rows,
        clear=(DECODABLE, NEAR_THE_BEST),
    ),
)
