"""Token states to one row for each span."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from layerprobe.models.alignment import Encoded
from layerprobe.models.runner import Runner
from layerprobe.models.windows import windows_of


def pooled_states(
    runner: Runner,
    passages: Sequence[Encoded],
    rule: str,
    layers: Sequence[int],
    advance: Callable[[float], None] = lambda _: None,
) -> dict[int, Tensor]:
    """For each layer, float32 [spans that have pieces, width], in the passages' order."""
    model = runner.model
    sequences: list[list[int]] = []
    wanted: list[tuple[np.ndarray, np.ndarray]] = []  # for each sequence: positions, and the rows they feed
    shares: list[float] = []
    sizes: list[int] = []
    for passage in passages:
        spans = [pieces for pieces in passage.pooled if pieces]
        if not spans:
            continue
        windows, sources = windows_of(passage, model.max_tokens, model.sites.causal)
        window, position = sources[np.concatenate(spans)].T
        row = len(sizes) + np.repeat(np.arange(len(spans)), [len(pieces) for pieces in spans])
        sequences += windows
        wanted += [(position[window == index], row[window == index]) for index in range(len(windows))]
        shares += [len(passage.ids) / len(windows)] * len(windows)
        sizes += map(len, spans)

    start = -torch.inf if rule == "max" else 0.0
    pooled = {layer: torch.full((len(sizes), model.sites.widths[layer]), start) for layer in layers}
    for batch, states in runner.states(sequences, layers):
        members = list(zip(batch.members, batch.places, strict=True))
        tokens = torch.from_numpy(np.concatenate([place[wanted[member][0]] for member, place in members]))
        rows = torch.from_numpy(np.concatenate([wanted[member][1] for member, _ in members]))
        for layer, total in pooled.items():
            pieces = states[layer].index_select(0, tokens.to(states[layer].device)).float().cpu()
            if rule == "max":
                total.scatter_reduce_(0, rows[:, None].expand_as(pieces), pieces, "amax")
            else:
                total.index_add_(0, rows, pieces)
        advance(sum(shares[member] for member in batch.members))
    if rule == "mean":
        for total in pooled.values():
            total /= torch.tensor(sizes)[:, None]
    return pooled
