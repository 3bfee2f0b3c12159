"""Find what each layer of a neural network knows, with controls.

Names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerprobe.activations.capture import capture
    from layerprobe.api import (
        align,
        control_labels,
        erase,
        evaluate,
        extract,
        read,
        sample,
        steer,
        structure,
        sweep,
        sweep_arrays,
    )
    from layerprobe.errors import LayerprobeError
    from layerprobe.interventions.edits import Direction, Eraser
    from layerprobe.run.run import Run, load

__all__ = [
    "Direction",
    "Eraser",
    "LayerprobeError",
    "Run",
    "align",
    "capture",
    "control_labels",
    "erase",
    "evaluate",
    "extract",
    "load",
    "read",
    "sample",
    "steer",
    "structure",
    "sweep",
    "sweep_arrays",
]

_HOMES = {
    "Direction": "interventions.edits",
    "Eraser": "interventions.edits",
    "LayerprobeError": "errors",
    "Run": "run.run",
    "capture": "activations.capture",
    "load": "run.run",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("layerprobe")
    if name not in __all__:
        raise AttributeError(f"module 'layerprobe' has no attribute {name!r}")
    return getattr(import_module(f"layerprobe.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
