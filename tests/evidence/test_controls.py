import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerprobe as lp

LABELS = ["NOUN"] * 6 + ["VERB"] * 3 + ["ADJ"]


@given(keys=st.lists(st.text(max_size=4), min_size=2, max_size=40), order=st.randoms())
def test_a_types_label_ignores_split_and_row_order(keys, order):
    table = dict(zip(keys, lp.control_labels(keys, LABELS), strict=True))
    some, labels = order.sample(keys, len(keys) // 2), order.sample(LABELS, len(LABELS))
    assert lp.control_labels(some, labels).tolist() == [table[key] for key in some]


def test_another_process_gets_the_same_table():
    keys = [f"word{number}" for number in range(50)]
    script = (
        "import json, numpy; from layerprobe import control_labels\n"
        f"print(json.dumps(control_labels(numpy.array({keys}), numpy.array({LABELS}), seed=7).tolist()))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "123"}
    )
    assert json.loads(printed) == lp.control_labels(keys, LABELS, seed=7).tolist()


def test_labels_follow_the_training_distribution_or_a_uniform_one():
    keys = np.arange(20_000)
    for uniform, expected in ((False, [0.1, 0.6, 0.3]), (True, [1 / 3] * 3)):
        _, counts = np.unique(lp.control_labels(keys, LABELS, uniform=uniform), return_counts=True)
        assert counts / len(keys) == pytest.approx(expected, abs=0.015)
    agreement = lp.control_labels(keys, LABELS, seed=0) == lp.control_labels(keys, LABELS, seed=1)
    assert agreement.mean() == pytest.approx(0.1**2 + 0.6**2 + 0.3**2, abs=0.015)
