"""The network for sound: Whisper's encoder, and wav2vec2 with its kin."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from layerprobe.media.file import MediaFile, decoder_of
from layerprobe.network.batches import FileIds
from layerprobe.network.clone import share_weights
from layerprobe.network.discovery import find_layers
from layerprobe.network.layout import Layout
from layerprobe.network.media.families import media_trunk
from layerprobe.network.media.model import MediaModel, for_trunk
from layerprobe.network.recording import TrialInputs

_TRIAL_SAMPLES = 3200
_TRIAL_FRAMES = 10
_WHISPER_STRIDE = 2  # log-mel frames for each of the encoder's
ONLY_IN_TRAINING = "masked_spec_embed"  # often not saved, and then drawn at random on every load


@dataclass(frozen=True, eq=False, repr=False)
class AudioModel(MediaModel):
    """A position is a frame. Whisper pads every clip to one length, and the others are never given padding."""

    medium = "clip"

    @classmethod
    def find_sites(cls, network: Any, processor: Any) -> Layout:
        trunk = share_weights(media_trunk(network), keep_hooks=False)
        arguments = _trial_arguments(trunk, processor)
        if _is_whisper(trunk):
            arguments = _shortened(trunk, arguments)
        layout = find_layers(trunk, TrialInputs.of_files(trunk, arguments))
        return replace(layout, unused=(*layout.unused, ONLY_IN_TRAINING))

    @property
    def max_tokens(self) -> int | None:
        return self.trunk.config.max_source_positions if _is_whisper(self.trunk) else None

    @property
    def most_seconds(self) -> float:
        """Of Whisper's input."""
        return self.processor.n_samples / self.processor.sampling_rate

    def length(self, file: MediaFile) -> int:
        samples = file.samples_at(self.processor.sampling_rate)
        if _is_whisper(self.trunk):
            return -(-samples // (self.processor.hop_length * _WHISPER_STRIDE))
        config = self.trunk.config
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            samples = max(0, (samples - kernel) // stride + 1)
        return samples

    def trial_arguments(self) -> dict[str, Any]:
        return _trial_arguments(self.trunk, self.processor)

    def _prepared(self, files: Sequence[MediaFile]) -> dict[str, Any]:
        sounds, rate = decoder_of(self.medium), self.processor.sampling_rate
        return _processed(self.trunk, self.processor, [sounds.samples(file, rate) for file in files])

    def _shape(self, sequence: FileIds) -> tuple[int, Hashable]:
        if self.max_tokens:
            return self.max_tokens, 0
        # Padding would enter the normalisation of the first convolution, whatever mask came with it.
        return len(sequence), sequence.file.samples_at(self.processor.sampling_rate)


def _is_whisper(trunk: Any) -> bool:
    return trunk.config.model_type == "whisper"


def _processed(trunk: Any, processor: Any, clips: list[np.ndarray]) -> dict[str, Any]:
    return for_trunk(trunk, processor(clips, sampling_rate=processor.sampling_rate, return_tensors="pt"))


def _trial_arguments(trunk: Any, processor: Any) -> dict[str, Any]:
    """Two fixed chirps."""
    phases = np.arange(_TRIAL_SAMPLES) ** 2 / _TRIAL_SAMPLES
    return _processed(trunk, processor, [np.sin(phases * speed).astype(np.float32) for speed in (1, 1.5)])


def _shortened(clone: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Make a clone of Whisper read a few frames. A record of all 1,500 at every module would take gigabytes."""
    clone.config.max_source_positions = _TRIAL_FRAMES
    clone.embed_positions = nn.Embedding.from_pretrained(clone.embed_positions.weight[:_TRIAL_FRAMES])
    return {name: features[..., : _TRIAL_FRAMES * _WHISPER_STRIDE] for name, features in arguments.items()}
