"""Clocks, scratch stores and the lines that benchmarks print."""

import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

import layerprobe as lp

DATA = Path(os.environ.get("LAYERPROBE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
EWT = DATA / "ud-english-ewt"
SMALL_TRAIN, SMALL_TEST = EWT / "en_ewt-ud-dev.conllu", EWT / "en_ewt-ud-test.conllu"
GPT2 = os.environ.get("LAYERPROBE_BENCH_MODEL", "gpt2")  # a smaller one tries a benchmark out quickly
L2 = 0.01
DEV_SENTENCES = 100


def print_processor():
    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", described, re.MULTILINE))
    name = fields.pop("model name", platform.processor())
    facts = [f"{key} {value}" for key, value in fields.items()]
    facts.append(torch.backends.cpu.get_cpu_capability())
    facts += ["bfloat16"] if "bf16" in described else []
    print(
        f"{name} ({', '.join(facts)}), {torch.get_num_threads()} threads, torch {torch.__version__}",
        flush=True,
    )


def timed(function, *arguments, **options):
    """The seconds that a call took, and what it returned."""
    started = time.perf_counter()
    answer = function(*arguments, **options)
    return time.perf_counter() - started, answer


def command(*arguments, environment=None):
    """The seconds that a layerprobe command took in a process of its own, and its stderr."""
    line = [sys.executable, "-m", "layerprobe", *map(str, arguments)]
    seconds, finished = timed(
        subprocess.run, line, capture_output=True, text=True, env=os.environ | (environment or {})
    )
    if finished.returncode:
        sys.exit(finished.stderr)
    return seconds, finished.stderr


@contextmanager
def cold_store():
    """A scratch folder, which is also the store until the block ends."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, LAYERPROBE_CACHE=folder):
        yield Path(folder)


def small_dev(scratch):
    """Writes the dev file. The peers have no dev set, so ours is small."""
    sentences = (EWT / "en_ewt-ud-train.conllu").read_text().split("\n\n")
    (scratch / "dev.conllu").write_text("\n\n".join(sentences[::125][:DEV_SENTENCES]) + "\n\n")
    return scratch / "dev.conllu"


def small_corpus(scratch):
    return lp.read(SMALL_TRAIN, dev=small_dev(scratch), test=SMALL_TEST)


def small_sweep(scratch, *flags, environment=None):
    """The seconds, stderr and result of the whole command."""
    data, run = (SMALL_TRAIN, "--dev", small_dev(scratch), "--test", SMALL_TEST), scratch / "run"
    arguments = ("sweep", GPT2, *data, "--device", "cpu", "--out", run, "--overwrite", *flags)
    return *command(*arguments, environment=environment), lp.load(run).result


def print_ratio(work, ours, theirs):
    """Both are lists of seconds, measured in turn."""
    ratios = [peer / own for own, peer in zip(ours, theirs, strict=True)]
    print(
        f"{work}: {median(ratios):.2f}x (ours {median(ours):.3g} s, peer {median(theirs):.3g} s; "
        f"{len(ratios)} pairs, {min(ratios):.2f}x to {max(ratios):.2f}x)",
        flush=True,
    )


def require(holds, claim):
    print(f"  {'agrees' if holds else 'DISAGREES'}: {claim}", flush=True)
    if not holds:
        sys.exit(1)
