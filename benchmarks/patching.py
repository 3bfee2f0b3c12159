"""The whole patching map of gpt2, 13 layers by 5 regions on 200 pairs, and what its shortcuts save."""

import tempfile
from pathlib import Path
from unittest.mock import patch as replaced

import numpy as np

import layerprobe as lp
from benchmarks.timing import DATA, command, print_ratio, require, timed
from layerprobe.questions.patch.passes import Shortcuts

SUITE = DATA / "syntaxgym/number_prep.json"
SUBJECT, LAST_WORD = 1, 4
MOST_SECONDS = 180


def whole_map():
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder) / "run"
        seconds, _ = command("patch", "gpt2", SUITE, "--device", "cpu", "--out", run)
        result = lp.load(run).result
    summary = result.patch_summary
    print(f"The map of gpt2 on {summary.pairs} pairs, with its report: {seconds:.1f} s", flush=True)
    require(summary.pairs == 200 and len(result.patching) == 2 * 13 * 5, "it is the whole map")
    route = [stage.position for stage in summary.route]
    require(route == [SUBJECT, LAST_WORD], "number passes from the subject to the last word")
    require(seconds < MOST_SECONDS, f"it takes under {MOST_SECONDS} s")


def shortcuts():
    """Both times include loading the model."""

    def effects():
        return [cell.effect.value for cell in lp.patch("gpt2", SUITE, limit=19, device="cpu").result.patching]

    ours, fast = timed(effects)
    with replaced("layerprobe.questions.patch.patch.proved_shortcuts", return_value=Shortcuts()):
        theirs, plain = timed(effects)
    print_ratio("The map on 19 pairs, against a whole pass for each swap", [ours], [theirs])
    require(np.allclose(fast, plain, atol=1e-3), "the effects are the same")


if __name__ == "__main__":
    whole_map()
    shortcuts()
