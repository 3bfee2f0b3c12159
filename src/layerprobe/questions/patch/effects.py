"""The pairs' states at every site and region, and what each kind of swap of them does to the odds."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from layerprobe.devices import HOST, Room, free_memory, sent
from layerprobe.errors import LayerprobeError
from layerprobe.network.passes import resumed_from
from layerprobe.network.runner import plain_runner
from layerprobe.network.text.alignment import Encoded
from layerprobe.progress import progress
from layerprobe.questions.patch.encoding import EncodedPairs, Question
from layerprobe.questions.patch.passes import Engine, Passes, Replacements, log_odds
from layerprobe.seeds import generator
from layerprobe.site import Site
from layerprobe.states.pooling import pooled_in_parts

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
        device = differences.device
        directions = sent(rows_of(self.directions[site], self.rounds[sides]), device)
        if self.random is None or self.draws is None:
            return along(directions, differences)
        is_run = sent(torch.from_numpy(self.draws[sides] >= 0), device)[:, None, None, None]
        distances = (directions * differences).sum(-1, keepdim=True) * is_run
        return distances * sent(self.random[site][self.draws[sides]], device)


def unedited_odds(engine: Engine, questions: Sequence[Question]) -> np.ndarray:
    """[sides] the log odds of each side's own continuation."""
    odds = np.empty(len(questions))
    for sides in portions(engine, questions):
        scores = Passes(engine, {side: questions[side] for side in sides}, []).unedited
        _require_finite(scores, engine)
        odds[sides] = log_odds(scores)
    return odds


def region_states(engine: Engine, pairs: EncodedPairs, sites: Sequence[Site]) -> dict[Site, Tensor]:
    """Float32 [sides, regions, heads, width], on the device if they fit.

    A site without heads counts as one head. Where a pair has nothing to exchange, its two sides get exactly
    the same state.
    """
    model = engine.model
    device = _place_for(4 * pairs.ends.size * sum(map(model.width, sites)), model.device)
    same = sent(torch.from_numpy(~pairs.differing), device)[..., None]
    last_tokens = pairs.ends.clip(min=0)[..., None].tolist()
    passages = [Encoded(ids, 0, 0, own, own) for ids, own in zip(pairs.texts, last_tokens, strict=True)]
    states = {site: torch.empty(*pairs.ends.shape, model.width(site), device=device) for site in sites}
    runner = plain_runner(model, engine.batch_tokens)
    for sides, pooled in pooled_in_parts(
        runner, passages, "last", sites, "Reading the pairs", engine.batch_tokens
    ):
        for site, found in pooled.items():
            states[site][sides].copy_(found.unflatten(0, (-1, pairs.ends.shape[1])))
    for found in states.values():
        found[1::2] = torch.where(same, found[0::2], found[1::2])
    return {
        site: found.unflatten(-1, (len(model.layout.sites_at(site.layer, site.component)), -1))
        for site, found in states.items()
    }


def swap_effects(
    engine: Engine,
    pairs: EncodedPairs,
    states: Mapping[Site, Tensor],
    swaps: Mapping[Key, Interchange],
    description: str,
) -> dict[Key, dict[Site, np.ndarray]]:
    """[sides, regions, heads] how far the log odds move toward the other side's continuation."""
    effects = {key: {site: np.zeros(found.shape[:3]) for site, found in states.items()} for key in swaps}
    work = {site: 1 + engine.model.layout.depth - resumed_from(site) for site in states}
    with progress(description, len(pairs.questions) * sum(work.values())) as advance:
        for sides in portions(engine, pairs.questions):
            passes = Passes(engine, {side: pairs.questions[side] for side in sides}, list(states))
            for site, found in states.items():
                own, reaches = rows_of(found, sides), sent(reaching(engine, pairs, site, sides), found.device)
                differences = (rows_of(found, sides ^ 1) - own) * reaches[..., None, None]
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
    moved = swap, row, region, head = shifts.any(-1).cpu().numpy().nonzero()
    if len(swap):
        new = own[row, region, head] + shifts[moved]
        scores = passes.scores(site, Replacements(sides[row], ends[row, region], head, new))
        _require_finite(scores, engine)
        changes[moved] = log_odds(passes.unedited)[row] - log_odds(scores)
    return changes


def reaching(engine: Engine, pairs: EncodedPairs, site: Site, sides: np.ndarray) -> Tensor:
    """[sides, regions] where an edit can reach a prediction. After the last attention, it stays at its token."""
    ends = pairs.ends[sides]
    if site.layer < engine.model.layout.depth or site.component in ("attention", "head"):
        return torch.ones(ends.shape, dtype=torch.bool)
    predicting = np.array([len(pairs.questions[side].context) - 1 for side in sides])
    return torch.from_numpy(ends == predicting[:, None])


def portions(
    engine: Engine, questions: Sequence[Question], most: int = _MOST_QUESTIONS
) -> Iterator[np.ndarray]:
    """Questions of like length, as many at a time as there is room to keep the unedited pass of."""
    model = engine.model
    room = min(_MOST_KEPT_BYTES, free_memory(model.device) // 4)
    tokens = room // (_KEPT_COPIES * model.itemsize * sum(model.layout.widths))
    lengths = np.array([sum(len(reading.ids) for reading in question.readings()) for question in questions])
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        count = int(np.clip(tokens // lengths[waiting[0]], 1, most))
        yield waiting[:count]
        waiting = waiting[count:]


def random_directions(shape: tuple[int, ...], *identity: str | int) -> Tensor:
    """Unit vectors along the last axis."""
    return normalize(torch.from_numpy(generator(*identity).standard_normal(shape, dtype=np.float32)), dim=-1)


def rows_of(tensor: Tensor, rows: np.ndarray) -> Tensor:
    """Without making the host wait for the tensor's device."""
    return tensor[sent(torch.from_numpy(rows), tensor.device)]


def along(directions: Tensor, differences: Tensor) -> Tensor:
    """The part of each difference that lies along its unit direction."""
    return directions * (directions * differences).sum(-1, keepdim=True)


def _require_finite(values: Tensor, engine: Engine) -> None:
    if not values.isfinite().all():
        model = engine.model
        remedy = "Check its weights." if model.dtype == "float32" else "Try `--dtype float32`."
        raise LayerprobeError(f"{model.name} gives non-finite values on these pairs. {remedy}")


def _place_for(needed: int, device: torch.device) -> torch.device:
    if Room(device).take(needed) == device:
        return device
    if needed > free_memory(HOST) / 2:
        raise LayerprobeError(
            f"The states of these pairs would take {needed / 1e9:.1f} GB, over half of the free memory. "
            "Ask for less with `--limit`, `--layers` or `--positions`."
        )
    return HOST
