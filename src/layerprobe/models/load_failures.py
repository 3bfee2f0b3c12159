"""Why a checkpoint did not load, each cause with its own remedy."""

from contextlib import suppress
from typing import Any

import transformers

from layerprobe.devices import is_out_of_memory
from layerprobe.models.quantised import UNQUANTISED, quantisation_of
from layerprobe.settings.model import LoadSettings

_OTHER_INPUTS = {"pixel_values": "images", "input_values": "sound", "input_features": "sound"}


def explain_failure(error: Exception, name: str, config: Any, settings: LoadSettings) -> str:
    """Finishes the sentence "Cannot load the model: ...". `config` is None if even that was not read."""
    if "gated repo" in str(error):
        return (
            "it is gated. Ask for access on its Hugging Face page, then sign in with `hf auth login` "
            "or set HF_TOKEN."
        )
    if is_out_of_memory(error):
        return f"it does not fit in the device's memory. {_memory_remedy(settings)}"
    if "trust_remote_code" in str(error):
        return "it needs to run its own code. If you trust its authors, add --trust-remote-code."
    if config is not None and (quantisation := quantisation_of(config)):
        return (
            f"it is quantised ({quantisation.get('quant_method', 'bitsandbytes')}), and its library says: "
            f"{_first_line(error)}. See to that, or {UNQUANTISED}."
        )
    if reads := _other_input(config):
        return (
            f"it reads {reads}, not text. Record its states with layerprobe.capture and probe them with "
            "sweep_arrays."
        )
    if settings.device_map and "accelerate" in str(error):
        return "--device-map needs the accelerate package: install layerprobe[multi-gpu]."
    return f"{_first_line(error)}. Check the name or folder, --revision, and your connection."


def _memory_remedy(settings: LoadSettings) -> str:
    """Only what has not been tried."""
    remedies = []
    if settings.dtype in (None, "auto", "float32"):
        remedies.append("--dtype bfloat16")
    if settings.device != "cpu":
        remedies += ["--device cpu"] if settings.device_map else ["--device-map auto", "--device cpu"]
    return f"Try {' or '.join([*remedies, 'a smaller model'])}."


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def _other_input(config: Any) -> str | None:
    with suppress(KeyError, ValueError, ImportError, AttributeError):
        return _OTHER_INPUTS.get(transformers.MODEL_MAPPING[type(config)].main_input_name)
    return None
