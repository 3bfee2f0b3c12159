import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

gc.set_threshold(
    100_000
)  # as the command line does: every full collection walks all of torch and transformers

REAL_DATA = Path(os.environ.get("LAYERPROBE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A worker dies if its report is not UTF-8, as when a test logs a file name that is not."""
    report = yield
    report.sections = [(name, text.encode(errors="replace").decode()) for name, text in report.sections]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Drawing takes most of the time of a save, so only the report's tests and those marked `figures` do it."""
    with pytest.MonkeyPatch.context() as patch:
        if item.path.parent.name != "report" and not item.get_closest_marker("figures"):
            patch.setattr("layerprobe.report.kit.drawing.pictures", lambda *_: {})
        return (yield)


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which are not part of the repository."""
    if not REAL_DATA.is_dir():
        pytest.skip(f"needs the public data sets in {REAL_DATA} (see docs/development.md)")
    return REAL_DATA


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Tests never touch the user's store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAYERPROBE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERPROBE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    """The folder of a random GPT-2 with its language-model head."""
    from tests import tiny

    return tiny.saved(tiny.model("gpt2", head="CausalLM"), tmp_path_factory.mktemp("models") / "tiny-gpt2")


@pytest.fixture(scope="session")
def few_sentences():
    import layerprobe as lp

    return lp.read("sample:", limit=24)


@pytest.fixture(scope="session")
def few_trees(tmp_path_factory):
    """A treebank in which each word hangs from the one at half its position."""
    line = "{0}\tw{1}\t_\tX\t_\t_\t{2}\tdep\t_\t_\n"
    sentences = ["".join(line.format(k, n * k % 37, k // 2) for k in range(1, 6)) for n in range(30)]
    path = tmp_path_factory.mktemp("trees") / "trees.conllu"
    path.write_text("\n".join(sentences) + "\n")
    return path


@pytest.fixture
def quick_reports(monkeypatch):
    """A stand-in page and figure name the run that they were drawn for."""

    def write_report(result, folder):
        (folder / "figures").mkdir()
        for name in ("report.html", "figures/overview.svg"):
            (folder / name).write_text(f"{result.verdict.text} {result.notes}", errors="replace")

    monkeypatch.setattr("layerprobe.run.folder.write_report", write_report)
    monkeypatch.setattr("layerprobe.questions.grid.comparing.write_comparison", lambda *_: None)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status, stdout and stderr."""
    from tests.internals import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return stopped.value.code or 0, captured.out, captured.err

    return run
