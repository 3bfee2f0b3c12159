"""The network that some data calls for, and that data as it reads it."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from layerprobe.media.file import Medium
from layerprobe.network.loading.checkpoints import checked_name, checkpoint_config
from layerprobe.network.loading.failures import explaining_failure, needing_memory, quiet_transformers
from layerprobe.network.loading.media import load_media_model
from layerprobe.network.loading.text import HeadWanted, load_model
from layerprobe.network.media.encoding import encode_files
from layerprobe.network.media.families import READS, is_media_network
from layerprobe.network.media.model import MediaModel
from layerprobe.network.pretrained import Pretrained
from layerprobe.network.text.alignment import Encoding, encode
from layerprobe.network.text.model import TextModel
from layerprobe.network.untrained import untrained_twin
from layerprobe.passage import Passage
from layerprobe.results.provenance import Unit
from layerprobe.settings.model import LoadSettings, ModelSettings


def load_network(
    source: Any, medium: Medium | None, settings: LoadSettings, *, with_head: HeadWanted = False
) -> Pretrained:
    """For files of this medium, or for texts where there is none."""
    if medium is None:
        return load_model(source, settings, with_head=with_head)
    return load_media_model(source, medium, settings, with_head=bool(with_head))


def reads_files(source: Any, settings: LoadSettings) -> bool:
    """Whether this is a model of images or sound. Of a checkpoint, only the config is read."""
    if isinstance(source, str | PathLike):
        name = checked_name(source)
        with quiet_transformers(), explaining_failure(name, None, settings):
            return checkpoint_config(name, settings).model_type in READS
    network = source[0] if isinstance(source, tuple | list) and source else None
    return is_media_network(network)


def untrained_network(model: Pretrained, seed: int) -> Pretrained:
    if isinstance(model, TextModel):
        return untrained_twin(model, seed)
    assert isinstance(model, MediaModel)
    with quiet_transformers(), needing_memory(f"An untrained copy of {model.name}", "Add `--no-untrained`."):
        return model.untrained(seed)


def encode_inputs(
    model: Pretrained,
    passages: Sequence[Passage],
    unit: Unit,
    settings: ModelSettings,
    *,
    samples: int = 5,
    mask: bool = False,
) -> Encoding:
    if isinstance(model, TextModel):
        return encode(model, passages, unit, settings, samples=samples, mask=mask)
    assert isinstance(model, MediaModel)
    return encode_files(model, [passage.file for passage in passages if passage.file], settings)
