"""Token states to one row for each span."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from layerprobe.devices import sent
from layerprobe.errors import LayerprobeError
from layerprobe.network.layout import label_of
from layerprobe.network.network import Network
from layerprobe.network.runner import Runner
from layerprobe.network.text.alignment import Encoded, windows_of
from layerprobe.progress import progress
from layerprobe.site import Site


class Pool:
    """Gathers pieces into `count` rows: their maximum under the rule "max", and otherwise their mean."""

    def __init__(
        self, count: int, width: int, rule: str, device: torch.device | None = None, out: Tensor | None = None
    ) -> None:
        """The rows are made in `out`, if that is float32 and on the device."""
        self._takes_maximum = rule == "max"
        if out is None or (out.dtype, out.device) != (torch.float32, device):
            out = torch.empty(count, width, device=device)
        self._totals = out.fill_(-torch.inf if self._takes_maximum else 0.0)
        self._sizes = torch.zeros(count)

    def add(self, pieces: Tensor, rows: Tensor) -> None:
        """Float32 `pieces` [n, width] on the pool's device, and on the CPU the row [n] that each belongs to."""
        places = sent(rows, pieces.device)
        if self._takes_maximum:
            self._totals.scatter_reduce_(0, places[:, None].expand_as(pieces), pieces, "amax")
        else:
            self._totals.index_add_(0, places, pieces)
            self._sizes.index_add_(0, rows, torch.ones(len(rows)))

    def finish(self) -> Tensor:
        """[count, width]. Call it once, when every row has all its pieces."""
        if (self._sizes > 1).any():
            self._totals /= sent(self._sizes[:, None], self._totals.device)
        return self._totals


@dataclass
class _Reading:
    """The sequences to run, and which of their tokens feed which rows."""

    sequences: list[list[int]] = field(default_factory=list)
    positions: list[np.ndarray] = field(default_factory=list)  # for each sequence, the tokens to pool
    rows: list[np.ndarray] = field(default_factory=list)  # and the row that each of those feeds
    shares: list[float] = field(default_factory=list)  # for each sequence, its part of the progress bar
    row_count: int = 0


def pooled_states(
    runner: Runner,
    passages: Sequence[Encoded],
    rule: str,
    sites: Sequence[Site],
    advance: Callable[[float], None] = lambda _: None,
    out: Mapping[Site, Tensor] | None = None,
) -> dict[Site, Tensor]:
    """For each site, finite float32 [spans that have pieces, width] in the passages' order, on its own device.

    `out` offers tensors of that shape to make them in, which spares a copy. A device is waited for once.
    """
    reading = _plan_reading(runner.model, passages)
    pooled = _run(runner, reading, rule, sites, advance, out or {})
    broken = _first_non_finite(pooled)
    if broken and runner.packs:  # a NaN spreads through its packed row, and would be blamed on a neighbour
        pooled = _run(replace(runner, packs=False), reading, rule, sites, lambda _: None, out or {})
        broken = _first_non_finite(pooled)
    if broken:
        raise _non_finite_error(runner.model, reading, broken, pooled[broken])
    return pooled


def pooled_in_parts(
    runner: Runner,
    passages: Sequence[Encoded],
    rule: str,
    sites: Sequence[Site],
    description: str,
    tokens: int,
) -> Iterator[tuple[slice, dict[Site, Tensor]]]:
    """The same for about `tokens` tokens' worth of the passages at a time, under one progress bar."""
    lengths = np.array([len(passage.ids) for passage in passages], dtype=int)
    _, starts = np.unique((np.cumsum(lengths) - lengths) // tokens, return_index=True)
    with progress(description, int(lengths.sum())) as advance:
        for start, end in pairwise([*starts.tolist(), len(passages)]):
            yield slice(start, end), pooled_states(runner, passages[start:end], rule, sites, advance)


def _plan_reading(model: Network, passages: Sequence[Encoded]) -> _Reading:
    reading = _Reading()
    for passage in passages:
        spans = [pieces for pieces in passage.pooled if pieces]
        if not spans:
            continue
        windows, sources = windows_of(passage, model.max_tokens, model.layout.causal)
        window, position = sources[np.concatenate(spans)].T
        row = reading.row_count + np.repeat(np.arange(len(spans)), [len(pieces) for pieces in spans])
        reading.sequences += windows
        reading.positions += [position[window == index] for index in range(len(windows))]
        reading.rows += [row[window == index] for index in range(len(windows))]
        reading.shares += [len(passage.ids) / len(windows)] * len(windows)
        reading.row_count += len(spans)
    return reading


def _run(
    runner: Runner,
    reading: _Reading,
    rule: str,
    sites: Sequence[Site],
    advance: Callable[[float], None],
    out: Mapping[Site, Tensor],
) -> dict[Site, Tensor]:
    pools: dict[Site, Pool] = {}
    for batch, states in runner.states(reading.sequences, sites):
        members = zip(batch.members, batch.places, strict=True)
        tokens = torch.from_numpy(
            np.concatenate([place[reading.positions[member]] for member, place in members])
        )
        rows = torch.from_numpy(np.concatenate([reading.rows[member] for member in batch.members]))
        for site in sites:
            pieces = states[site].index_select(0, sent(tokens, states[site].device)).float()
            if site not in pools:
                pools[site] = Pool(reading.row_count, pieces.shape[1], rule, pieces.device, out.get(site))
            pools[site].add(pieces, rows)
        advance(sum(reading.shares[member] for member in batch.members))
    if not pools:
        return {site: torch.empty(0, runner.model.width(site)) for site in sites}
    return {site: pools.pop(site).finish() for site in sites}


def _first_non_finite(pooled: dict[Site, Tensor]) -> Site | None:
    extremes = {site: torch.stack(states.aminmax()) for site, states in pooled.items() if len(states)}
    if not extremes:
        return None
    device = next(iter(extremes.values())).device  # a model may be spread over several
    are_finite = torch.stack([pair.to(device) for pair in extremes.values()]).isfinite().all(1).tolist()
    return next((site for site, is_finite in zip(extremes, are_finite, strict=True) if not is_finite), None)


def _non_finite_error(model: Network, reading: _Reading, site: Site, states: Tensor) -> LayerprobeError:
    is_bad = ~states.isfinite().all(1).cpu().numpy()
    culprit = next(
        ids for ids, rows in zip(reading.sequences, reading.rows, strict=True) if is_bad[rows].any()
    )
    remedy = "Check its weights." if model.dtype == "float32" else "Try `--dtype float32`."
    return LayerprobeError(
        f"{model.name} gives non-finite states (NaN or infinity) at {label_of(site)}, for "
        f"{model.describe(culprit)}. {remedy}"
    )
