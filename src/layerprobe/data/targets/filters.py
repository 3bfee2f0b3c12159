"""`--where`: which cells a condition accepts."""

import re
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from layerprobe.data.numerals import could_list_classes, without_zero_fraction
from layerprobe.data.targets.columns import Column
from layerprobe.errors import LayerprobeError, listing

_BAR = re.compile(r"(?<!\\)\|")
_PADDED_FRACTION = re.compile(r"(-?\d+\.\d*?[1-9])0+")


@dataclass(frozen=True)
class Condition:
    """COLUMN=VALUE or COLUMN!=VALUE, where the value may offer choices: A|B."""

    written: str
    column: str
    value: str
    excludes: bool

    @classmethod
    def parse(cls, written: str) -> "Condition":
        name, equals, value = (part.strip() for part in written.partition("="))
        if not (name and equals):
            raise LayerprobeError(
                f"{where_option(written)} is not a filter. Write COLUMN=VALUE, like upos=NOUN."
            )
        return cls(written, name.removesuffix("!").strip(), value, name.endswith("!"))

    def matching_cells(self, column: Column, *, must_occur: bool) -> set[str]:
        """The column's values that the condition names."""
        known = Counter(column.values)
        spelling = _common_spelling(column, known)
        matching = _spelt_like(self.value, known, spelling)
        is_one_value = bool(matching) and self.value in known
        for part in _BAR.split(self.value):
            choice = part.strip().replace("\\|", "|")
            found = _spelt_like(choice, known, spelling) or _spelt_like(choice, known, _unpadded)
            if not found and must_occur and not is_one_value:
                raise LayerprobeError(
                    f"{where_option(self.written)}: no row has {choice!r} as its {column.name}. "
                    f"The values are: {listing(repr(cell) for cell, _ in known.most_common())}."
                )
            matching |= found
        return matching

    def accepts(self, cells: np.ndarray, matching: set[str]) -> np.ndarray:
        """[rows] True for the rows to keep."""
        return np.array([(cell in matching) != self.excludes for cell in cells], dtype=bool)


def where_option(condition: str) -> str:
    """The option as it is typed in a shell."""
    return f"`--where {shlex.quote(condition)}`"


def _common_spelling(column: Column, known: Counter[str]) -> Callable[[str], str]:
    if column.name in ("form", "lemma") or could_list_classes(known):  # here 1 and 1.0, or 1 and 1,0, differ
        return str
    return lambda cell: cell.lower() if cell.lower() in ("true", "false") else without_zero_fraction(cell)


def _unpadded(cell: str) -> str:
    """`0.50` as `0.5`. They can be different labels, so this is tried only when nothing else matches."""
    return match[1] if (match := _PADDED_FRACTION.fullmatch(cell)) else cell


def _spelt_like(choice: str, known: Counter[str], spelling: Callable[[str], str]) -> set[str]:
    wanted = spelling(choice)
    return {cell for cell in known if spelling(cell) == wanted}
