"""Online code length (Voita and Titov, 2020), in true bits."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from layerprobe.evidence.bootstrap import Resampler, Statistic, ratio
from layerprobe.evidence.predictions import predict
from layerprobe.evidence.scores import plain_score
from layerprobe.evidence.task import Task
from layerprobe.probes.design import Design
from layerprobe.probes.linear import fit_linear
from layerprobe.probes.probe import FittedProbe
from layerprobe.results.layers import CodeLength, LearningPoint

_FRACTIONS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5)
_CURVE_ROWS = 5000


@dataclass(frozen=True, repr=False)
class OnlineCode:
    bits: np.ndarray  # [heads, training rows]
    prior_bits: np.ndarray  # [training rows] the task's labels, from class frequencies alone
    curve: list[tuple[int, np.ndarray]]  # training rows, and each head's dev accuracy
    converged: bool


def block_ends(groups: np.ndarray) -> list[int]:
    """Blocks end where a group does, so no document helps to send itself."""
    boundaries = np.append(np.flatnonzero(groups[1:] != groups[:-1]) + 1, len(groups))
    ends = boundaries[np.searchsorted(boundaries, np.array(_FRACTIONS) * len(groups))]
    return sorted({*ends.tolist(), len(groups)})


def curve_rows(task: Task) -> np.ndarray:
    """Places among the dev rows that the learning curve is scored on."""
    return np.arange(0, len(task.dev), -(-len(task.dev) // _CURVE_ROWS))


def online_code(design: Design, task: Task, l2: float, max_steps: int) -> OnlineCode:
    """Send the first block uniformly, and each later one with a probe fitted on all before it."""
    classes, gold = task.trained_classes, task.heads[:, task.train]
    bits = np.full(gold.shape, np.log2(classes))
    prior_bits = bits[0].copy()
    ends, dev = block_ends(task.train_groups), task.dev[curve_rows(task)]
    curve: list[tuple[int, np.ndarray]] = []
    warm: list[FittedProbe] | None = None
    converged = True
    for sent, end in pairwise(ends):
        # A fixed prior on the weights counts for more against fewer rows.
        penalty = l2 * len(task.train) / sent
        labels = torch.from_numpy(gold[:, :sent])
        probes = fit_linear(design.first(sent), labels, classes, penalty, max_steps=max_steps, warm=warm)
        # A class that is still absent leaves a hopeless bias to start from.
        warm = probes if all(len(head.unique()) == classes for head in labels) else None
        converged &= all(probe.converged for probe in probes)
        block = predict(probes, design.features, task.train[sent:end], task.heads)
        assert block.bits is not None
        # Laplace's rule keeps a class that has not been sent yet from costing infinitely many bits.
        bits[:, sent:end] = -np.log2((sent * 2.0 ** -block.bits.astype(float) + 1) / (sent + classes))
        counts = np.bincount(gold[0, :sent], minlength=classes)
        prior_bits[sent:end] = -np.log2((counts[gold[0, sent:end]] + 1) / (sent + classes))
        guesses = predict(probes, design.features, dev, task.heads).predicted
        curve.append((sent, (guesses == task.heads[:, dev]).mean(1)))
    return OnlineCode(bits, prior_bits, curve, converged)


def summarise_code(
    code: OnlineCode, task: Task, dev_predicted: np.ndarray, resampler: Resampler
) -> CodeLength:
    """`resampler` draws training groups; the probes that coded them are held fixed."""
    rows = len(task.train)
    uniform = resampler.totals(np.full(rows, np.log2(task.trained_classes)))
    compressions = np.array([ratio(uniform, resampler.totals(head)) for head in code.bits])
    places = curve_rows(task)
    heads = zip(task.heads[:, task.dev[places]], dev_predicted[:, places], strict=True)
    curve = [*code.curve, (rows, np.array([plain_score("accuracy", *head) for head in heads]))]
    controlled = task.has_controls
    return CodeLength(
        bits=code.bits[0].sum(),
        uniform_bits=uniform[0],
        prior_bits=code.prior_bits.sum(),
        saving_over_prior=resampler.mean(code.prior_bits - code.bits[0]).estimate(),
        compression=resampler.statistic(compressions[0]).estimate(),
        control_bits=code.bits[1:].sum(1).mean() if controlled else None,
        control_compression=Statistic(compressions[1:], resampler.count).estimate() if controlled else None,
        prior_compression=uniform[0] / code.prior_bits.sum(),
        learning_curve=[
            LearningPoint(rows=size, score=scores[0], control=scores[1:].mean() if controlled else None)
            for size, scores in curve
        ],
    )
