"""The functions and commands that take options."""

import ast
from pathlib import Path

from layerprobe.settings import data, patch, reuse, sweep
from layerprobe.settings.base import Settings

API = Path(__file__).parents[2] / "src/layerprobe/api"

SETTINGS: dict[str, type[Settings]] = {
    "read": data.ReadSettings,
    "sweep": sweep.SweepSettings,
    "sweep_arrays": sweep.ArraySettings,
    "structure": sweep.StructureSettings,
    "align": sweep.AlignSettings,
    "extract": sweep.StatesSettings,
    "erase": reuse.EraseSettings,
    "steer": reuse.SteerSettings,
    "patch": patch.PatchSettings,
    "evaluate": reuse.EvaluateSettings,
    "predict": reuse.PredictSettings,
}


def explicit_parameters() -> dict[str, set[str]]:
    """Of each function of the API. Read from the source, since importing it needs what we generate."""
    modules = [ast.parse(path.read_text(encoding="utf-8")) for path in API.glob("*.py")]
    return {
        node.name: {argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)}
        for module in modules
        for node in module.body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
    }
