"""Clocks, scratch stores and the lines that benchmarks print."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import layerprobe as lp

DATA = Path(os.environ.get("LAYERPROBE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
EWT = DATA / "ud-english-ewt"
SMALL_TRAIN, SMALL_TEST = EWT / "en_ewt-ud-dev.conllu", EWT / "en_ewt-ud-test.conllu"
L2 = 0.01
DEV_SENTENCES = 100


def timed(function, *arguments, **options):
    """The seconds that a call took, and what it returned."""
    started = time.perf_counter()
    answer = function(*arguments, **options)
    return time.perf_counter() - started, answer


def command(*arguments):
    """The seconds that a layerprobe command took in a process of its own, and its stderr."""
    line = [sys.executable, "-m", "layerprobe", *map(str, arguments)]
    seconds, finished = timed(subprocess.run, line, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    return seconds, finished.stderr


@contextmanager
def cold_store():
    """A scratch folder, which is also the store until the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LAYERPROBE_CACHE"] = folder
        try:
            yield Path(folder)
        finally:
            del os.environ["LAYERPROBE_CACHE"]


def small_sweep(scratch, *flags):
    """The seconds, stderr and result of the whole command. The peers have no dev set, so ours is small."""
    dev, run = scratch / "dev.conllu", scratch / "run"
    sentences = (EWT / "en_ewt-ud-train.conllu").read_text().split("\n\n")
    dev.write_text("\n\n".join(sentences[::125][:DEV_SENTENCES]) + "\n\n")
    data = (SMALL_TRAIN, "--dev", dev, "--test", SMALL_TEST)
    seconds, said = command("sweep", "gpt2", *data, "--device", "cpu", "--out", run, "--overwrite", *flags)
    return seconds, said, lp.load(run).result


def print_ratio(work, ours, theirs):
    """Both are lists of seconds, measured in turn."""
    ratios = [peer / own for own, peer in zip(ours, theirs, strict=True)]
    print(
        f"{work}: {median(ratios):.2f}x (ours {median(ours):.1f} s, peer {median(theirs):.1f} s; "
        f"{len(ratios)} pairs, {min(ratios):.2f}x to {max(ratios):.2f}x)",
        flush=True,
    )


def require(holds, claim):
    print(f"  {'agrees' if holds else 'DISAGREES'}: {claim}", flush=True)
    if not holds:
        sys.exit(1)
