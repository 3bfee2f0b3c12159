"""Choose the label, and read it as classes or as numbers."""

import json
import re
from collections.abc import Callable, Sequence

import numpy as np

from layerprobe.data.numerals import as_number, could_list_classes, decimal_mark, is_number, respellings
from layerprobe.data.readers.guess.contrast import contrast_advice
from layerprobe.data.readers.guess.label_column import LABEL_TIERS
from layerprobe.data.targets.columns import Column, Columns, strings
from layerprobe.data.targets.doubtful_labels import (
    MOST_NUMBERED_CLASSES,
    merged_spellings,
    quantities_or_classes,
    refuse_codes,
    refuse_lists,
    refuse_placeholders,
)
from layerprobe.data.targets.filters import where_option
from layerprobe.errors import LayerprobeError, listing
from layerprobe.settings.data import TargetSettings

Origin = Callable[[int], str]
"""A row's place in its source, for messages."""

_MOSTLY = 0.8
_LIST_OF_ONE = re.compile(r'\[("(?:[^"\\\x00-\x1f]|\\["\\])+")\]')


def label_columns(columns: Columns, settings: TargetSettings, notes: list[str]) -> list[Column]:
    """The column to predict, or several for a regression."""
    prefer_words = _prefers_words(settings)
    if settings.label is not None:
        whole = columns.get(settings.label, prefer_words=prefer_words)
        names = [settings.label] if whole else [name.strip() for name in settings.label.split(",")]
        found = [columns.find(name, "`--label`", prefer_words=prefer_words) for name in names]
        if len({column.name for column in found}) < len(found):
            raise LayerprobeError(f"`--label {settings.label}` names a column twice. Name each once.")
        numbered = [(name, column) for name, column in zip(names, found, strict=True) if name.isdecimal()]
        notes += [f"Column {name} is {column.name!r}." for name, column in numbered if name != column.name]
        return found
    found = obvious_labels(columns, settings)
    if len(found) != 1:
        raise LayerprobeError(
            f"Say what to predict with `--label`: the data has no one obvious label. {columns.offer()}"
            + contrast_advice(_table_columns(columns))
        )
    notes.append(f"Predicting the column {found[0].name!r}; `--label` chooses another.")
    return found


def obvious_labels(columns: Columns, settings: TargetSettings) -> list[Column]:
    """The columns with the most obvious names for a label."""
    prefer_words = _prefers_words(settings)
    taken = {name.casefold() for name in settings.span}
    for tier in LABEL_TIERS:
        named = [columns.get(name, prefer_words=prefer_words) for name in tier if name not in taken]
        if found := [column for column in named if column and (prefer_words or not column.per_word)]:
            return found
    return []


def _prefers_words(settings: TargetSettings) -> bool:
    return settings.unit != "sentence" and not settings.span


def _table_columns(columns: Columns) -> list[str]:
    return list(dict.fromkeys(name for text in columns.texts[:1] for name in text.header))


def is_regression(
    name: str, cells: np.ndarray, settings: TargetSettings, origin: Origin, notes: list[str]
) -> bool:
    """Whether [rows, columns] cells are quantities. Only clear cases are decided for the user."""
    if cells.shape[1] > 1:
        if settings.regression is False:
            raise LayerprobeError(
                f"`--label {name}` names several columns, which only a regression can predict. "
                "Name one, or leave out `--no-regression`."
            )
        return True
    if settings.regression is not None:
        return settings.regression
    distinct = set(cells[:, 0])
    numbers = {cell for cell in distinct if is_number(cell)}
    if len(numbers) < _MOSTLY * len(distinct) or any(re.match(r"0\d+$", cell) for cell in numbers):
        return False
    if settings.decimal is None and could_list_classes(distinct):
        raise _lists_or_decimals(name, cells[:, 0], origin)
    many = len(numbers) > MOST_NUMBERED_CLASSES
    if numbers != distinct and not many and all(cell.lstrip("-+").isdecimal() for cell in numbers):
        return False
    values = read_numbers(
        name, cells[:, 0], settings.decimal, origin, " If these are classes, add `--no-regression`."
    )
    if (values != np.round(values)).any():
        refuse_codes(name, distinct, len(cells))
        notes.append(
            f"{name!r} holds fractions, so this is a regression; `--no-regression` reads them as classes."
        )
        return True
    if many:
        raise quantities_or_classes(
            f"{name!r} holds {len(numbers):,} different whole numbers, which could be quantities or class numbers."
        )
    return False


def _lists_or_decimals(name: str, cells: np.ndarray, origin: Origin) -> LayerprobeError:
    row = next(row for row, cell in enumerate(cells) if "," in cell)
    singles = sorted({cell for cell in cells if "," not in cell}, key=lambda cell: (len(cell), cell))
    filtering = f", or keep the single ones with {where_option(f'{name}=' + '|'.join(singles))}"
    return LayerprobeError(
        f"{origin(row)}: {name!r} has {cells[row]!r}, which could be a decimal or a list of classes. "
        "For decimals, add `--decimal ','`. For classes, make each combination a class with `--no-regression`"
        f"{filtering if singles else ''}."
    )


def read_numbers(
    name: str, cells: np.ndarray, decimal: str | None, origin: Origin, advice: str = ""
) -> np.ndarray:
    """Cells as finite floats."""
    distinct = list(dict.fromkeys(cells))

    def place(cell: str) -> str:
        return origin(int(np.argmax(cells == cell)))

    mark = decimal or decimal_mark(distinct)
    if mark is None:
        cell = next(cell for sign in ",." for cell in distinct if sign in cell and is_number(cell))
        dotted = [
            f" beside {other!r}" for other in distinct if "." in other and "," in cell and other != cell
        ][:1]
        raise LayerprobeError(
            f"{place(cell)}: {name!r} has {cell!r}{''.join(dotted)}, so the decimal mark is in doubt. "
            f"Say which it is with `--decimal ','` or `--decimal '.'`.{advice}"
        )
    values = {cell: as_number(cell, mark) for cell in distinct}
    for cell, value in values.items():
        if not np.isfinite(value):
            reading = f" with the decimal mark {mark!r}" if is_number(cell) else ""
            raise LayerprobeError(
                f"{place(cell)}: {name!r} is {cell!r}, which is not a finite number{reading}. "
                f"Correct it, or empty the cell to leave the row out.{advice}"
            )
    return np.array([values[cell] for cell in cells], dtype=np.float64)


def read_classes(
    name: str,
    cells: np.ndarray,
    settings: TargetSettings,
    notes: list[str],
    known: Sequence[str] = (),
    *,
    per_word: bool = False,
    can_filter: bool = True,
) -> np.ndarray:
    """[rows] cells as class names, each class in one spelling. `known` are those of a trained probe."""
    lists = {cell: match[1] for cell in set(cells) - set(known) if (match := _LIST_OF_ONE.fullmatch(cell))}
    cells = _rewritten(cells, {cell: json.loads(item) for cell, item in lists.items()})
    numbers = {} if could_list_classes({*cells, *known}) else respellings(cells, known)
    cells = _rewritten(cells, numbers, "are the same whole number", notes)
    if name in ("form", "lemma"):  # any word is a class of these
        return cells
    if not known and not per_word and settings.regression is None:  # a treebank's `Acc,Dat` is one value
        refuse_lists(name, cells)
    if not known and not settings.keep_placeholders:
        refuse_placeholders(name, cells, can_filter=can_filter)
    spellings = merged_spellings(name, cells, settings.merge_labels, known)
    return _rewritten(cells, spellings, "differ only in how they are written", notes)


def _rewritten(
    cells: np.ndarray, changes: dict[str, str], cause: str = "", notes: list[str] | None = None
) -> np.ndarray:
    if not changes:
        return cells
    if notes is not None:
        pairs = listing((f"{cell!r} as {usual!r}" for cell, usual in changes.items()), 5)
        notes.append(f"Labels that {cause} are one class: reading {pairs}.")
    return strings(changes.get(cell, cell) for cell in map(str, cells))


def refuse_unknown(labels: np.ndarray, classes: Sequence[str], origin: Origin) -> None:
    """Every label must be a class that the probe was trained on."""
    known = set(classes)
    for row, label in enumerate(labels):
        if label not in known:
            raise LayerprobeError(
                f"{origin(row)}: the label {label!r} is not a class that the probe knows "
                f"({listing(classes)}). "
                "Rename it, or leave such rows out with `--where`."
            )
