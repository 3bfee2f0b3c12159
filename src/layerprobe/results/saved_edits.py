"""Where an erasure or a steering keeps its files. Each is named by its entry, so none replaces another's."""

from layerprobe.results.interventions import Erasure, Steering


def edit_path(entry: Erasure | Steering, layer: int) -> str:
    """The eraser or direction that the entry applied at one of its layers."""
    folder = "erasers" if isinstance(entry, Erasure) else "directions"
    return f"{folder}/{entry.id}{f'-at{layer}' if len(entry.layers) > 1 else ''}.safetensors"


def generations_path(entry: Steering) -> str:
    return f"generations/{entry.id}.jsonl"
