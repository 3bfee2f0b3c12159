"""The network that some data calls for, and that data as it reads it."""

from collections.abc import Sequence
from os import PathLike
from statistics import median_high
from typing import Any

from layerprobe.devices import free_memory
from layerprobe.errors import LayerprobeError
from layerprobe.media.file import Medium
from layerprobe.network.loading.checkpoints import checked_name, checkpoint_config
from layerprobe.network.loading.failures import explaining_failure, needing_memory, quiet_transformers
from layerprobe.network.loading.media import load_media_model, measure_media_model
from layerprobe.network.loading.sizing import Placement, Size
from layerprobe.network.loading.text import HeadWanted, as_pair, load_model, measure_model
from layerprobe.network.media.encoding import encode_files, encode_tensors
from layerprobe.network.media.families import READS, is_media_network
from layerprobe.network.media.model import MediaModel
from layerprobe.network.network import Network
from layerprobe.network.pretrained import Pretrained
from layerprobe.network.text.alignment import Encoding, encode
from layerprobe.network.text.model import TextModel
from layerprobe.network.untrained import untrained_copy, untrained_twin
from layerprobe.passage import Passage
from layerprobe.results.provenance import Unit
from layerprobe.settings.model import LoadSettings, ModelSettings


def load_network(
    source: Any,
    medium: Medium | None,
    settings: LoadSettings,
    *,
    with_head: HeadWanted = False,
    on_demand: bool | None = None,
) -> Network:
    """For files or tensors of this medium, or for texts where there is none. See `load_model` for `on_demand`."""
    if is_own(source):
        return _own_network(source, medium, settings)
    if medium in (None, "input"):
        return load_model(source, settings, with_head=with_head, on_demand=on_demand, reads_ids=bool(medium))
    return load_media_model(source, medium, settings, with_head=bool(with_head))


def measure_network(source: Any, medium: Medium | None, settings: LoadSettings) -> Placement:
    """Its size, and the precision that it would run in. Nothing is loaded or run."""
    if is_own(source):
        return _placement_of(_own_network(source, medium, settings))
    if medium in (None, "input"):
        return measure_model(as_pair(source) if medium else source, settings)
    return measure_media_model(source, medium, settings)


def is_own(source: Any) -> bool:
    """Whether this is a user's own module, as a Network."""
    return isinstance(source, Network) and not isinstance(source, Pretrained)


def can_stream(source: Any, medium: Medium | None) -> bool:
    return medium in (None, "input") and not is_own(source)


def _own_network(source: Network, medium: Medium | None, settings: LoadSettings) -> Network:
    if medium != "input":
        raise LayerprobeError(
            f"{source.name} is a Network, which reads tensors, and this data holds {medium or 'text'}s. Give a "
            'dict such as {"input": x, "y": y}, with a row of numbers in x for each input.'
        )
    if settings.revision or settings.device_map or settings.dtype not in (None, "auto", source.dtype):
        raise LayerprobeError(
            f"{source.name} runs as it is, in {source.dtype}, so `--revision`, `--device-map` and `--dtype` do "
            "not apply. Convert or move the module yourself."
        )
    return source.afresh()


def _placement_of(network: Network) -> Placement:
    """Its width is an estimate, since that of a layer shows only in a pass."""
    weights = list(network.module.parameters())
    width = median_high([len(weight) for weight in weights if weight.ndim] or [0])
    size = Size(sum(weight.numel() for weight in weights), 0, network.layout.depth, width, width)
    return Placement(size, network.dtype, network.device, free_memory(network.device), is_loaded=True)


def reads_files(source: Any, settings: LoadSettings) -> bool:
    """Whether this is a model of images or sound. Of a checkpoint, only the config is read."""
    if isinstance(source, str | PathLike):
        name = checked_name(source)
        with quiet_transformers(), explaining_failure(name, None, settings):
            return checkpoint_config(name, settings).model_type in READS
    network = source[0] if isinstance(source, tuple | list) and source else None
    return is_media_network(network)


def reads_only_numbers(source: Any) -> bool:
    """Whether this is a Network, or a loaded model that came without a tokenizer."""
    pair = as_pair(source)
    return is_own(source) or (isinstance(pair, tuple | list) and len(pair) == 2 and pair[1] is None)


def untrained_network(model: Network, seed: int) -> Network:
    if isinstance(model, TextModel):
        return untrained_twin(model, seed)
    with quiet_transformers(), needing_memory(f"An untrained copy of {model.name}", "Add `--no-untrained`."):
        return model.untrained(seed) if isinstance(model, MediaModel) else untrained_copy(model, seed)


def encode_inputs(
    model: Network,
    passages: Sequence[Passage],
    unit: Unit,
    settings: ModelSettings,
    *,
    samples: int = 5,
    mask: bool = False,
) -> Encoding:
    if model.medium == "input":
        return encode_tensors(model, passages, unit == "position", settings)
    if isinstance(model, TextModel):
        return encode(model, passages, unit, settings, samples=samples, mask=mask)
    assert isinstance(model, MediaModel)
    return encode_files(model, [passage.file for passage in passages if passage.file], settings)
