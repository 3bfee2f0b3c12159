"""How numbers are written in cells."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np


def _number_pattern(mark: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands} \u00a0\u202f]\d{{3}})+)"
    return re.compile(rf"[-+−]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?")


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_CLASS_NUMBER = re.compile(r"0|[1-9]\d*")
# Exactly three zeros may be a thousand.
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))(?:[.,](?:00?|0{4,})|(?:\.0*)?[eE]\+0+)")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that the cells show, or None where they could be read in two ways."""
    numbers = [cell for cell in cells if is_number(cell)]
    if not any("," in cell for cell in numbers):
        return None if _could_mark_thousands(numbers) else "."
    if any("." in cell for cell in numbers) and not any("." in cell and "," in cell for cell in numbers):
        return None
    fitting = [mark for mark, pattern in _NUMBER.items() if all(map(pattern.fullmatch, numbers))]
    return fitting[0] if len(fitting) == 1 else None


def _could_mark_thousands(numbers: list[str]) -> bool:
    """Whether 1.250 stands beside hundreds like 980, and no number shows that its point is a decimal one."""
    dotted = [cell for cell in numbers if "." in cell]
    has_hundreds = any(re.fullmatch(r"[1-9]\d\d", cell) for cell in numbers)
    return bool(dotted) and has_hundreds and all(map(_NUMBER[","].fullmatch, dotted))


def could_list_classes(cells: Collection[str]) -> bool:
    """Whether commas may part class numbers: `1,3` could where 3 is a label too, but `1,25` or `3,3` not."""
    lists = [[part.strip() for part in cell.split(",")] for cell in cells if "," in cell]
    for parts in lists:
        if len(set(parts)) < len(parts) or not all(map(_CLASS_NUMBER.fullmatch, parts)):
            return False
    later = {part for parts in lists for part in parts[1:]}
    classes = {*cells, *(parts[0] for parts in lists)}
    return bool(later - {"0"}) and 2 * len(later & classes) >= len(later)


def as_number(cell: str, mark: str) -> float:
    """A cell's value, or NaN when it is no number."""
    if not _NUMBER[mark].fullmatch(cell):
        return np.nan
    return float(re.sub(rf"[^-+\deE{mark}]", "", cell.replace("−", "-")).replace(mark, "."))


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def without_zero_fraction(cell: str) -> str:
    """`1.0` as `1`. One missing value makes pandas write a file's whole numbers that way."""
    return match[1] if (match := _WHOLE.fullmatch(cell)) else cell


def respellings(cells: Iterable[str], known: Sequence[str] = ()) -> dict[str, str]:
    """The cells to rewrite so that each whole number has one spelling: the known one, or the shortest."""
    chosen: dict[str, str] = {}
    others = sorted(set(cells) - set(known), key=lambda cell: (len(cell), cell))
    for cell in (*known, *others):
        chosen.setdefault(without_zero_fraction(cell), cell)
    return {cell: usual for cell in others if (usual := chosen[without_zero_fraction(cell)]) != cell}
