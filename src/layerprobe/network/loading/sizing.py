"""How much memory a model needs, from its config alone, and so in which precision and how it is loaded."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import nn

from layerprobe.devices import choose_device, free_memory
from layerprobe.folders import size_text
from layerprobe.network.discovery import base_of
from layerprobe.network.internals import built, creating_on_meta, unpacks_weights
from layerprobe.progress import log
from layerprobe.settings.model import LoadSettings

_USABLE_SHARE = 0.8  # of free memory; the rest is for activations and fitting


@dataclass(frozen=True)
class Size:
    """In numbers of values. All are 0 for a network that cannot be measured without loading it."""

    weights: int = 0
    block: int = 0  # the largest
    depth: int = 0
    width: int = 0
    widest: int = 0  # of any projection in a block, which is about that of the MLP's neurons
    embeddings: int = 0  # which quantising leaves as they are


@dataclass(frozen=True)
class Placement:
    """The precision that a model would run in, and the room for it."""

    size: Size
    dtype: str
    device: torch.device
    free: int  # bytes
    is_loaded: bool = False  # whether it is already in memory
    packed_bits: int | None = None  # of each weight of a block, if the checkpoint is quantised
    is_unpacked: bool = False  # whether loading widens those to `dtype`
    notes: tuple[str, ...] = ()

    @property
    def bytes(self) -> int:
        if not self.packed_bits or self.is_unpacked:
            return self.twin_bytes
        packed = self.size.weights - self.size.embeddings
        return packed * self.packed_bits // 8 + self.size.embeddings * getattr(torch, self.dtype).itemsize

    @property
    def twin_bytes(self) -> int:
        """An untrained twin is never quantised."""
        return self.size.weights * getattr(torch, self.dtype).itemsize

    def has_room(self, *, with_twin: bool = False) -> bool:
        needed = (0 if self.is_loaded else self.bytes) + (self.twin_bytes if with_twin else 0)
        return needed <= _USABLE_SHARE * self.free


def place_checkpoint(config: Any, settings: LoadSettings) -> Placement:
    """For a model of text."""
    device = choose_device(settings.device)
    try:
        size = size_of(skeleton_of(headless_loader(config), config, "float32", settings.trust_remote_code))
    except Exception as error:  # if the model itself is at fault, loading it will say how
        log.debug("The model cannot be measured: %s", error)
        size = Size()
    plain = Placement(size, "float32", device, _free_for(device, spread=bool(settings.device_map)))
    if quantisation := quantisation_of(config):
        is_unpacked = unpacks_weights(quantisation, device)
        plain = replace(plain, packed_bits=_bits_of(quantisation), is_unpacked=is_unpacked)
    return in_best_precision(plain, config, settings)


def in_best_precision(plain: Placement, config: Any, settings: LoadSettings) -> Placement:
    """`plain` is in float32. Without --dtype, the CPU keeps that if it fits, and a GPU gets what auto gives."""
    if settings.dtype not in (None, "auto"):
        return replace(plain, dtype=settings.dtype)
    saved, is_cpu = _saved_precision(config), plain.device.type == "cpu"
    if saved == "float32" or (settings.dtype is None and is_cpu and plain.has_room()):
        return plain
    if not computes_in(saved, plain.device):
        note = f"This device has no {saved} arithmetic, so the model runs in float32."
        return replace(plain, notes=(note,))
    if plain.has_room():
        note = (
            f"The model runs in its checkpoint's own precision, {saved}. For float32, add `--dtype float32`."
        )
    else:
        note = (
            f"In float32 the model would need {size_text(plain.bytes)} of memory, and {size_text(plain.free)} is "
            f"free, so it runs in its checkpoint's own precision, {saved}."
        )
    return replace(plain, dtype=saved, notes=() if settings.dtype else (note,))


def place_loaded(network: Any, settings: LoadSettings) -> Placement:
    own = str(network.dtype).removeprefix("torch.")
    device = network.device if settings.device == "auto" else choose_device(settings.device)
    free = _free_for(device, spread=len(getattr(network, "hf_device_map", None) or ()) > 1)
    dtype = own if settings.dtype in (None, "auto") else settings.dtype
    return Placement(size_of(base_of(network)), dtype, device, free, is_loaded=True)


def computes_in(dtype: str, device: torch.device) -> bool:
    """Whether the device has instructions for this half precision. Without them it is slower than float32."""
    if device.type == "cuda":
        return dtype == "float16" or torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "mps":
        return dtype == "float16" or torch.backends.mps.is_macos_or_newer(14, 0)
    if dtype == "bfloat16":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.cpu._is_amx_fp16_supported()


def _saved_precision(config: Any) -> str:
    saved = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
    return saved if saved in ("bfloat16", "float16") else "float32"


def _free_for(device: torch.device, *, spread: bool) -> int:
    if spread and device.type == "cuda":
        return sum(free_memory(torch.device("cuda", index)) for index in range(torch.cuda.device_count()))
    return free_memory(device)


def quantisation_of(config: Any) -> dict[str, Any] | None:
    """Its settings; None for an ordinary checkpoint."""
    found: Any = getattr(config, "quantization_config", None)
    found = found or getattr(config.get_text_config(), "quantization_config", None)
    return found.to_dict() if hasattr(found, "to_dict") else found


def _bits_of(quantisation: dict[str, Any]) -> int:
    """About how many each weight takes."""
    is_4_bit = quantisation.get("load_in_4bit") or "4" in str(quantisation.get("quant_method"))
    stated = quantisation.get("bits")
    return stated if isinstance(stated, int) else 4 if is_4_bit else 8


def headless_loader(config: Any) -> Any:
    """AutoModel, unless that would add a decoder to an encoder that was saved alone, such as T5's."""
    encoder = type(config).__name__.removesuffix("Config") + "EncoderModel"
    is_alone = encoder in (config.architectures or ()) or not config.is_encoder_decoder
    return getattr(transformers, encoder, transformers.AutoModel) if is_alone else transformers.AutoModel


def skeleton_of(loader: Any, config: Any, dtype: str, trust_remote_code: bool) -> Any:
    """The network on the meta device, where it has shapes and no values."""
    options = {"dtype": getattr(torch, dtype), "trust_remote_code": trust_remote_code}
    with torch.device("meta"), creating_on_meta():
        if issubclass(loader, transformers.PreTrainedModel):
            return built(loader, copy.deepcopy(config), options["dtype"]).eval()
        return loader.from_config(copy.deepcopy(config), **options).eval()


def size_of(network: Any) -> Size:
    text = network.config.get_text_config()
    blocks = [block for own in network.modules() if isinstance(own, nn.ModuleList) for block in own]
    largest = max((block for block in blocks if block is not None), key=_count, default=network)
    width = getattr(text, "hidden_size", 0)
    return Size(
        weights=network.num_parameters(),
        block=_count(largest),
        depth=getattr(text, "num_hidden_layers", 0),
        width=width,
        widest=max((max(weight.shape) for weight in largest.parameters() if weight.ndim == 2), default=width),
        embeddings=sum(_count(own) for own in network.modules() if isinstance(own, nn.Embedding)),
    )


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
