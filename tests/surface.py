"""What the code offers today: exports, members, keywords, commands, flags and defaults.

fixtures/surface.json holds the part that the user docs of any release have shown, which is what a program may rely
on. `python -m tests.surface` prints the rest, from which a release adds whatever its docs newly show.
"""

import ast
import inspect
import json
from dataclasses import fields, is_dataclass
from pathlib import Path

import typer
from pydantic import BaseModel

import layerprobe as lp
from layerprobe.cli import app
from scripts.options.functions import SETTINGS

PROMISED = Path(__file__).parent / "fixtures" / "surface.json"


def surface():
    """A flat mapping from each name to what must stay true of it."""
    found = {}
    for name in lp.__all__:
        found[f"export {name}"] = True
        if inspect.isfunction(exported := getattr(lp, name)):
            found |= _parameters(name, exported)
        elif inspect.isclass(exported):
            for kind in _records(exported, {}) or [exported]:
                found |= _members(kind)
    found |= _parameters("Site", lp.Site)  # programs make one by calling it
    for name, command in _commands(typer.main.get_command(app), "layerprobe"):
        found |= _flags(name, command)
    return json.loads(json.dumps(found, default=str))


def _parameters(owner, function):
    found = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.name != "self":
            found[f"{owner} argument {place}"] = parameter.name
        if parameter.kind is not parameter.VAR_KEYWORD and parameter.default is not parameter.empty:
            found[f"{owner} keyword {parameter.name}"] = parameter.default
    if settings := SETTINGS.get(function.__name__):
        for name, field in settings.options().items():
            found[f"{owner} keyword {name}"] = "required" if field.is_required() else field.default
    return found


def _records(annotation, found):
    """The record classes that a result is made of."""
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel) and annotation not in found:
        found[annotation] = True
        for field in annotation.model_fields.values():
            _records(field.annotation, found)
    for part in getattr(annotation, "__args__", ()):
        _records(part, found)
    return list(found)


def _members(kind):
    is_record = issubclass(kind, BaseModel)
    stored = kind.model_fields if is_record else [f.name for f in fields(kind)] if is_dataclass(kind) else []
    inherited = dir(BaseModel) if is_record else dir(Exception) if issubclass(kind, Exception) else []
    found = {}
    for name in {*stored, *dir(kind), *_attributes(kind)} - set(inherited):
        if not name.startswith("_"):
            found[f"member {kind.__name__}.{name}"] = True
            method = getattr(kind, name, None)
            if inspect.isfunction(method) or inspect.ismethod(method):
                found |= _parameters(f"{kind.__name__}.{name}", method)
    return found


def _attributes(kind):
    """Those that a class declares or sets on its objects, which `dir` does not list."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("layerprobe")]
    for base in ours:
        yield from inspect.get_annotations(base)
        for node in ast.walk(ast.parse(inspect.getsource(base))):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and ast.unparse(node.value) == "self":
                yield node.attr


def _commands(command, name):
    yield name, command
    for child_name, child in getattr(command, "commands", {}).items():
        yield from _commands(child, f"{name} {child_name}")


def _flags(name, command):
    found = {f"command {name}": True}
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for place, argument in enumerate(arguments):
        found[f"{name} argument {place}"] = argument.nargs
    for option in command.params:
        for flag in [] if option in arguments else [*option.opts, *option.secondary_opts]:
            found[f"{name} {flag}"] = {
                "default": option.default,
                "values": 0 if option.is_flag else option.nargs,
            }
            for choice in (option.metavar or "").split("|") if "|" in (option.metavar or "") else []:
                found[f"{name} {flag} {choice}"] = True
    return found


if __name__ == "__main__":
    promised = json.loads(PROMISED.read_text())
    for name, value in sorted(surface().items()):
        if name not in promised:
            print(f"{json.dumps(name)}: {json.dumps(value)},")
