"""All that a RUN folder holds, in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from layerprobe.results.result import Result

Table = tuple[list[str], list[list[Any]]]


@dataclass(frozen=True, repr=False)
class Outcome:
    result: Result
    predictions: Table
    files: Mapping[str, bytes] = field(default_factory=dict)  # by path within the folder
