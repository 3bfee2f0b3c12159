"""A checkpoint's network: all in memory, or with its weights left on disk."""

from contextlib import suppress
from typing import Any

import torch
import transformers

from layerprobe.devices import choose_device
from layerprobe.errors import LayerprobeError
from layerprobe.folders import size_text
from layerprobe.models.on_demand.checkpoint import attach_checkpoint
from layerprobe.models.on_demand.files import CheckpointFiles, OnlyWhole
from layerprobe.models.sizing import place_checkpoint, skeleton_of
from layerprobe.progress import log
from layerprobe.settings.model import LoadSettings


def origin_of(settings: LoadSettings) -> dict[str, Any]:
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}


def read_network(
    name: str, loader: Any, config: Any, settings: LoadSettings, on_demand: bool | None
) -> tuple[Any, set[str]]:
    """The network, and the names of the weights that its checkpoint lacks. See `load_model` for `on_demand`."""
    if on_demand is False and settings.dtype not in (None, "auto"):
        return _read_whole(name, loader, settings, settings.dtype)
    placement = place_checkpoint(config, settings)
    for note in placement.notes:
        log.info("%s", note)
    needs = f"{name} needs {size_text(placement.bytes)} of memory, and {size_text(placement.free)} is free"
    if on_demand is None and not placement.has_room(copies=1) and settings.device_map is None:
        log.warning("%s. Its weights are read from disk for every batch, which is slow.", needs)
        on_demand = True
    if on_demand:
        try:
            return _read_on_demand(name, loader, config, settings, placement.dtype)
        except OnlyWhole as why:
            if not placement.has_room(copies=1):
                raise LayerprobeError(
                    f"{needs}. It cannot be read a block at a time, because {why}."
                ) from None
            log.info("%s is loaded whole, because %s.", name, why)
    return _read_whole(name, loader, settings, placement.dtype)


def _read_whole(name: str, loader: Any, settings: LoadSettings, dtype: str) -> tuple[Any, set[str]]:
    network, report = loader.from_pretrained(
        name,
        dtype=getattr(torch, dtype),
        device_map=settings.device_map,
        output_loading_info=True,
        **origin_of(settings),
    )
    if settings.device_map is None:
        network.to(choose_device(settings.device))
    return network, set(report["missing_keys"])


def _read_on_demand(
    name: str, loader: Any, config: Any, settings: LoadSettings, dtype: str
) -> tuple[Any, set[str]]:
    files = CheckpointFiles(name, settings.revision, config)
    network = skeleton_of(loader, config, dtype, settings.trust_remote_code)
    missing = attach_checkpoint(network, files, choose_device(settings.device))
    if network.can_generate():
        with suppress(OSError):  # it has none, and the config's settings stand
            network.generation_config = transformers.GenerationConfig.from_pretrained(
                name, revision=settings.revision
            )
    return network, missing
