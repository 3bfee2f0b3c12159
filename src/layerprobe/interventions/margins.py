"""How much likelier a model finds one string of tokens than another, under interventions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from layerprobe.interventions.measures import TokenChances
from layerprobe.interventions.trials import Key, Measured, Trial, run_trials
from layerprobe.models.edit import Intervention
from layerprobe.models.model import Model


class Scoring(NamedTuple):
    """One pass, with the token that is looked up at each of its scored positions."""

    trial: Trial
    tokens: list[int]


class Contest(NamedTuple):
    """Each side's log probability is the sum over its passes."""

    favoured: list[Scoring]
    other: list[Scoring]


def shared_length(one: list[int], other: list[int]) -> int:
    """How many tokens both begin with."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def continuing(prompt: list[int], continuation: list[int], edited: list[int]) -> Scoring:
    """The pass in which a causal model scores a continuation."""
    ids = prompt + continuation[:-1]
    scored = list(range(len(prompt) - 1, len(ids)))
    return Scoring(Trial(ids, [at for at in edited if at < len(ids)], scored), continuation)


def margins(
    model: Model, contests: Sequence[Contest], interventions: Mapping[Key, Intervention], description: str
) -> Measured[Key]:
    """[contests] log p(favoured) - log p(other). Edits know both sides of a contest by its number."""
    trials: list[Trial] = []
    tokens: list[tuple[int, int]] = []  # for each prediction, the two ids to look up
    signs: list[tuple[int, int]] = []
    owners: list[int] = []
    for number, contest in enumerate(contests):
        for trial, first, second, sign in _passes(contest):
            trials.append(replace(trial, row=number))
            tokens += zip(first, second, strict=True)
            signs += [sign] * len(first)
            owners += [number] * len(first)
    chances = run_trials(model, trials, interventions, TokenChances(torch.tensor(tokens)), description)
    signed = np.array(signs)

    def by_contest(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, (values * signed).sum(1))

    return Measured(by_contest(chances.base), {key: by_contest(v) for key, v in chances.edited.items()})


def _passes(contest: Contest) -> list[tuple[Trial, list[int], list[int], tuple[int, int]]]:
    """Each pass, with two lists of tokens to look up and their signs. One pass serves both sides if it can."""
    passes, others = [], list(contest.other)
    for trial, tokens in contest.favoured:
        twin = next((other for other in others if other.trial == trial), None)
        if twin is None:
            passes.append((trial, tokens, tokens, (1, 0)))
        else:
            others.remove(twin)
            passes.append((trial, tokens, twin.tokens, (1, -1)))
    return passes + [(trial, tokens, tokens, (0, -1)) for trial, tokens in others]
