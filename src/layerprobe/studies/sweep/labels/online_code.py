"""Sending the training labels block by block, each with a probe fitted on all before it."""

from dataclasses import replace
from itertools import pairwise
from math import ceil

import numpy as np

from layerprobe.data.splits.folds import Fold
from layerprobe.data.targets.targets import Targets
from layerprobe.evidence.code_length import OnlineCode, block_ends
from layerprobe.evidence.predictions import predict
from layerprobe.evidence.task import Task
from layerprobe.probes.design import Features
from layerprobe.seeds import stable_hash
from layerprobe.studies.sweep.labels.fitting import Fitter, ProbeFit

_CURVE_ROWS = 5000
_LEAST_GROUPS = 20  # fewer would make the first block, which is sent without a probe, most of the code


def sending_units(targets: Targets, fold: Fold) -> np.ndarray:
    """[rows] what no block may cut: groups, or sentences if the groups are too few."""
    has_enough = len(np.unique(targets.groups[fold.train])) >= _LEAST_GROUPS
    return targets.groups if has_enough else targets.sentences


def online_code(
    features: Features, fit: ProbeFit, fitter: Fitter, units: np.ndarray, seed: int
) -> OnlineCode:
    """Whole units go in a random order, and the first block is sent uniformly. `fit` ends the learning curve."""
    task = _in_sending_order(fit.task, units, seed)
    rows, classes, gold = task.fold.train, task.trained_classes, task.labellings[:, task.fold.train]
    training = fitter.training(features, task)
    bits = np.full(gold.shape, np.log2(classes))
    prior_bits = bits[0].copy()
    curve_places = slice(None, None, ceil(len(task.fold.dev) / _CURVE_ROWS))
    curve_rows = task.fold.dev[curve_places]
    curve, starts, converged = [], None, True
    for sent, end in pairwise(block_ends(units[rows])):
        # A fixed prior on the weights counts for more against fewer rows.
        kind = fitter.kind.with_penalty((fitter.kind.l2 or 0) * len(rows) / sent)
        labels = training.labels[:, :sent]
        probes = kind.fit(replace(training, design=training.design.first(sent), labels=labels, starts=starts))
        # A class that is still absent leaves a hopeless bias to start from.
        starts = probes if all(len(labelling.unique()) == classes for labelling in labels) else None
        converged &= all(probe.converged for probe in probes)
        block_bits = np.asarray(predict(probes, features, rows[sent:end], task.labellings).bits, dtype=float)
        # Laplace's rule keeps a class that has not been sent yet from costing infinitely many bits.
        bits[:, sent:end] = -np.log2((sent * 2.0**-block_bits + 1) / (sent + classes))
        counts = np.bincount(gold[0, :sent], minlength=classes)
        prior_bits[sent:end] = -np.log2((counts[gold[0, sent:end]] + 1) / (sent + classes))
        guesses = predict(probes, features, curve_rows, task.labellings).predicted
        curve.append((sent, (guesses == task.labellings[:, curve_rows]).mean(1)))
    curve.append((len(rows), (fit.dev.predicted[:, curve_places] == task.labellings[:, curve_rows]).mean(1)))
    return OnlineCode(rows, classes, bits, prior_bits, curve, converged)


def _in_sending_order(task: Task, units: np.ndarray, seed: int) -> Task:
    train = task.fold.train
    ranks = {unit: stable_hash(seed, "code", int(unit)) for unit in set(units[train])}
    order = np.argsort([ranks[unit] for unit in units[train]], kind="stable")
    return replace(task, fold=replace(task.fold, train=train[order]))
