"""Why a model did not load, each cause with its own remedy, in place of transformers' own reports."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import transformers
from transformers.utils import logging as transformers_logging

from layerprobe.devices import is_out_of_memory
from layerprobe.errors import LayerprobeError
from layerprobe.media.file import Medium
from layerprobe.network.internals import reads_quantisation
from layerprobe.network.loading.sizing import quantisation_of
from layerprobe.network.media.families import FAMILY_NAMES, INPUT_NAMES, READS
from layerprobe.settings.model import LoadSettings

_OTHER_INPUTS = {"pixel_values": "images", "input_values": "sound", "input_features": "sound"}

UNQUANTISED = "use the checkpoint that it was made from, which `--stream` runs in little memory"


@contextmanager
def explaining_failure(
    name: str, config: Any, settings: LoadSettings, medium: Medium | None = None
) -> Iterator[None]:
    try:
        yield
    except LayerprobeError:
        raise
    except Exception as error:  # every backend, from the hub to a weights parser, has its own types
        cause = _cause(error, config, settings, medium)
        raise LayerprobeError(f"Cannot load the model {name!r}: {cause}") from error


def _cause(error: Exception, config: Any, settings: LoadSettings, medium: Medium | None = None) -> str:
    """Finishes the sentence "Cannot load the model: ...". `config` is None if even that was not read."""
    if "gated repo" in str(error):
        return (
            "it is gated. Ask for access on its Hugging Face page, then sign in with `hf auth login` "
            "or set HF_TOKEN."
        )
    if is_out_of_memory(error):
        return f"it does not fit in the device's memory. {_memory_remedy(settings, can_stream=not medium)}"
    if "trust_remote_code" in str(error):
        return "it needs to run its own code. If you trust its authors, add `--trust-remote-code`."
    if config is not None and (quantisation := quantisation_of(config)):
        return (
            f"it is quantised ({quantisation.get('quant_method', 'bitsandbytes')}), and its library says: "
            f"{_first_line(error)}. See to that, or {UNQUANTISED}."
        )
    if medium is None and (reads := _other_input(config)):
        return f"it reads {reads}, not text. {_unknown_family_remedy(reads)}"
    if medium and "preprocessor_config.json" in str(error):
        return "it has no preprocessor_config.json. Save its image processor or feature extractor beside it."
    if settings.device_map and "accelerate" in str(error):
        return "`--device-map` needs the accelerate package: install layerprobe[multi-gpu]."
    return f"{_first_line(error)}. Check the name or folder, `--revision`, and your connection."


def require_input(name: str, config: Any, medium: Medium | None) -> None:
    """Refuse a model that cannot be probed on files of this medium, or on texts where there is none."""
    known, given = READS.get(config.model_type), INPUT_NAMES[medium]
    if known == medium:
        return
    if known:
        reads = "only its vision side is probed, which reads" if config.model_type == "clip" else "it reads"
        cause = (
            f"{reads} {INPUT_NAMES[known]}, not {given}. Give it a folder of class folders that hold such files, "
            "or a table with a file_name column."
        )
    elif other := _other_input(config):
        cause = f"it reads {other}. {_unknown_family_remedy(other)}"
    else:
        cause = (
            f"it reads text, not {given}. Choose a model of {given} ({FAMILY_NAMES[given]}), or name a column "
            "of text with `--text`."
        )
    raise LayerprobeError(f"Cannot load the model {name!r}: {cause}")


def _unknown_family_remedy(reads: str) -> str:
    return (
        f"The families known for {reads} are {FAMILY_NAMES[reads]}. For this one, record the states with "
        "layerprobe.capture and probe them with sweep_arrays."
    )


def _memory_remedy(settings: LoadSettings, *, can_stream: bool) -> str:
    """Only what has not been tried."""
    remedies = []
    if settings.dtype in (None, "auto", "float32"):
        remedies.append("`--dtype bfloat16`")
    if settings.device != "cpu":
        remedies += ["`--device cpu`"] if settings.device_map else ["`--device-map auto`", "`--device cpu`"]
    streaming = " Or add `--stream`, which holds one block at a time." if can_stream else ""
    return f"Try {' or '.join([*remedies, 'a smaller model'])}.{streaming}"


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def _other_input(config: Any) -> str | None:
    with suppress(KeyError, ValueError, ImportError, AttributeError):
        return _OTHER_INPUTS.get(transformers.MODEL_MAPPING[type(config)].main_input_name)
    return None


def require_known_method(name: str, quantisation: dict[str, Any]) -> None:
    """transformers would only warn, and then read the packed bits as if they were weights."""
    if not reads_quantisation(quantisation):
        method = quantisation.get("quant_method", "unnamed")
        raise LayerprobeError(
            f"{name} is quantised by a method that transformers cannot read ({method}). Instead, {UNQUANTISED}."
        )


@contextmanager
def needing_memory(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise LayerprobeError(f"{what} does not fit in the device's memory. {remedy}") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its loading reports list unused heads as if they were faults; the real faults are raised here."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(_only_download_bars) if bars else None
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.set_tqdm_hook(hook)


def _only_download_bars(factory: Any, args: tuple, kwargs: dict) -> Any:
    """Downloads are drawn by the hub client, so they never pass through here."""
    return factory(*args, **{**kwargs, "disable": True})
