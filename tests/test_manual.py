"""The manual's examples run, and show what their text says."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from scripts.options import generated
from tests.internals import MinimalPairSettings, ReadingLog, read_pairs, read_study
from tests.surface import surface

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)


def run_all(sources):
    names = {}
    for source in sources:
        exec(source, names)
    return names


@pytest.mark.checkpoint
@pytest.mark.slow
def test_the_python_examples_of_the_readme_and_the_api_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_all(blocks("README.md", "python"))["run"].result
    assert (
        result.verdict.level == "selective"
        and result.erasure
        and (tmp_path / "runs/sample/report.html").exists()
    )
    assert run_all(blocks("docs/commands.md", "python"))["run"].result.at(6).selectivity.above_zero


@pytest.mark.checkpoint
@pytest.mark.slow
def test_the_tutorial_shows_what_it_says():
    """One test, since each worker would run the notebook again for a shared fixture."""
    cells = json.loads((ROOT / "docs/tutorial.ipynb").read_text())["cells"]
    tutorial = run_all("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert_controls_and_shortcuts(tutorial)
    assert_two_decodable_properties_of_which_one_is_used(tutorial)
    assert_number_moving_from_the_subject_to_the_last_word(tutorial)


def assert_controls_and_shortcuts(tutorial):
    assert tutorial["task"] > 0.9 > tutorial["control"] > 0.5 > 0.2 > tutorial["broken"]
    peaks = tutorial["run"].result.peaks
    assert peaks.selectivity.layer == 12 > peaks.score.layer
    marked, stripped = tutorial["results"].values()
    assert marked.at(0).score.value > 0.95 > 0.7 > stripped.at(0).score.value
    assert stripped.at(6).score.low > 0.5  # reliably above chance


def assert_two_decodable_properties_of_which_one_is_used(tutorial):
    plural, early = (tutorial["runs"][name].result for name in ("plural", "early"))
    assert min(plural.at(3).score.value, early.at(3).score.value) > 0.9
    assert (plural.verdict.causal, early.verdict.causal) == ("used", "no_effect_found")
    (used,), (idle,) = plural.erasure, early.erasure
    margin = used.base_margin.value
    assert used.swap_increase.low > margin / 3 and used.swap_accuracy_change.high < 0
    assert idle.swap_increase.high < margin / 20
    assert idle.surviving_share < 0.5  # or the lack of an effect would be the eraser's fault


def assert_number_moving_from_the_subject_to_the_last_word(tutorial):
    subject, last = tutorial["moved"]["subject"], tutorial["moved"]["last word"]
    assert min(subject[0], subject[3]) > 0.8 and max(last[0], last[3]) < 0.1
    assert last[9] > subject[9] and (subject[12], last[12]) == (0, 1)


def test_the_study_files_are_valid(tmp_path):
    (tmp_path / "study.toml").write_text(blocks("docs/studies.md", "toml")[0])
    assert len(read_study(tmp_path / "study.toml")) == 36
    cells = read_study(ROOT / "examples/study.toml")
    files, log = [options["on"] for cell in cells for options in cell.erase if "on" in options], ReadingLog()
    counts = [len(read_pairs(file, MinimalPairSettings(), log)[1]) for file in files]
    assert len(cells) == 6 and counts == [40] * 4 and not log.warnings and not log.notes


def test_what_is_generated_from_the_settings_is_not_stale():
    stale = [path.name for path, text in generated().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run `make options`."


def test_every_flag_is_documented():
    page = (ROOT / "docs/commands.md").read_text()
    flags = {flag for name in surface() for flag in re.findall(r"^layerprobe.* (--[\w-]+)$", name)}
    assert "--dev" in flags and flags - set(re.findall(r"--[\w-]+", page)) == set()


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    files = [
        path for path in (ROOT / "src/layerprobe").rglob("*") if path.is_file() and path.suffix != ".pyc"
    ]
    assert {path.relative_to(ROOT / "src").as_posix() for path in files} | {"layerprobe/py.typed"} <= packed
