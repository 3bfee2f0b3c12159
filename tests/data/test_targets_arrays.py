from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

import layerprobe as lp
from tests.internals import array_targets_of

CLASSES = [0, 1] * 50


@pytest.mark.parametrize(
    "convert",
    [list, np.array, np.float32, pd.Series, pd.DataFrame, torch.tensor, lambda x: list(torch.tensor(x))],
)
def test_every_container_gives_the_same_classes(convert):
    targets = array_targets_of(convert(CLASSES), keys=convert(CLASSES))
    assert targets.labels.tolist() == targets.keys.tolist() == ["0", "1"] * 50
    assert (targets.unit, targets.passages, targets.spans[:, 0].tolist()) == ("array", (), list(range(100)))
    assert Counter(targets.split) == {"train": 70, "dev": 15, "test": 15}


def test_fractions_and_tables_are_regressions():
    values = np.random.default_rng(0).normal(size=(100, 2))
    np.testing.assert_array_equal(array_targets_of(values[:, 0]).labels, values[:, :1])
    assert array_targets_of(pd.DataFrame(values, columns=["x", "y"])).outputs == ("x", "y")
    assert array_targets_of(CLASSES, regression=True).labels[:2].tolist() == [[0], [1]]
    assert array_targets_of([0.5, 1.5] * 50, regression=False).labels[0] == "0.5"


def test_many_class_numbers_are_classes():
    assert len(set(array_targets_of(list(range(50)) * 4).labels)) == 50


def test_a_group_is_one_however_it_is_written():
    groups = [name for number in range(50) for name in (f"ann {number}", f"Ann  {number} ")]
    assert array_targets_of(CLASSES, groups=groups).groups.tolist() == [row // 2 for row in range(100)]


def test_groups_stay_on_one_side():
    targets = array_targets_of(CLASSES, groups=np.arange(100) // 5)
    assert all(len(set(sides)) == 1 for sides in targets.split.reshape(20, 5))


def test_groups_shared_by_given_splits_are_counted():
    split = ["tr"] * 60 + ["Validation"] * 20 + ["test"] * 20
    targets = array_targets_of(CLASSES, groups=[*range(97), 0, 0, 1], split=split)
    assert targets.group_overlap == 2
    assert np.flatnonzero(targets.in_train).tolist() == [97, 98, 99]
    assert "2 in test" in targets.warnings[0]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (CLASSES, {"groups": [1, 2]}, "groups has 2 entries and labels has 100"),
        ([*CLASSES, None], {}, "row 100"),
        ([*CLASSES, np.nan], {}, "row 100"),
        (pd.Series([*CLASSES, None], dtype="Int64"), {}, "row 100"),
        (CLASSES, {"split": ["train", "holdout"] * 50}, "'holdout'"),
        ([], {}, "one entry for each row"),
        ("label", {}, "one entry for each row"),
        (np.zeros((20, 2, 2)), {}, "one entry for each row"),
        ([[1], [1, 2]], {}, "different lengths"),
        (np.eye(20), {"regression": False}, "argmax"),
        (["a", "b"] * 50, {"regression": True}, "Row 0.*not a finite number"),
        (np.eye(2)[CLASSES], {}, "argmax.*regression=True"),
        (np.float32(CLASSES)[:, None], {}, "one entry for each row.*regression=True"),
        ([1.1, 1.2, 2.1, 2.2] * 25, {}, "codes of classes"),
        (list(range(1950, 2000)) * 4, {}, "50 different whole numbers"),
        (["yes", "yes ", "no"] * 30, {}, "merge_labels=True"),
        ([0, 1, -100] * 30, {}, "out of every array.*keep_placeholders=True"),
        ([0.5, 1.25, -999] * 30, {}, "keep_placeholders=True"),
        ([1] * 100, {}, "one class"),
    ],
)
def test_mistakes(labels, options, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        array_targets_of(labels, **options)
