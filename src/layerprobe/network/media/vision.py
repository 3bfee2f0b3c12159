"""The network for images: vision transformers, and ResNets."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from layerprobe.media import images
from layerprobe.media.file import MediaFile
from layerprobe.network.batches import FileIds
from layerprobe.network.clone import share_weights
from layerprobe.network.discovery import find_layers
from layerprobe.network.layout import PART_NAMES, Absent, BlockParts, Layout
from layerprobe.network.media.families import media_trunk
from layerprobe.network.media.model import MediaModel, for_trunk
from layerprobe.network.recording import TrialInputs

_TRIAL_SIZES = ((48, 32), (32, 40))
_NO_PARTS: BlockParts = dict.fromkeys(PART_NAMES, Absent("a ResNet's stages are convolutions"))  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False, repr=False)
class ImageModel(MediaModel):
    """A transformer's positions are CLS, any registers, and the patches. A ResNet has one: its map's mean."""

    medium = "image"

    @classmethod
    def find_sites(cls, network: Any, processor: Any) -> Layout:
        trunk = share_weights(media_trunk(network), keep_hooks=False)
        arguments = _trial_arguments(trunk, processor)
        if trunk.config.model_type == "resnet":
            return _stages(trunk)
        return find_layers(trunk, TrialInputs.of_files(trunk, arguments))

    @property
    def max_tokens(self) -> None:
        return None

    @property
    def lead(self) -> int:
        return 0 if self.layout.holds_maps else 1 + getattr(self.trunk.config, "num_register_tokens", 0)

    def length(self, file: MediaFile) -> int:
        return self._positions

    def trial_arguments(self) -> dict[str, Any]:
        return _trial_arguments(self.trunk, self.processor)

    @cached_property
    def _positions(self) -> int:
        return 1 if self.layout.holds_maps else self._last_states(self.trial_arguments()).shape[1]

    def _prepared(self, files: Sequence[MediaFile]) -> dict[str, Any]:
        return _processed(self.trunk, self.processor, map(images.pixels, files))

    def _shape(self, sequence: FileIds) -> tuple[int, Hashable]:
        return len(sequence), 0


def _processed(trunk: Any, processor: Any, pictures: Any) -> dict[str, Any]:
    """One at a time, so that only one picture is ever held at its full size."""
    prepared = [processor(picture, return_tensors="pt")["pixel_values"] for picture in pictures]
    if len({values.shape for values in prepared}) > 1:
        raise ValueError("its image processor does not bring all images to one size")
    return for_trunk(trunk, {"pixel_values": torch.cat(prepared)})


def _trial_arguments(trunk: Any, processor: Any) -> dict[str, Any]:
    """Two fixed pictures of different shapes."""
    levels = [
        np.arange(height * width * 3).reshape(height, width, 3) ** 2 % 251 for height, width in _TRIAL_SIZES
    ]
    return _processed(trunk, processor, (Image.fromarray(one.astype(np.uint8)) for one in levels))


def _stages(trunk: Any) -> Layout:
    """Layer 0 is the stem's output, and layer k that of stage k."""
    config = trunk.config
    stages = tuple(f"encoder.stages.{number}" for number in range(len(config.hidden_sizes)))
    return Layout(
        owner="encoder",
        blocks=stages,
        final=stages[-1],
        widths=(config.embedding_size, *config.hidden_sizes),
        unused=(),
        causal=False,
        find_parts=lambda: [_NO_PARTS] * len(stages),
        holds_maps=True,
    )
