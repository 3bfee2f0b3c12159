"""Python callers read keywords, the command line reads flags, and the user's own text is never changed."""

import pickle

import numpy as np
import pytest

import layerprobe as lp
from layerprobe.errors import listing


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Raise --max-steps or --l2.", "Raise `max_steps` or `l2`."),
        ("Add --probe mlp (--rank limits it).", 'Add `probe="mlp"` (`rank` limits it).'),
        ("Give --header or --no-header.", "Give `header=True` or `header=False`."),
        ("The run's --l2 0.1, the model's --decimal ','.", "The run's `l2=0.1`, the model's `decimal=','`."),
        ("Add --where upos=NOUN, or --split none.", 'Add `where="upos=NOUN"`, or `split="none"`.'),
        (
            "Name one, such as --text reply; or --contrast A,B.",
            'Name one, such as `text="reply"`; or `contrast="A,B"`.',
        ),
        ("/data/a.csv: --text takes one column.", "/data/a.csv: `text` takes one column."),
    ],
)
def test_flags_become_keywords(written, read):
    assert str(pickle.loads(pickle.dumps(lp.LayerprobeError(written)))) == read


@pytest.mark.parametrize(
    "message",
    [
        "There is no class 'use --seed here', nor \"it's --seed\".",
        "No such file: /data/--seed/a.csv, --seed.csv, a--seed or /data/--seed.",
        "Cannot read /data/try --seed or old --seed 3/a.csv or my --seed run.csv.",
        "Run `layerprobe report RUN --out FOLDER`, or pip install --upgrade layerprobe -- soon.",
        f"It has: {listing(['text', '--seed', 'a --limit b'])}.",
    ],
)
def test_the_users_text_and_commands_stay(message):
    assert str(lp.LayerprobeError(message)) == message


def test_one_mistake_is_worded_for_each_caller(cli, tmp_path):
    errors = cli("sweep", "gpt2", "sample:", "--max-steps", "0", "--out", tmp_path / "run")[2]
    assert "Bad value '0' for --max-steps:" in errors
    with pytest.raises(lp.LayerprobeError, match="Bad value 0 for `max_steps`:"):
        lp.sweep("gpt2", "sample:", max_steps=0)
    with pytest.raises(lp.LayerprobeError, match="Bad value '--seed' for `layers`:"):
        lp.sweep("gpt2", "sample:", layers="--seed")


def test_arrays_have_keywords_of_their_own(monkeypatch):
    def refuse(*_):
        raise lp.LayerprobeError("Check --label, --group and --control-key.")

    monkeypatch.setattr("layerprobe.studies.sweep.arrays.sweep_arrays", refuse)
    with pytest.raises(lp.LayerprobeError, match="Check `labels`, `groups` and `keys`"):
        lp.sweep_arrays({0: np.eye(2)}, [0, 1])
