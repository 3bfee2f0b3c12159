"""A name, a folder or a loaded pair becomes a `MediaModel`, for images or for sound."""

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
from layerprobe.network.loading.casting import checked_pair, name_of, private_network
from layerprobe.network.loading.checkpoints import (
    checked_name,
    commit_of,
    lacks_any_weight,
    origin_of,
    read_config,
    read_whole,
)
from layerprobe.network.loading.failures import explaining_failure, quiet_transformers
from layerprobe.network.loading.sizing import (
    Placement,
    Size,
    in_best_precision,
    place_loaded,
    size_of,
    skeleton_of,
)
from layerprobe.network.media.audio import ONLY_IN_TRAINING, AudioModel
from layerprobe.network.media.families import is_classifier, media_trunk
from layerprobe.network.media.model import MediaModel
from layerprobe.network.media.vision import ImageModel
from layerprobe.network.recording import searching_for
from layerprobe.progress import log
from layerprobe.settings.model import LoadSettings

_NETWORKS: dict[Medium, type[MediaModel]] = {"image": ImageModel, "clip": AudioModel}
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
        trunk = media_trunk(checked_pair(source, medium)[0])
        return replace(place_loaded(trunk, settings), size=_size_of(trunk))
    name = checked_name(source)
    with quiet_transformers():
        config = read_config(name, settings, medium)
        with explaining_failure(name, config, settings, medium):
            return _placement(config, settings)


def _placement(config: Any, settings: LoadSettings) -> Placement:
    device = choose_device(settings.device)
    skeleton = skeleton_of(transformers.AutoModel, config, "float32", settings.trust_remote_code)
    plain = Placement(_size_of(media_trunk(skeleton)), "float32", device, free_memory(device))
    return in_best_precision(plain, config, settings)


def _size_of(trunk: Any) -> Size:
    if trunk.config.model_type != "resnet":
        return size_of(trunk)
    widths = [trunk.config.embedding_size, *trunk.config.hidden_sizes]
    return replace(size_of(trunk), depth=len(widths) - 1, width=sum(widths) // len(widths))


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
        placement = _placement(config, settings)
        for note in placement.notes:
            log.info("%s", note)
        network, missing = read_whole(name, loader, own_config, settings, placement.dtype)
    trunk, sites = media_trunk(network), _find_sites(network, processor, medium)
    needed = {key for key in missing if not key.endswith(ONLY_IN_TRAINING)}
    if lacks_any_weight(name, network, trunk, sites, needed) or not is_classifier(type(network).__name__):
        network = trunk
    revision = commit_of(name, settings.revision)
    return _NETWORKS[medium](name, sites, network, processor, revision=revision, reloadable=True)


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


def _wrap_objects(source: Any, medium: Medium, settings: LoadSettings) -> MediaModel:
    original, given = checked_pair(source, medium)
    name, processor = name_of(original), copy.deepcopy(getattr(given, _PROCESSOR_NAMES[medium], given))
    network = private_network(original, settings)
    return _NETWORKS[medium](name, _find_sites(network, processor, medium), network, processor)


def _find_sites(network: Any, processor: Any, medium: Medium) -> Layout:
    remedy = "Check that its processor is its own, or record its modules by name with layerprobe.capture."
    with searching_for(f"the layers of {type(network).__name__}", remedy):
        return _NETWORKS[medium].find_sites(network, processor)
