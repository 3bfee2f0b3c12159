"""Warnings about values that are read as classes, but may be something else."""

import re
from collections import Counter
from collections.abc import Iterable

from layerprobe.data.targets.filters import where_option

_DASHES_AND_MARKS = re.compile(r"[-–—?_.]+")
_WORDS_FOR_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "unlabeled", "unlabelled")
_WRITTEN_LIST = re.compile(r"\[.+,.+\]")


def placeholder_warnings(name: str, labels: Iterable[str]) -> list[str]:
    """Point out a class that may stand for no label at all, such as SNLI's `-`."""
    counts = Counter(labels)
    found = sorted(_placeholders(set(counts)))
    if not found or len(counts) - len(found) < 2:
        return []
    rows = sum(counts[label] for label in found)
    condition = f"{name}!={'|'.join(found)}"
    return [
        f"{name!r} is {' or '.join(map(repr, found))} in {rows:,} of {counts.total():,} rows, which counts as "
        f"a class. If it means that a row has no label, leave those rows out with {where_option(condition)}."
    ]


def list_warnings(name: str, labels: Iterable[str]) -> list[str]:
    """Point out labels that list several classes."""
    counts = Counter(labels)

    def is_list(label: str) -> bool:
        parts = [part.strip() for part in re.split("[,;]", label)]
        return bool(_WRITTEN_LIST.fullmatch(label)) or (len(parts) > 1 and all(p in counts for p in parts))

    lists = [label for label in counts if is_list(label)]
    if not lists:
        return []
    return [
        f"{name!r} seems to list several classes in {sum(counts[label] for label in lists):,} of "
        f"{counts.total():,} rows, such as {lists[0]!r}. Each combination counts as a class of its own. "
        "To probe one class, give it a column of yes and no."
    ]


def _placeholders(classes: set[str]) -> set[str]:
    found = {label for label in classes if label.lower() in _WORDS_FOR_MISSING or label == "None"}
    # Beside `+`, or among the tags of punctuation, a dash is a class like any other.
    symbols = {label for label in classes if not any(map(str.isalnum, label))}
    if len(symbols) <= 2 and all(map(_DASHES_AND_MARKS.fullmatch, symbols)):
        found |= symbols
    # -1 withholds a class number, but -1, 0 and 1 are a scale.
    numbers = classes - {"-1"}
    if "-1" in classes and len(numbers) > 2 and numbers == set(map(str, range(len(numbers)))):
        found.add("-1")
    return found
