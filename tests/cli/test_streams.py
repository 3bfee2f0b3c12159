"""Whatever happens to stdout and stderr, the work is saved and there is no traceback."""

import io
import os
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

import layerprobe as lp
from tests.internals import main, progress

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
SWEEP = [
    "sweep",
    FORMAT_1 / "model",
    FORMAT_1 / "words.jsonl",
    "--label",
    "read",
    "--limit",
    60,
    "--l2",
    1,
    "--folds",
    1,
]

pytestmark = pytest.mark.usefixtures("quick_reports")


def status_of(*arguments, stdout, stderr):
    with redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as stopped:
        main(list(map(str, arguments)))
    return stopped.value.code or 0


def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    return os.fdopen(writing, "w")


def test_a_closed_pipe_costs_no_run(tmp_path):
    with closed_pipe() as pipe:  # closing flushes it, as Python does on exit
        assert status_of(*SWEEP, "--out", tmp_path / "run", stdout=pipe, stderr=pipe) == 0
    assert lp.load(tmp_path / "run").result.layers
    assert status_of("report", tmp_path / "run", "--json", stdout=None, stderr=None) == 0


def test_a_lost_terminal_stops_no_work_in_python(monkeypatch):
    class Lost(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            raise OSError(5, "Input/output error")

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Lost())
    with progress("Fitting", 1) as advance:
        advance(1)
        advanced = True
    assert advanced


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "latin-1"])
def test_a_narrow_encoding_shows_everything_it_can(encoding, tmp_path):
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), encoding) for _ in range(2))
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "a→b 日本")
    assert status_of("report", run, stdout=stdout, stderr=stderr) == 0
    assert status_of("sweep", "--help", stdout=stdout, stderr=stderr) == 0
    assert rb"a->b \u65e5\u672c" in stdout.buffer.getvalue()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_output_to_a_full_disk_is_an_error(options, tmp_path):
    run, errors = shutil.copytree(FORMAT_1 / "run", tmp_path / "run"), io.StringIO()
    with Path("/dev/full").open("w") as full:
        status = status_of("report", run, *options, stdout=full, stderr=errors)
    assert status == 2 and "Cannot write the output: No space left" in errors.getvalue()
