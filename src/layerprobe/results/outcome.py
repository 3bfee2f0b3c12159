"""All that a RUN folder holds, in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from layerprobe.results.result import Result

Sheet = tuple[list[str], list[list[Any]]]
"""A header and its rows."""


@dataclass(frozen=True, repr=False)
class Outcome:
    result: Result
    predictions: Sheet
    files: Mapping[str, bytes] = field(default_factory=dict)  # by path within the folder


class Addition(Protocol):
    """Finished work, such as an erasure, that joins whatever a run holds by then."""

    def added_to(self, outcome: Outcome) -> Outcome: ...
