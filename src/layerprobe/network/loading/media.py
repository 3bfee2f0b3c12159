"""A name, a folder or a loaded object becomes a backbone for images or for sound."""

import copy
from dataclasses import replace
from os import PathLike
from typing import Any

import transformers

from layerprobe.devices import choose_device, free_memory
from layerprobe.errors import LayerprobeError
from layerprobe.media.file import Medium
from layerprobe.network.layout import Layout
from layerprobe.network.loading.adapters import find_adapter
from layerprobe.network.loading.checkpoints import origin_of, read_whole
from layerprobe.network.loading.failures import require_input
from layerprobe.network.loading.sizing import Placement, Size, place_loaded, size_of, skeleton_of
from layerprobe.network.loading.text import (
    checked_name,
    commit_of,
    explaining_failure,
    lacks_any_weight,
    private_network,
    quiet_transformers,
    read_config,
)
from layerprobe.network.media.audio import ONLY_IN_TRAINING, AudioModel
from layerprobe.network.media.families import INPUT_NAMES, is_classifier, media_trunk
from layerprobe.network.media.model import MediaModel
from layerprobe.network.media.vision import ImageModel
from layerprobe.network.recording import searching_for
from layerprobe.settings.model import LoadSettings

_BACKBONES: dict[Medium, type[MediaModel]] = {"image": ImageModel, "clip": AudioModel}
_PROCESSOR_NAMES: dict[Medium, str] = {"image": "image_processor", "clip": "feature_extractor"}


def load_media_model(
    source: Any, medium: Medium, settings: LoadSettings, *, with_head: bool = False
) -> MediaModel:
    """Load a checkpoint, or wrap a (model, processor) pair without changing either."""
    with quiet_transformers():
        if isinstance(source, str | PathLike):
            return _load_checkpoint(checked_name(source), medium, settings, with_head)
        return _wrap_objects(source, medium, settings)


def measure_media_model(source: Any, medium: Medium, settings: LoadSettings) -> Placement:
    """The size of its trunk. Of a checkpoint, only the config is read."""
    if not isinstance(source, str | PathLike):
        trunk = media_trunk(_checked_pair(source, medium)[0])
        return replace(place_loaded(trunk, settings), size=_size_of(trunk))
    name, device = checked_name(source), choose_device(settings.device)
    with quiet_transformers():
        config = read_config(name, settings, medium)
        with explaining_failure(name, config, settings, medium):
            skeleton = skeleton_of(transformers.AutoModel, config, "float32", settings.trust_remote_code)
    return Placement(_size_of(media_trunk(skeleton)), _precision(settings), device, free_memory(device))


def _size_of(trunk: Any) -> Size:
    if trunk.config.model_type != "resnet":
        return size_of(trunk)
    widths = [trunk.config.embedding_size, *trunk.config.hidden_sizes]
    return replace(size_of(trunk), depth=len(widths) - 1, width=sum(widths) // len(widths))


def _precision(settings: LoadSettings) -> str:
    return "float32" if settings.dtype in (None, "auto") else settings.dtype


def _load_checkpoint(name: str, medium: Medium, settings: LoadSettings, with_head: bool) -> MediaModel:
    config = read_config(name, settings, medium)
    with explaining_failure(name, config, settings, medium):
        if find_adapter(name, settings.revision):
            raise LayerprobeError(
                f"{name} is an adapter. Merge it into its base model with peft's merge_and_unload(), and save "
                "the result with its processor."
            )
        processor = _load_processor(name, medium, origin_of(settings))
        loader, own_config = _loader(config, medium, with_head)
        network, missing = read_whole(name, loader, own_config, settings, _precision(settings))
    trunk, sites = media_trunk(network), _find_sites(network, processor, medium)
    needed = {key for key in missing if not key.endswith(ONLY_IN_TRAINING)}
    if lacks_any_weight(name, network, trunk, sites, needed) or not is_classifier(type(network).__name__):
        network = trunk
    revision = commit_of(name, settings.revision)
    return _BACKBONES[medium](name, sites, network, processor, revision=revision, reloadable=True)


def _load_processor(name: str, medium: Medium, origin: dict[str, Any]) -> Any:
    if medium == "clip":
        return transformers.AutoFeatureExtractor.from_pretrained(name, **origin)
    # Always Pillow's, so that the states do not depend on whether torchvision is installed.
    return transformers.AutoImageProcessor.from_pretrained(name, backend="pil", **origin)


def _loader(config: Any, medium: Medium, with_head: bool) -> tuple[Any, Any]:
    """The class that loads the checkpoint, and the config that it takes."""
    if with_head and any(map(is_classifier, config.architectures or ())):
        if medium == "image":
            return transformers.AutoModelForImageClassification, config
        return transformers.AutoModelForAudioClassification, config
    if config.model_type == "clip":
        return transformers.CLIPVisionModel, config.vision_config
    return transformers.AutoModel, config


def _checked_pair(source: Any, medium: Medium) -> tuple[Any, Any]:
    pair = source if isinstance(source, tuple | list) else ()
    if len(pair) != 2 or not isinstance(pair[0], transformers.PreTrainedModel):
        raise LayerprobeError(
            f"A model of {INPUT_NAMES[medium]} must be a Hugging Face name, a folder, or a loaded "
            "(model, processor) pair. For any other torch module, use layerprobe.capture."
        )
    require_input(_name_of(pair[0]), pair[0].config, medium)
    return pair[0], pair[1]


def _name_of(network: Any) -> str:
    return network.name_or_path or type(network).__name__


def _wrap_objects(source: Any, medium: Medium, settings: LoadSettings) -> MediaModel:
    original, given = _checked_pair(source, medium)
    name, processor = _name_of(original), copy.deepcopy(getattr(given, _PROCESSOR_NAMES[medium], given))
    network = private_network(original, name, settings)
    return _BACKBONES[medium](name, _find_sites(network, processor, medium), network, processor)


def _find_sites(network: Any, processor: Any, medium: Medium) -> Layout:
    remedy = "Check that its processor is its own, or record its modules by name with layerprobe.capture."
    with searching_for(f"the layers of {type(network).__name__}", remedy):
        return _BACKBONES[medium].find_sites(network, processor)
