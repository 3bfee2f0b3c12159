"""Few rows and many features: what ten times the width costs each kind of probe."""

import argparse

import numpy as np
import torch

from benchmarks.timing import L2, print_processor, print_ratio, timed
from layerprobe.probes.closed_form import MeanProbe, RidgeProbe
from layerprobe.probes.design import ArrayFeatures, Design
from layerprobe.probes.linear import LinearProbe, LowRankProbe
from layerprobe.probes.probe import Training

ROWS, CLASSES, LABELLINGS, FACTORS = 500, 5, 4, 100
WIDTHS = (1600, 16_000)
KINDS = {
    "linear": LinearProbe(L2),
    "rank 2": LowRankProbe(2, L2),
    "ridge": RidgeProbe(L2),
    "mean, with covariance": MeanProbe(covariance=True),
    "mean": MeanProbe(),
}


def problem(width):
    """Correlated states; a labelling that they hold, and random ones."""
    torch.manual_seed(0)
    factors, labels = torch.randn(ROWS, FACTORS), torch.randint(CLASSES, (LABELLINGS, ROWS))
    labels[0] = factors[:, :CLASSES].argmax(1)
    return factors @ torch.randn(FACTORS, width) + 3 * torch.randn(ROWS, width), labels


def fit(kind, states, labels):
    design = Design(ArrayFeatures(states), np.arange(ROWS))
    if kind.predicts_classes:
        return kind.fit(Training(design, labels, CLASSES))
    return kind.fit(Training(design, labels[..., None].double()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print_processor()
    problems = [problem(width) for width in WIDTHS]
    for name, kind in KINDS.items():
        seconds = [[timed(fit, kind, *one)[0] for one in problems] for _ in range(rounds)]
        work = f"{ROWS} rows, {name}: {WIDTHS[1]:,} features (the peer) over {WIDTHS[0]:,}"
        print_ratio(work, *zip(*seconds, strict=True))


if __name__ == "__main__":
    main()
