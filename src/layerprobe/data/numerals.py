"""How numbers are written in cells."""

import re
from collections.abc import Iterable

import numpy as np


def _number_pattern(mark: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands} \u00a0\u202f]\d{{3}})+)"
    return re.compile(rf"[-+−]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?")


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that the cells show, or None where they could be read in two ways."""
    numbers = [cell for cell in cells if is_number(cell)]
    if not any("," in cell for cell in numbers):
        return "."
    if any("." in cell for cell in numbers) and not any("." in cell and "," in cell for cell in numbers):
        return None
    fitting = [mark for mark, pattern in _NUMBER.items() if all(map(pattern.fullmatch, numbers))]
    return fitting[0] if len(fitting) == 1 else None


def as_number(cell: str, mark: str) -> float:
    """A cell's value, or NaN when it is no number."""
    if not _NUMBER[mark].fullmatch(cell):
        return np.nan
    return float(re.sub(rf"[^-+\deE{mark}]", "", cell.replace("−", "-")).replace(mark, "."))


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())
