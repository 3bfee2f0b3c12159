"""The default sweep of small EWT with gpt2, beside the same command at an earlier commit."""

import argparse
import compileall
import subprocess
import tempfile
from pathlib import Path

from benchmarks.timing import print_processor, print_ratio, require, small_sweep

RELEASE = "ffcc689"  # 0.2.0


def source_at(commit, folder):
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "src"


def sweep_in(folder, source):
    """Its seconds and its result. The store is in `folder` too, so only the first call is cold."""
    folder.mkdir(exist_ok=True)
    environment = {"LAYERPROBE_CACHE": str(folder / "store"), "PYTHONPATH": str(source)}
    seconds, _, result = small_sweep(folder, "--label", "upos", environment=environment)
    return seconds, result


def compare(work, rounds):
    print_ratio(work, *([pair[side][0] for pair in rounds] for side in (0, 1)))


def require_same_answers(ours, theirs):
    gap = max(
        abs(getattr(own, name).value - getattr(other, name).value)
        for own, other in zip(ours.layers, theirs.layers, strict=True)
        for name in ("score", "control")
    )
    require(ours.method.l2 == theirs.method.l2, f"both chose l2 = {ours.method.l2}")
    require(gap < 0.002, f"every layer's accuracy and control are within {gap:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="repeats on a warm store, at least 1")
    parser.add_argument("--cold-rounds", type=int, default=1, help="repeats on an empty one, at least 1")
    parser.add_argument("--commit", default=RELEASE, help="the peer")
    options = parser.parse_args()
    print_processor()
    cold = []
    for number in range(1, options.cold_rounds + 1):
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            sides = [
                (scratch / "ours", Path(__file__).parents[1] / "src"),
                (scratch / "theirs", source_at(options.commit, scratch)),
            ]
            for _, source in sides:
                compileall.compile_dir(source, quiet=1)  # as installing would
            cold.append([sweep_in(*side) for side in sides])
            if number == options.cold_rounds:
                compare(f"A cold sweep, against {options.commit}", cold)
                warm = [[sweep_in(*side) for side in sides] for _ in range(options.rounds)]
                compare(f"A warm sweep, against {options.commit}", warm)
    require_same_answers(*(result for _, result in cold[-1]))


if __name__ == "__main__":
    main()
