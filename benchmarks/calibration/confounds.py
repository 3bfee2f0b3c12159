"""Arrays whose label goes with a named column. Each study sweeps states that hold only that, and then more."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.special import expit

import layerprobe as lp
from benchmarks.calibration.language import DOCUMENT, TAGS, arbitrary_language
from benchmarks.calibration.sampling import grouped_noise, noise, split_of, zipf
from benchmarks.calibration.world import BEYOND, DECODABLE, SELECTIVE, Study, World, read_study, with_signal

WIDTH = 16
ROWS = 2000
SIGNAL = 1.5  # deviations between two classes, along a direction that the confounds leave alone


@dataclass(frozen=True)
class Draw:
    confounds: dict[str, np.ndarray]
    effect: np.ndarray  # [rows] the log odds that they give the label
    held: np.ndarray | None = None  # [rows, features] what the states hold of them; by default, the effect
    groups: np.ndarray | None = None
    options: dict = field(default_factory=dict)


Shape = Callable[[np.random.Generator, int], Draw]


def curved(curve: Callable[[np.ndarray], np.ndarray]) -> Shape:
    def shape(source, rows: int) -> Draw:
        size = source.standard_normal(rows)
        return Draw({"size": size}, curve(size))

    return shape


def count(source, rows: int) -> Draw:
    length = np.ceil(source.lognormal(3, 0.8, rows))
    return Draw({"length": length}, 2 * (np.log(length) - 3))


def codes(values: int, source, rows: int) -> Draw:
    """They come as numbers, so nothing says that they are no quantity."""
    code = source.permutation(values)[source.choice(values, rows, p=zipf(values))]
    effects = 1.5 * source.standard_normal(values)
    held = np.column_stack([effects, noise(source, values, 8)])
    return Draw({"code": code}, effects[code], held[code])


def several(source, rows: int) -> Draw:
    parts = count(source, rows), codes(20, source, rows), codes(200, source, rows)
    confounds = {
        "length": parts[0].confounds["length"],
        "template": [f"template {code}" for code in parts[1].confounds["code"]],
        "token": [f"token {code}" for code in parts[2].confounds["code"]],
    }
    effects = np.column_stack([part.effect for part in parts])
    return Draw(confounds, 0.6 * effects.sum(1), effects)


def interacting(source, rows: int) -> Draw:
    size, kind = source.standard_normal(rows), source.integers(2, size=rows)
    return Draw({"size": size, "kind": kind}, 1.5 * size * (2 * kind - 1))


def _states(source, draw: Draw) -> np.ndarray:
    """The last features are left for a signal."""
    held = draw.effect[:, None] if draw.held is None else draw.held
    rows = len(held)
    states = (
        noise(source, rows, WIDTH) if draw.groups is None else grouped_noise(source, draw.groups, WIDTH, 0.5)
    )
    states[:, : held.shape[1]] += 3 * held / held.std(0)
    return states


def _both_sweeps(source, draw: Draw, labels: np.ndarray, signal: np.ndarray, seed: int) -> Study:
    """`signal` is [rows, features]."""
    states = _states(source, draw)
    options = {"confound": draw.confounds, "groups": draw.groups, "folds": 1, "seed": seed} | draw.options
    without = read_study(lp.sweep_arrays({0: states}, labels, **options))
    states[:, -signal.shape[1] :] += signal
    return with_signal(without, read_study(lp.sweep_arrays({0: states}, labels, **options)))


def _two_classes(source, effect: np.ndarray) -> np.ndarray:
    return (source.random(len(effect)) < expit(effect)).astype(int)


def two_classes(shape: Shape, seed: int, rows: int = ROWS, folds: int = 1) -> Study:
    source = np.random.default_rng(seed)
    draw = shape(source, rows)
    draw.options["folds"] = folds
    labels = _two_classes(source, draw.effect)
    return _both_sweeps(source, draw, labels, SIGNAL * labels[:, None], seed)


def fixed_by_a_step(seed: int) -> Study:
    """No signal could be found here, since the confound leaves no two rows alike that differ in their label."""
    source = np.random.default_rng(seed)
    size = source.standard_normal(ROWS)
    draw = Draw({"size": size}, np.tanh(10 * (size - 0.3)))
    return read_study(
        lp.sweep_arrays({0: _states(source, draw)}, size > 0.3, confound=draw.confounds, seed=seed)
    )


def many_classes(classes: int, seed: int) -> Study:
    source = np.random.default_rng(seed)
    size = source.standard_normal(ROWS)
    held = np.column_stack([size, np.abs(size), np.sin(2 * size)])
    labels = (held @ source.standard_normal((3, classes)) + source.gumbel(size=(ROWS, classes))).argmax(1)
    signal = SIGNAL / 2**0.5 * np.eye(classes)[labels]
    return _both_sweeps(source, Draw({"size": size}, size, held), labels, signal, seed)


def quantity(seed: int) -> Study:
    """Its noise is skewed, and grows with the confound."""
    source = np.random.default_rng(seed)
    draw = count(source, ROWS)
    own = (source.exponential(size=ROWS) - 1) * np.exp(0.2 * draw.effect)
    return _both_sweeps(source, draw, draw.effect + own, SIGNAL / 2 * own[:, None] / own.std(), seed)


def in_groups(count_of_groups: int, folds: int, seed: int) -> Study:
    """A group has one value of the confound, one label and a vector of its own, and 1 to 30 rows."""
    source = np.random.default_rng(seed)
    groups = np.arange(count_of_groups).repeat(source.integers(1, 31, count_of_groups))
    size = source.standard_normal(count_of_groups)
    labels = _two_classes(source, 1.5 * size)[groups]
    draw = Draw({"size": size[groups]}, size[groups], groups=groups, options={"folds": folds})
    return _both_sweeps(source, draw, labels, SIGNAL * labels[:, None], seed)


def within_groups(seed: int) -> Study:
    """The confound and the label vary within a group, and each group leans to one label."""
    source, groups = np.random.default_rng(seed), np.arange(200).repeat(10)
    size = grouped_noise(source, groups, 1, 0.5)[:, 0]
    labels = _two_classes(source, 1.5 * size + source.standard_normal(200)[groups])
    return _both_sweeps(
        source, Draw({"size": size}, size, groups=groups), labels, SIGNAL * labels[:, None], seed
    )


def words(seed: int) -> Study:
    """A word's tag is its usual one, or else goes by its text's length. Neither alone would explain the probe."""
    source, split = np.random.default_rng(seed), split_of(60, 15, 30).repeat(DOCUMENT)
    language, documents = arbitrary_language(source, 400), np.arange(len(split)) // DOCUMENT
    types, tags = language.documents(source, documents.max() + 1)
    length = source.integers(5, 45, len(split) // 5).repeat(5)
    tags = np.where(source.random(len(tags)) < 0.6, (length - 5) // 10, tags)
    states = np.hstack([noise(source, 400, WIDTH)[types], np.eye(TAGS)[(length - 5) // 10]])
    columns = {"keys": language.spellings[types], "groups": documents, "split": split}

    def study(states: np.ndarray) -> Study:
        return read_study(
            lp.sweep_arrays({0: states}, tags, **columns, confound={"length": length}, seed=seed)
        )

    signal = SIGNAL / 2**0.5 * np.eye(TAGS)[tags] + noise(source, len(tags), TAGS)
    return with_signal(study(states), study(np.hstack([states, signal])))


def _world(name: str, planted: str, simulate: Callable[[int], Study]) -> World:
    return World(f"confound-{name}", planted, simulate, false=(BEYOND,), clear=(f"{BEYOND} with a signal",))


def _shaped(name: str, planted: str, shape: Shape, **sizes: int) -> World:
    return _world(name, planted, partial(two_classes, shape, **sizes))


WORLDS = (
    _shaped("linear", "A label that rises with a named quantity", curved(lambda size: 1.5 * size)),
    _shaped("count", "With the logarithm of a count", count),
    _shaped("strong", "Very steeply", curved(lambda size: 5 * size)),
    _shaped("u-shaped", "At both ends", curved(lambda size: 1.5 * (size**2 - 1))),
    _shaped("oscillating", "In waves", curved(lambda size: 2 * np.sin(4 * size))),
    _shaped("step", "In one step", curved(lambda size: 1.5 * np.sign(size - 0.3))),
    World(
        "confound-fixes-label",
        "A label that is a threshold of the quantity",
        fixed_by_a_step,
        false=(BEYOND,),
        clear=(DECODABLE,),
    ),
    _shaped("templates", "A label that goes with 20 templates", partial(codes, 20)),
    _shaped("tokens", "With 200 Zipfian tokens", partial(codes, 200)),
    _shaped("several", "With a count, templates and tokens at once", several),
    _shaped("interacting", "With a quantity, in a direction that another column sets", interacting),
    _shaped("folds", "With a count, on 300 rows in five folds", count, rows=300, folds=5),
    _shaped(
        "folds-tokens", "With the tokens, on 600 rows in five folds", partial(codes, 200), rows=600, folds=5
    ),
    _world("3-classes", "Three classes that go with a quantity", partial(many_classes, 3)),
    _world("10-classes", "Ten such classes", partial(many_classes, 10)),
    _world("quantity", "A number with skewed noise that goes with a count", quantity),
    _world("groups", "A label and a quantity for each of 500 unequal groups", partial(in_groups, 500, 1)),
    _world("folds-groups", "The same for 90 groups, in five folds", partial(in_groups, 90, 5)),
    _world("within-groups", "Both vary within 200 groups", within_groups),
    World(
        "confound-words",
        "States of word identity and length, where tags go with both",
        words,
        false=(SELECTIVE,),
        clear=(DECODABLE, f"{SELECTIVE} with a signal"),
    ),
)
