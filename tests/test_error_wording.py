"""Python callers read keywords, the command line reads flags, and nobody is advised what they cannot do."""

import ast
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import typer

import layerprobe as lp
from tests.internals import SweepSettings, app, command_caller, keyword_caller

SOURCE = Path(lp.__file__).parent
FLAG = r"(?<![\w-])--[a-z][a-z0-9-]*"
COMMANDS = {name: command_caller(name) for name in typer.main.get_command(app).commands}
ONLY_IN_PYTHON = {"--labels"}
IN_PYTHON = keyword_caller(SweepSettings)


def messages():
    """Each string in the source that names a flag, with its placeholders filled in."""
    for path in SOURCE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}  # docstrings
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func).startswith(("typer.", "re.")):
                skipped |= set(ast.walk(node))
            if isinstance(node, ast.FunctionDef) and "sys.executable" in ast.unparse(node):
                skipped |= set(ast.walk(node))  # another program's flags
            if isinstance(node, ast.JoinedStr | ast.Constant) and node not in skipped:
                parts = getattr(node, "values", [node])
                skipped |= set(parts)
                text = "".join(str(part.value) if isinstance(part, ast.Constant) else "X" for part in parts)
                if re.search(FLAG, text):
                    yield path.relative_to(SOURCE), text


MESSAGES = list(messages())


def test_every_flag_that_a_message_names_exists():
    known = ONLY_IN_PYTHON.union(["--help"], *(caller.spellings for caller in COMMANDS.values()))
    assert len(MESSAGES) > 300
    assert [(path, text) for path, text in MESSAGES if not set(re.findall(FLAG, text)) <= known] == []


def test_a_flag_is_marked_unless_its_sentence_names_a_command_that_takes_it():
    unmarked = []
    for path, text in MESSAGES:
        if path.parts[0] in ("cli", "report") or " " not in text:  # these know what they speak of
            continue
        for sentence in re.split(r"(?<=[.?]) ", re.sub(r"`--[^`]*`", "", text)):
            named = [caller for name, caller in COMMANDS.items() if name in sentence.lower()]
            if any(all(flag not in one.spellings for one in named) for flag in re.findall(FLAG, sentence)):
                unmarked.append((path, sentence))
    assert unmarked == []


@pytest.mark.parametrize("command", COMMANDS)
def test_no_message_advises_a_flag_that_the_command_lacks(command):
    caller = COMMANDS[command]
    for _, text in MESSAGES:
        kept = set(re.findall(FLAG, re.sub(r"`--[^`]*`", "", text)))  # those of a command that is named
        assert set(re.findall(FLAG, caller.worded(text))) <= {*caller.spellings, *kept}, text


def test_advice_that_cannot_be_followed_is_left_out_and_the_cause_stays():
    message = "No room for `--store-dtype float32`. Ask for fewer `--layers`. Or use `--limit`."
    assert COMMANDS["sweep"].worded(message) == message.replace("`", "")
    assert COMMANDS["predict"].worded(message) == "No room for store-dtype float32. Or use --limit."


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Raise `--max-steps` or `--l2`.", "Raise `max_steps` or `l2`."),
        ("Add `--probe mlp` (`--rank` limits it).", 'Add `probe="mlp"` (`rank` limits it).'),
        ("Give `--header` or `--no-header`.", "Give `header=True` or `header=False`."),
        (
            "The run's `--l2 0.1`, the model's `--decimal ','`.",
            "The run's `l2=0.1`, the model's `decimal=','`.",
        ),
        ("Add `--where upos=NOUN`, or `--split none`.", 'Add `where="upos=NOUN"`, or `split="none"`.'),
        ("/data/a.csv: `--text` takes one column.", "/data/a.csv: `text` takes one column."),
        ("Such as `--label` says, or `--pool` first.", "Such as `label` says, or `pool` first."),
    ],
)
def test_flags_become_keywords(written, read):
    error = lp.LayerprobeError(written)
    error.caller = IN_PYTHON
    assert str(pickle.loads(pickle.dumps(error))) == read


@pytest.mark.parametrize(
    "message",
    [
        "There is no class 'use `--seed` here', nor \"it's --seed. Or `--none`\".",
        "No such file: /data/--seed/a.csv, --seed.csv, a--seed or /data/--seed.",
        "Cannot read /data/try --seed or old --seed 3/a.csv or my --seed run.csv.",
        "Run `layerprobe report RUN --out FOLDER`, or pip install --upgrade layerprobe -- soon.",
        "It has: text, --seed, a --limit b.",
    ],
)
def test_the_users_text_and_commands_stay(message):
    assert IN_PYTHON.worded(message) == COMMANDS["report"].worded(message) == message


def test_one_mistake_is_worded_for_each_caller(cli, tmp_path):
    errors = cli("sweep", "gpt2", "sample:", "--max-steps", "0", "--out", tmp_path / "run", "--folds", 1)[2]
    assert "Bad value '0' for --max-steps:" in errors
    with pytest.raises(lp.LayerprobeError, match="Bad value 0 for `max_steps`:"):
        lp.sweep("gpt2", "sample:", max_steps=0, folds=1)
    with pytest.raises(lp.LayerprobeError, match="Bad value '--seed' for `layers`:"):
        lp.sweep("gpt2", "sample:", layers="--seed", folds=1)


def test_arrays_have_keywords_of_their_own():
    with pytest.raises(lp.LayerprobeError) as refusal:
        lp.sweep_arrays({0: np.eye(2)}, [0, 1], folds=1)
    worded = refusal.value.caller.worded("Check `--label`, `--group` and `--control-key`.")
    assert worded == "Check `labels`, `groups` and `keys`."
