"""Checkpoints whose weights are packed into fewer bits. Only their own library can read them, and only whole."""

from typing import Any

from layerprobe.errors import LayerprobeError
from layerprobe.models import internals

UNQUANTISED = "use the checkpoint that it was made from, which `--stream` runs in little memory"


def quantisation_of(config: Any) -> dict[str, Any] | None:
    """Its settings; None for an ordinary checkpoint."""
    found: Any = getattr(config, "quantization_config", None)
    found = found or getattr(config.get_text_config(), "quantization_config", None)
    return found.to_dict() if hasattr(found, "to_dict") else found


def bits_of(quantisation: dict[str, Any]) -> int:
    """About how many each weight takes."""
    is_4_bit = quantisation.get("load_in_4bit") or "4" in str(quantisation.get("quant_method"))
    stated = quantisation.get("bits")
    return stated if isinstance(stated, int) else 4 if is_4_bit else 8


def require_known_method(name: str, quantisation: dict[str, Any]) -> None:
    """transformers would only warn, and then read the packed bits as if they were weights."""
    if not internals.reads_quantisation(quantisation):
        method = quantisation.get("quant_method", "unnamed")
        raise LayerprobeError(
            f"{name} is quantised by a method that transformers cannot read ({method}). Instead, {UNQUANTISED}."
        )
