"""Find what each layer of a neural network knows, with controls.

`__init__.pyi` lists the exports, for editors and for this module alike. Each is imported on first use, so that the
command line starts without torch.
"""

import ast
from importlib import import_module
from pathlib import Path

_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8"))
_HOMES = {
    alias.name: line.module for line in _STUB.body if isinstance(line, ast.ImportFrom) for alias in line.names
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("layerprobe")
    if name not in _HOMES:
        raise AttributeError(f"module 'layerprobe' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
