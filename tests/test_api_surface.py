"""What an editor, a type checker and `help` can tell of the Python API."""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

import numpy as np
import pytest
import typer
from pydantic import Field

import layerprobe as lp
from scripts.options.functions import SETTINGS
from tests.internals import Settings, SweepSettings, flags_of
from tests.surface import PROMISED

ROOT = Path(__file__).parents[1]
FUNCTIONS = [name for name in SETTINGS if name in lp.__all__]

# Each line that mypy must refuse ends in a word of its message.
SCRIPT = """
from pathlib import Path

import layerprobe as lp


class Estimator: ...


corpus: lp.Corpus = lp.read(Path("a.csv"), text=["premise", "hypothesis"], test=Path("b.csv"), header=False)
run = lp.sweep("gpt2", corpus, label="upos", layers="0,6", where={"upos": "NOUN", "ok": True}, l2=0.1)
for pool in ["mean", "last"]:
    lp.sweep(Path("model"), "a.csv", label=2, layers=range(3), pool=pool, probe=Estimator(), memory="2GB")
lp.sweep((object(), object()), [], layers=[0, 6], where=["a=b"], by="pieces", hidden=(8, 8), l2="auto")
states: lp.States = lp.extract("gpt2", corpus, layers=6, store_dtype="float16")
lp.sweep_arrays(states, [0, 1], groups=[1, 2], controls=1).save(Path("run"), overwrite=True)
lp.steer(lp.erase("run", layers=2, scrub=True), source=0, target="b", doses=[-1, 0.5], readout=[" is", " are"])
best: lp.Estimate = lp.evaluate(run, "b.csv", name="b", limit=10).result.at(6).score
failures: dict[str, str] = lp.study("study.toml", out="out").failures
print(lp.study("study.toml", "out", dry_run=True)[0].bytes, lp.compare([run, "run", Path("b")]).differences)
lp.sweeep("gpt2", corpus)  # sweeep
lp.sweep("gpt2", corpus, labell="upos")  # labell
lp.sweep("gpt2", corpus, max_steps="many")  # No overload
lp.sweep_arrays(states, [0, 1], max_steps="many")  # max_steps
lp.extract("gpt2", corpus, controls=3)  # controls
lp.erase(run, scrubb=True)  # scrubb
run.probe(6).predikt("text")  # predikt
"""


def test_mypy_catches_slips_and_accepts_what_users_pass(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    # With no site packages, the libraries' own types are not read, which takes minutes.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    printed = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "--cache-dir", os.devnull, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(Path(lp.__file__).parents[1])},
        capture_output=True,
        text=True,
    ).stdout
    found = re.findall(r"script.py:(\d+): error: (.*)", printed)
    errors = {int(line): message for line, message in reversed(found)}  # each line's first
    slips = {number: line.split("# ")[1] for number, line in enumerate(SCRIPT.split("\n"), 1) if "# " in line}
    assert set(errors) == set(slips), printed
    assert all(word in errors[number] for number, word in slips.items())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_option_is_typed_once_and_listed_by_help(name):
    function, options = getattr(lp, name), SETTINGS[name].options()
    parameters = inspect.signature(function).parameters
    explicit = {keyword: parameters[keyword].default for keyword in options if keyword in parameters}
    (typed,) = get_args(get_type_hints(function)["options"])
    assert sorted([*explicit, *get_type_hints(typed)]) == sorted(options), "Run `make options`."
    assert explicit == {key: None if options[key].is_required() else options[key].default for key in explicit}
    listed = " ".join(inspect.getdoc(function).split())
    for keyword, field in options.items():
        assert re.search(rf" {keyword}\b[^:]*: {re.escape(field.description.split()[0])}", listed), keyword


def public_callables():
    """Every exported function, and each method of an exported class that a release's docs or today's show."""
    manual = "".join(
        page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    )
    promised = json.loads(PROMISED.read_text(encoding="utf-8"))
    for name in lp.__all__:
        exported = getattr(lp, name)
        if inspect.isfunction(exported):
            yield name, exported
            continue
        for member, method in inspect.getmembers(exported, inspect.isroutine):
            is_ours = (getattr(method, "__module__", None) or "").startswith("layerprobe")
            is_shown = (
                f"member {name}.{member}" in promised or f".{member}(" in manual or member == "__call__"
            )
            if is_ours and is_shown and member != "__init__":  # a guide calls that of a torch module
                yield f"{name}.{member}", method


def test_every_public_docstring_explains_each_argument():
    unexplained, callables = {}, dict(public_callables())
    for name, function in callables.items():
        entries = re.findall(
            r"^    (\w+(?:, \w+)*)(?:[= ].*?)?: \S", inspect.getdoc(function) or "", re.MULTILINE
        )
        explained = {"self", *", ".join(entries).split(", ")}
        parameters = inspect.signature(function).parameters.values()
        if missing := [p.name for p in parameters if p.kind is not p.VAR_KEYWORD and p.name not in explained]:
            unexplained[name] = missing
    assert {"erase", "Run.probe", "Probe.predict", "Eraser.applied"} <= callables.keys()
    assert unexplained == {}


def test_a_keyword_left_at_its_default_is_not_given():
    settings = SweepSettings.of_call({"l2": 0.1}, seed=0, label=None, where=(), layers=np.arange(2), limit=5)
    assert settings.model_fields_set == {"l2", "layers", "limit"}


def test_whatever_is_returned_is_exported():
    exported = [getattr(lp, name) for name in lp.__all__]
    functions = [*filter(inspect.isfunction, exported), lp.Probe.predict, lp.Result.at, lp.Run.result.fget]

    def classes(annotation):
        return [annotation, *(inner for part in get_args(annotation) for inner in classes(part))]

    returned = {kind for function in functions for kind in classes(get_type_hints(function)["return"])}
    ours = {kind for kind in returned if inspect.isclass(kind) and kind.__module__.startswith("layerprobe")}
    assert lp.Comparison in ours and ours <= set(exported)


def test_help_puts_the_common_options_first(cli):
    printed = cli("sweep", "--help")[1]
    order = [
        "Common options",
        "--label",
        "--layers",
        "Reading the data",
        "--delimiter",
        "Probes and evidence",
    ]
    assert sorted(order, key=printed.index) == order


def test_a_field_may_name_its_own_values_and_a_value_may_begin_with_a_dash():
    class Some(Settings):
        probe: Annotated[Any, "metavar:linear|mlp|..."] = Field("linear", description="The probe.")
        offsets: str = Field("0", description="The offsets.")

    app, given = typer.Typer(add_completion=False), {}

    @app.command()
    @flags_of(Some)
    def command(**options):
        given.update(options)

    app(["--offsets", "-3..1", "--probe", "my.Probe(C=1)"], standalone_mode=False)
    assert given == {"offsets": "-3..1", "probe": "my.Probe(C=1)"}
    assert "linear|mlp|..." in [option.metavar for option in typer.main.get_command(app).params]
