"""A probe's outputs for states that the user computed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerprobe.errors import LayerprobeError
from layerprobe.probes.design import ArrayFeatures
from layerprobe.probes.sequence.features import TokenFeatures
from layerprobe.probes.sequence.probe import SequenceProbe
from layerprobe.results.provenance import MEDIA, Unit
from layerprobe.studies.monitor.reading import Reader


def outputs_for_states(reader: Reader, unit: Unit, given: Any, given_mask: Any) -> Tensor:
    """See `Probe.__call__`."""
    states, width = _on_cpu(given), reader.fitted.width
    # Of a file's positions, we could not tell CLS, registers and padding from the rest.
    ranks = (
        (3,)
        if isinstance(reader.fitted, SequenceProbe)
        else (2,)
        if "pair" in unit or unit in MEDIA
        else (2, 3)
    )
    if states.ndim not in ranks or states.shape[-1] != width:
        shapes = " or ".join(f"{'rows' if rank == 2 else 'batch x tokens'} x {width}" for rank in ranks)
        raise LayerprobeError(f"This probe takes {shapes} states, not {tuple(states.shape)}.")
    if states.ndim == 2 and given_mask is None:
        return reader.fitted(states)
    mask = torch.ones(states.shape[:2], dtype=torch.bool) if given_mask is None else _on_cpu(given_mask)
    if states.ndim == 2 or mask.shape != states.shape[:2] or not ((mask == 0) | (mask == 1)).all():
        raise LayerprobeError(
            "A mask holds 0 or 1 for each token of batch x tokens x width states. "
            f"This one is {tuple(mask.shape)}, for states of {tuple(states.shape)}."
        )
    mask = mask.bool()
    if unit != "sentence":
        return _with_gaps(reader.fitted(states[mask]), mask)
    lengths = mask.sum(1)[mask.any(1)].numpy()
    texts = TokenFeatures(ArrayFeatures(states[mask]), np.cumsum(lengths) - lengths, lengths)
    return _with_gaps(reader.on_texts(texts), mask.any(1))


def _on_cpu(values: Any) -> Tensor:
    return values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _with_gaps(outputs: Tensor, present: Tensor) -> Tensor:
    every = outputs.new_full((*present.shape, outputs.shape[1]), torch.nan)
    every[present] = outputs
    return every
