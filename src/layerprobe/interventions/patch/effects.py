"""What each kind of swap does to the odds, at every site and region."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from layerprobe.devices import free_memory
from layerprobe.interventions.patch.directions import along
from layerprobe.interventions.patch.passes import Engine, Passes, Replacements, log_odds
from layerprobe.interventions.patch.questions import EncodedPairs, Question
from layerprobe.interventions.patch.states import require_finite
from layerprobe.models.passes import resumed_from
from layerprobe.progress import progress
from layerprobe.site import Site

Key = TypeVar("Key", bound=Hashable)

_MOST_KEPT_BYTES = 2 * 10**9
_MOST_QUESTIONS = 512  # at a time, which bounds the replacements that wait for their batch
_KEPT_COPIES = 6  # of a token's state in each block: the layer, keys and values, twice while they are joined


@dataclass(frozen=True, repr=False)
class Interchange:
    """Each side gets the other's whole state, or the other's coordinate along a direction."""

    directions: Mapping[Site, Tensor] | None = None  # [rounds, regions, heads, width]
    rounds: np.ndarray | None = None  # [sides] whose directions each side gets
    # With these, a side moves just as far, but along the random direction that it drew.
    random: Mapping[Site, Tensor] | None = None  # [draws, regions, heads, width]
    draws: np.ndarray | None = None  # [sides]; a side with -1 is not run

    def shifts(self, site: Site, sides: np.ndarray, differences: Tensor) -> Tensor:
        """[sides, regions, heads, width], given how the other side's states differ from these sides'."""
        if self.directions is None or self.rounds is None:
            return differences
        directions = self.directions[site][self.rounds[sides]]
        if self.random is None or self.draws is None:
            return along(directions, differences)
        distances = (directions * differences).sum(-1, keepdim=True)
        distances[torch.from_numpy(self.draws[sides] < 0)] = 0
        return distances * self.random[site][self.draws[sides]]


def unedited_odds(engine: Engine, questions: Sequence[Question]) -> np.ndarray:
    """[sides] the log odds of each side's own continuation."""
    odds = np.empty(len(questions))
    for sides in portions(engine, questions):
        scores = Passes(engine, {side: questions[side] for side in sides}, []).unedited
        require_finite(scores, engine)
        odds[sides] = log_odds(scores)
    return odds


def swap_effects(
    engine: Engine,
    pairs: EncodedPairs,
    states: Mapping[Site, Tensor],
    swaps: Mapping[Key, Interchange],
    description: str,
) -> dict[Key, dict[Site, np.ndarray]]:
    """[sides, regions, heads] how far the log odds move toward the other side's continuation."""
    effects = {key: {site: np.zeros(found.shape[:3]) for site, found in states.items()} for key in swaps}
    work = {site: 1 + engine.model.sites.depth - resumed_from(site) for site in states}
    with progress(description, len(pairs.questions) * sum(work.values())) as advance:
        for sides in portions(engine, pairs.questions):
            passes = Passes(engine, {side: pairs.questions[side] for side in sides}, list(states))
            for site, found in states.items():
                own = found[sides]
                differences = (found[sides ^ 1] - own) * reaching(engine, pairs, site, sides)[..., None, None]
                shifts = torch.stack([swap.shifts(site, sides, differences) for swap in swaps.values()])
                changes = _changes(engine, passes, site, sides, pairs.ends[sides], own, shifts)
                for key, change in zip(swaps, changes, strict=True):
                    effects[key][site][sides] = change
                advance(len(sides) * work[site])
    return effects


def _changes(
    engine: Engine,
    passes: Passes,
    site: Site,
    sides: np.ndarray,
    ends: np.ndarray,
    own: Tensor,
    shifts: Tensor,
) -> np.ndarray:
    """[swaps, sides, regions, heads]. A shift of zero is not run."""
    changes = np.zeros(shifts.shape[:4])
    moved = swap, row, region, head = shifts.any(-1).numpy().nonzero()
    if len(swap):
        new = own[row, region, head] + shifts[moved]
        scores = passes.scores(site, Replacements(sides[row], ends[row, region], head, new))
        require_finite(scores, engine)
        changes[moved] = log_odds(passes.unedited)[row] - log_odds(scores)
    return changes


def reaching(engine: Engine, pairs: EncodedPairs, site: Site, sides: np.ndarray) -> Tensor:
    """[sides, regions] where an edit can reach a prediction. After the last attention, it stays at its token."""
    ends = pairs.ends[sides]
    if site.layer < engine.model.sites.depth or site.component in ("attention", "head"):
        return torch.ones(ends.shape, dtype=torch.bool)
    predicting = np.array([len(pairs.questions[side].context) - 1 for side in sides])
    return torch.from_numpy(ends == predicting[:, None])


def portions(
    engine: Engine, questions: Sequence[Question], most: int = _MOST_QUESTIONS
) -> Iterator[np.ndarray]:
    """Questions of like length, as many at a time as there is room to keep the unedited pass of."""
    model = engine.model
    room = min(_MOST_KEPT_BYTES, free_memory(model.device) // 4)
    tokens = room // (_KEPT_COPIES * model.trunk.dtype.itemsize * sum(model.sites.widths))
    lengths = np.array([sum(len(reading.ids) for reading in question.readings()) for question in questions])
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        count = int(np.clip(tokens // lengths[waiting[0]], 1, most))
        yield waiting[:count]
        waiting = waiting[count:]
