"""All that is used of transformers' private or unstable parts.

Each is looked up when it is needed, so a release that renames one stops only the feature that needs it.
"""

import copy
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from layerprobe.errors import LayerprobeError

_STREAMING = "reading weights from disk on demand (`--stream`)"


def _missing(name: str, feature: str) -> LayerprobeError:
    return LayerprobeError(
        f"transformers {transformers.__version__} has no {name}, which is needed for {feature}. "
        "Do without that, upgrade layerprobe, or install an earlier transformers."
    )


def _attribute(owner: Any, name: str, feature: str) -> Any:
    if not hasattr(owner, name):
        raise _missing(name, feature)
    return getattr(owner, name)


def _imported(path: str, feature: str) -> Any:
    module, _, name = path.rpartition(".")
    try:
        return getattr(import_module(f"transformers.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise _missing(path, feature) from error


def built(architecture: Any, config: Any, dtype: torch.dtype) -> Any:
    """A network of this class in this precision. The config becomes its own."""
    if not hasattr(architecture, "_from_config") and dtype == torch.get_default_dtype():
        _set_precision(config, dtype)
        return architecture(config)
    return _attribute(architecture, "_from_config", "half precision (`--dtype`)")(config, dtype=dtype)


def _set_precision(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _set_precision(part, dtype)


def precision_exceptions(network: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Patterns of the weights that stay in float32 when the rest are loaded in `dtype`."""
    if dtype == torch.float32:
        return {}
    return _attribute(network, "_get_dtype_plan", "half precision (`--dtype`)")(dtype)


def initialise_only(network: Any, paths: set[str]) -> None:
    """Draw the weights of the modules at these paths, and of the network itself."""
    for path, module in network.named_modules():
        module._is_hf_initialized = bool(path) and path not in paths
    network.initialize_weights()
    if not network._is_hf_initialized:  # it keeps count in another way, and would skip later draws
        raise _missing("_is_hf_initialized", "the untrained twin (`--no-untrained` leaves it out)")


def rescale_layers(rwkv: nn.Module) -> None:
    _attribute(rwkv, "_rescale_layers", "RWKV models")()


def attention_kernel(config: Any) -> str | None:
    """None if it cannot be told."""
    return getattr(config, "_attn_implementation", None)


def activation_classes(*names: str) -> tuple[type, ...]:
    """Those that this release has. They are only swapped for faster ones, so any may be missing."""
    try:
        module = import_module("transformers.activations")
    except ImportError:
        return ()
    return tuple(getattr(module, name) for name in names if hasattr(module, name))


def reads_quantisation(quantisation: dict[str, Any]) -> bool:
    quantizer = _imported("quantizers.AutoHfQuantizer", "quantised checkpoints")
    try:
        return _attribute(quantizer, "supports_quant_method", "quantised checkpoints")(quantisation)
    except ValueError:  # it names no method
        return False


def unpacks_weights(quantisation: dict[str, Any], device: torch.device) -> bool:
    """Whether loading on this machine widens a quantised checkpoint, as it does where a kernel is missing."""
    try:
        quantizers = _imported("quantizers.AutoHfQuantizer", "quantised checkpoints")
        quantizer = quantizers.from_config(copy.deepcopy(quantisation), pre_quantized=True)
        quantizer.validate_environment(device_map={"": device}, weights_only=True)
    except Exception:  # it cannot be loaded here at all, and loading will say why
        return False
    if quantisation.get("quant_method") == "compressed-tensors":  # it unpacks them on the first pass
        return not getattr(quantizer, "use_fp8_kernel", False)
    return bool(getattr(quantizer.quantization_config, "dequantize", False))


def creating_on_meta() -> AbstractContextManager:
    """Lets a constructor compute the few numbers that it needs while its weights have no values."""
    return _imported("initialization.meta_device_safe_creation_ops", _STREAMING)()


def file_if_any(name: str, file: str, revision: str | None) -> str | None:
    """The path of a checkpoint's file, downloaded if need be."""
    cached_file = _imported("utils.cached_file", f"adapters and {_STREAMING}")
    return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def shard_files(name: str, index: str, revision: str | None) -> list[Path]:
    paths, _ = _imported("utils.hub.get_checkpoint_shard_files", _STREAMING)(name, index, revision=revision)
    return list(map(Path, paths))


def saved_tensors(path: Path, device: str) -> dict[str, Tensor]:
    return _imported("modeling_utils.load_state_dict", _STREAMING)(path, map_location=device)


def safetensors_types() -> dict[str, torch.dtype]:
    return _imported("modeling_utils.str_to_torch_dtype", _STREAMING)


class LoadingRules(NamedTuple):
    """How transformers gets from a checkpoint's names to a network's."""

    renamings: list[Any]
    converters: list[Any]
    key_order: Any
    rename: Any


def loading_rules(network: Any) -> LoadingRules:
    names = ("WeightRenaming", "WeightConverter", "dot_natural_key", "rename_source_key")
    renaming, converter, key_order, rename = (
        _imported(f"core_model_loading.{name}", _STREAMING) for name in names
    )
    rules = _imported("conversion_mapping.get_model_conversion_mapping", _STREAMING)(network)
    renamings, converters = (
        [rule for rule in rules if isinstance(rule, kind)] for kind in (renaming, converter)
    )
    return LoadingRules(renamings, converters, key_order, rename)


def converted_tensors(
    converter: Any, target: str, sources: list[tuple[str, str, Tensor]], network: Any
) -> dict[str, Tensor]:
    """Merge or split saved tensors, each given with its name and the pattern it matched. Uses up the converter."""
    for key, pattern, tensor in sources:
        _attribute(converter, "add_tensor", _STREAMING)(target, key, pattern, tensor)
    sources.clear()  # so that the converter can free each tensor
    results = _attribute(converter, "convert", _STREAMING)(target, model=network, config=network.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}
