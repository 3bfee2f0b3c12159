"""Time and memory of fitting as rows, width and classes grow. Each case runs in a process of its own."""

import argparse
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import L2, print_processor, require, timed
from layerprobe.probes.design import Design
from layerprobe.probes.linear import LinearProbe
from layerprobe.probes.probe import Training
from layerprobe.site import Site
from layerprobe.states.stored import Shards, StoredFeatures

SHARD_ROWS = 12_500
GB = 10**9
CASES = [  # rows, width, classes, heads, memory budget
    (25_000, 768, 17, 4, GB),
    (250_000, 768, 17, 4, GB),
    (250_000, 768, 17, 4, GB // 10),
    (2_000_000, 768, 17, 4, GB),
    (25_000, 4096, 17, 4, GB),
    (25_000, 768, 1000, 1, GB),
]


def fit(rows, width, classes, heads, memory):
    """Seconds, peak resident bytes, steps and the task's weights, for noisy class means in the store's format."""
    torch.manual_seed(0)
    labels, means = torch.randint(classes, (heads, rows)), torch.randn(heads, classes, width) / width**0.5
    with tempfile.TemporaryDirectory() as folder:
        shards = Shards(Path(folder), (SHARD_ROWS,) * (rows // SHARD_ROWS), {Site(0): width}, "float32")
        for shard, some in enumerate(labels.split(SHARD_ROWS, dim=1)):
            states = torch.randn(SHARD_ROWS, width)
            for head in range(heads):
                states += 2 * means[head, some[head]]
            shards.write(shard, Site(0), states)
        del states
        features = StoredFeatures(shards, Site(0))
        seconds, probes = timed(
            lambda: LinearProbe(L2).fit(
                Training(Design(features, np.arange(rows), memory=memory), labels, classes)
            )
        )
    assert all(probe.converged for probe in probes)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return seconds, peak, max(probe.steps for probe in probes), probes[0].maps[0][0].numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most-rows", type=int, default=2_000_000, help="leave out larger cases")
    most_rows = parser.parse_args().most_rows
    print_processor()
    weights = {}
    for case in (case for case in CASES if case[0] <= most_rows):
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
            seconds, peak, steps, found = process.submit(fit, *case).result()
        rows, width, classes, heads, memory = case
        print(
            f"{rows:>9,} rows x {width:,}, {heads} x {classes:,} classes, budget {memory / GB:g} GB: {seconds:.1f} s "
            f"({seconds / rows * 1e6:.0f} us a row, {steps} steps), peak {peak / GB:.2f} GB",
            flush=True,
        )
        if case[:4] in weights:
            require(np.array_equal(weights[case[:4]], found), "streamed and resident weights are identical")
        weights[case[:4]] = found


if __name__ == "__main__":
    main()
