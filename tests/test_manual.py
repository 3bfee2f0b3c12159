"""The manual's examples run, and show what their text says."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from layerprobe.grid.study_file import read_study
from scripts.options import generated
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
def test_the_tutorial():
    cells = json.loads((ROOT / "docs/tutorial.ipynb").read_text())["cells"]
    names = run_all("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert names["task"] > 0.9 > names["control"] > 0.5 > 0.2 > names["broken"]
    assert names["run"].result.peaks.selectivity.layer == 12 > names["run"].result.peaks.score.layer
    marked, stripped = names["results"].values()
    assert marked.at(0).score.value > 0.95 > 0.7 > stripped.at(0).score.value
    assert stripped.at(6).score.low > 0.5  # reliably above chance


def test_the_study_files_are_valid(tmp_path):
    (tmp_path / "study.toml").write_text(blocks("docs/studies.md", "toml")[0])
    assert len(read_study(tmp_path / "study.toml")) == 36
    assert len(read_study(ROOT / "examples/study.toml")) == 6


def test_what_is_generated_from_the_settings_is_not_stale():
    stale = [path.name for path, text in generated().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run `make options`."


def test_every_flag_is_documented():
    page = (ROOT / "docs/commands.md").read_text()
    flags = {flag for name in surface() for flag in re.findall(r"^layerprobe.* (--[\w-]+)$", name)}
    assert "--dev" in flags and flags - set(re.findall(r"--[\w-]+", page)) == set()


def test_every_link_leads_somewhere():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        links = re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text())
        assert [link for link in links if not (path.parent / link).exists()] == [], path.name


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    files = [
        path for path in (ROOT / "src/layerprobe").rglob("*") if path.is_file() and path.suffix != ".pyc"
    ]
    assert {path.relative_to(ROOT / "src").as_posix() for path in files} | {"layerprobe/py.typed"} <= packed
