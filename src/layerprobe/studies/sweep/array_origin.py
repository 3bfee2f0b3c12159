"""What a sweep over arrays calls its inputs, and the command that repeats it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from layerprobe.data.targets.targets import Targets
from layerprobe.settings.sweep import ArraySettings
from layerprobe.studies.sweep.records import shell_command

_FLAGS = {"labels": "`--label`", "groups": "`--group`", "keys": "`--control-key`", "split": "`--split`"}


@dataclass(frozen=True)
class ArrayOrigin:
    command: str
    states: str = "arrays"
    data: str = "arrays"
    label: str | None = None

    def naming(self, targets: Targets) -> Targets:
        if not self.label:
            return targets
        outputs = targets.outputs
        if len(parts := self.label.split(",")) == len(outputs):
            outputs = tuple(parts)
        return replace(targets, label=self.label, outputs=outputs)


def from_python(columns: Mapping[str, Any], settings: ArraySettings) -> ArrayOrigin:
    """Labels that are a pandas column bring their name."""
    arguments = [
        *(f"{name}={name}" for name, column in columns.items() if name != "labels" and column is not None),
        *(f"{name}={value!r}" for name, value in settings.model_dump(exclude_defaults=True).items()),
    ]
    name = getattr(columns["labels"], "name", None)
    command = f"layerprobe.sweep_arrays({', '.join(['states', 'labels', *arguments])})"
    return ArrayOrigin(command, label=name if isinstance(name, str) else None)


def from_files(
    states: Path, table: Path | None, names: Mapping[str, str | None], settings: ArraySettings
) -> ArrayOrigin:
    """`names` says which array, or column of the table, holds the labels, groups, keys and split."""
    arguments = ["sweep-arrays", str(states), *(["`--table`", str(table)] if table else [])]
    arguments += [word for column, name in names.items() if name for word in (_FLAGS[column], name)]
    command = shell_command(arguments, settings.model_dump(exclude_defaults=True), settings)
    return ArrayOrigin(command, states.name, (table or states).name, names["labels"])
