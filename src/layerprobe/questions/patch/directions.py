"""Finding the direction to swap: the difference of means, a probe's weights, or distributed alignment search.

DAS looks for the direction whose swap best gives the other side's continuation. It follows CausalGym (Arora,
Jurafsky and Potts, 2024), as does its control task: the same search for two continuations that have nothing to
do with the pairs.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import normalize

from layerprobe.devices import sent
from layerprobe.network.text.model import TextModel
from layerprobe.network.text.tokens import continuation_ids
from layerprobe.progress import progress
from layerprobe.questions.patch.effects import along, portions, random_directions, reaching, rows_of
from layerprobe.questions.patch.encoding import OTHER, EncodedPairs
from layerprobe.questions.patch.passes import Engine, Passes, Replacements
from layerprobe.seeds import generator
from layerprobe.site import Site

_PROBE_L2 = 0.01

_LEARNING_RATE = 5e-3
_BATCH = 4
_WARM_UP = 0.1
_CONTROL_WORDS = (" dog", " give")


def fitted_directions(method: str, states: Tensor, present: np.ndarray, training: np.ndarray) -> Tensor:
    """Unit vectors [rounds, regions, heads, width], or zero where no training pair shows a difference.

    `present` is [pairs, regions], and `training` [rounds, pairs].
    """
    directions = states.new_zeros(len(training), *states.shape[1:])
    for round_, region, head in np.ndindex(*directions.shape[:3]):
        used = np.flatnonzero(training[round_] & present[:, region])
        bases, sources = (rows_of(states[side::2, region, head], used) for side in (0, 1))
        if method == "mean" and len(used):
            directions[round_, region, head] = (sources - bases).mean(0)
        elif not torch.equal(bases, sources):
            directions[round_, region, head] = sent(_probe_weights(bases, sources), states.device)
    return normalize(directions, dim=-1)


def _probe_weights(bases: Tensor, sources: Tensor) -> Tensor:
    """All features share one scale. Standardising each would turn the direction toward the quietest."""
    rows = torch.cat([bases, sources]).cpu().double()
    rows -= rows.mean(0)
    rows /= rows.square().mean().sqrt()
    probe = LogisticRegression(C=1 / (_PROBE_L2 * len(rows)), max_iter=1000)
    return torch.from_numpy(probe.fit(rows.numpy(), np.repeat([0, 1], len(bases))).coef_[0]).float()


def das_directions(
    engine: Engine,
    pairs: EncodedPairs,
    states: Mapping[Site, Tensor],
    training: np.ndarray,
    steps: int,
    seed: int,
    description: str,
) -> dict[Site, Tensor]:
    """Unit vectors [rounds, regions, heads, width], given each round's `training` pairs [rounds, pairs]."""
    directions = {}
    with (
        torch.inference_mode(False),  # which also turns gradients on, whatever the caller has set
        progress(description, sum(found.shape[2] for found in states.values())) as advance,
    ):
        for site, found in states.items():
            passes_for, by_head = _source_of_passes(engine, pairs, site), []
            for head in range(found.shape[2]):
                search = _Search(engine, pairs, site, head, found[:, :, head].clone(), training)
                by_head.append(search.run(passes_for, steps, seed))
                advance(1)
            directions[site] = torch.stack(by_head, 2)
    return directions


def _source_of_passes(engine: Engine, pairs: EncodedPairs, site: Site) -> Callable[[np.ndarray], Passes]:
    """One unedited pass serves every step, if there is room to keep it."""

    def of_sides(sides: np.ndarray) -> Passes:
        return Passes(engine, {side: pairs.questions[side] for side in sides}, [site], normalised=True)

    first = next(portions(engine, pairs.questions, len(pairs.questions)))
    if len(first) < len(pairs.questions):
        return of_sides
    kept = of_sides(first)
    return lambda _: kept


class _Search:
    """The directions of one site or head. Every round and region has its own, and they share their passes."""

    def __init__(
        self, engine: Engine, pairs: EncodedPairs, site: Site, head: int, states: Tensor, training: np.ndarray
    ) -> None:
        self._site, self._head, self._ends = site, head, pairs.ends
        self._states = states  # [sides, regions, width]
        sides = np.arange(len(states))
        self._differences = states[sides ^ 1] - states
        can_act = (self._differences.any(-1).cpu() & reaching(engine, pairs, site, sides)).numpy()
        self._shape = (len(training), *states.shape[1:])
        self._trainers = {  # by round and region, the sides to learn from
            (round_, region): sides[usable]
            for round_, region in np.ndindex(*self._shape[:2])
            if (usable := training[round_, sides // 2] & can_act[:, region]).any()
        }

    def run(self, passes_for: Callable[[np.ndarray], Passes], steps: int, seed: int) -> Tensor:
        """[rounds, regions, width]; zero where there is nothing to learn from."""
        found = self._states.new_zeros(self._shape)
        if not self._trainers:
            return found
        identity = (seed, "das", self._site.key, self._head)
        rounds, regions = np.array(list(self._trainers)).T
        vectors = sent(
            random_directions(self._shape, *identity)[rounds, regions], found.device
        ).requires_grad_()
        optimiser = torch.optim.Adam([vectors], _LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, partial(_rate_share, steps))
        source = generator(*identity, "batches")
        for _ in range(steps):
            sides = np.concatenate([source.choice(some, _BATCH) for some in self._trainers.values()])
            directions = normalize(vectors, dim=-1).repeat_interleave(_BATCH, 0)
            loss = self._loss(passes_for(sides), sides, regions.repeat(_BATCH), directions)
            (vectors.grad,) = torch.autograd.grad(loss, vectors)  # `backward` would fill the model's too
            optimiser.step()
            schedule.step()
        found[rounds, regions] = normalize(vectors.detach(), dim=-1)
        return found

    def _loss(self, passes: Passes, sides: np.ndarray, regions: np.ndarray, directions: Tensor) -> Tensor:
        new = self._states[sides, regions] + along(directions, self._differences[sides, regions])
        replacements = Replacements(sides, self._ends[sides, regions], np.full_like(sides, self._head), new)
        return -passes.scores(self._site, replacements)[:, OTHER].sum() / _BATCH


def _rate_share(steps: int, step: int) -> float:
    """Up in a straight line, and then down to zero."""
    return min((step + 1) / (_WARM_UP * steps), (steps - step) / ((1 - _WARM_UP) * steps), 1.0)


def control_tokens(model: TextModel, pairs: EncodedPairs, seed: int) -> list[int]:
    """For bases and for sources. Other tokens stand in where the usual words are split, or are the task's own."""
    taken = {token for question in pairs.questions for answer in question.answers for token in answer}
    taken |= set(model.tokenizer.all_special_ids)
    usual = [continuation_ids(model, pairs.texts[0], word) for word in _CONTROL_WORDS]
    if all(len(ids) == 1 and ids[0] not in taken for ids in usual):
        return [ids[0] for ids in usual]
    vocabulary = min(len(model.tokenizer), model.vocabulary)
    shuffled = generator(seed, "control tokens").permutation(vocabulary).tolist()
    return sorted(shuffled, key=taken.__contains__)[:2]
