"""Steering directions as a control vector for llama.cpp.

llama.cpp adds the tensor `direction.N` to the output of block N, counting blocks from 0. That output is our
layer N + 1. It has no tensor for block 0, and adds the last block's before the final norm, where our last
layer lies after it.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from layerprobe.errors import LayerprobeError
from layerprobe.folders import output_file
from layerprobe.interventions.edits import Direction
from layerprobe.results.provenance import ModelRecord

_ARCHITECTURE = "controlvector"
_FIRST_LAYER = 2


def write_control_vector(
    path: Path, directions: Sequence[Direction], model: ModelRecord, dose: float
) -> None:
    if not math.isfinite(dose):
        raise LayerprobeError(f"`--dose` must be a finite number, not {dose}.")
    for direction in directions:
        _check_site(direction, model)
    try:
        import gguf
    except ImportError:
        raise LayerprobeError(
            "Writing a .gguf file needs the gguf package: install layerprobe[gguf]."
        ) from None
    with output_file(path) as scratch:
        writer = gguf.GGUFWriter(scratch, _ARCHITECTURE)
        writer.add_string(f"{_ARCHITECTURE}.model_hint", model.architecture or "unknown")
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(directions))
        for direction in directions:
            writer.add_tensor(f"direction.{direction.layer - 1}", (dose * direction.vector).float().numpy())
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _check_site(direction: Direction, model: ModelRecord) -> None:
    site, last = direction.site, (model.depth or 0) - 1
    if not model.causal:
        raise LayerprobeError(f"A control vector steers a model that generates, and {model.name} does not.")
    if site.component != "residual":
        raise LayerprobeError(
            f"llama.cpp adds a control vector to a block's output, and this direction is for {site.label}. "
            "Sweep and steer with --site residual."
        )
    if not _FIRST_LAYER <= site.layer <= last:
        raise LayerprobeError(
            f"llama.cpp has no place for a control vector at {site.label}: it can steer only from layer "
            f"{_FIRST_LAYER} to the one before the last, here {last}. Steer with other `--layers`."
        )
