"""Labels that could be read in two ways. Either reading gives a plausible score, so the user is asked."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from layerprobe.data.numerals import without_zero_fraction
from layerprobe.data.targets.filters import where_option
from layerprobe.errors import LayerprobeError, listing

MOST_NUMBERED_CLASSES = 20

_WRAPPED = re.compile(r"""\[(.*)\]|"(.*)"|'(.*)'""")
_IDLE_MARKS = re.compile(r"(?<=[^\W\d])(?:[-_](?=[^\W\d])|\.$)|^\+(?=\d)")
_TRUTH_VALUES = {"true": "1", "false": "0"}
_DASHES_AND_MARKS = re.compile(r"[-–—?_.]+")
_WORDS_FOR_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "unlabeled", "unlabelled")
_NUMBERS_FOR_MISSING = ("-99", "-100", "-999", "-9999")
_WRITTEN_LIST = re.compile(r"\[(?:.+,.+)?\]|\[[\[{].*\]|\{.+,.+\}|\(.+,.+\)")
_CODE = re.compile(r"([1-9]\d*)\.([1-9]\d*)")


def bare_spelling(label: str) -> str:
    """Without case, spacing, invisible characters, or the marks that people add and leave out at will."""
    folded = unicodedata.normalize("NFKC", label).casefold().replace("−", "-")
    bare = "".join(c for c in folded if not c.isspace() and unicodedata.category(c) != "Cf")
    while any(map(str.isalnum, bare)) and (wrapped := _WRAPPED.fullmatch(bare)):
        bare = wrapped[wrapped.lastindex or 1]
    return _IDLE_MARKS.sub("", bare)


def merged_spellings(
    name: str, labels: Iterable[str], merge: bool | None, known: Sequence[str] = ()
) -> dict[str, str]:
    """The labels to rewrite so that each class has one spelling: the known one, or else the commonest."""
    if merge is False:
        return {}
    counts = Counter(labels)
    by_use = sorted(counts.keys() | set(known), key=lambda label: (-counts[label], len(label), label))
    changes: dict[str, str] = {}
    for spellings in _alike(by_use):
        usual = [label for label in spellings if label in known] if known else spellings[:1]
        if len(usual) == 1:
            changes |= {label: usual[0] for label in spellings if label != usual[0]}
    if changes and not known and not merge:
        pairs = listing((f"{usual!r} and {label!r}" for label, usual in changes.items()), 5)
        raise LayerprobeError(
            f"{name!r} has labels that differ only in how they are written: {pairs}. "
            "Add `--merge-labels` if they mean the same, or `--no-merge-labels` if they are different classes."
        )
    return changes


def _alike(labels: Sequence[str]) -> Iterable[list[str]]:
    bare = {label: bare_spelling(label) for label in labels}
    synonyms = _TRUTH_VALUES if set(bare.values()) <= {*_TRUTH_VALUES, *_TRUTH_VALUES.values()} else {}
    spellings = defaultdict(list)
    for label in labels:
        spellings[synonyms.get(bare[label], bare[label])].append(label)
    return spellings.values()


def refuse_placeholders(name: str, labels: Iterable[str], *, can_filter: bool) -> None:
    """Ask about a class that may stand for no label at all, such as SNLI's `-`."""
    counts = Counter(labels)
    found = _placeholders(set(counts))
    if found and len(counts) - len(found) >= 2:
        raise _missing_or_meant(name, sorted(found), counts, "a class", can_filter)


def refuse_placeholder_numbers(name: str, values: np.ndarray, *, can_filter: bool) -> None:
    """Ask about a quantity's only negative value, if it is one like -999. `values` is [rows]."""
    negative = [f"{value:g}" for value in np.unique(values[values < 0])]
    if len(negative) == 1 and negative[0] in _NUMBERS_FOR_MISSING:
        counts = Counter(negative[0] if value < 0 else "" for value in values)
        raise _missing_or_meant(name, negative, counts, "a true value", can_filter)


def _missing_or_meant(
    name: str, found: list[str], counts: Counter[str], meant: str, can_filter: bool
) -> LayerprobeError:
    rows = sum(counts[label] for label in found)
    way = f"with {where_option(f'{name}!=' + '|'.join(found))}" if can_filter else "of every array"
    return LayerprobeError(
        f"{name!r} is {' or '.join(map(repr, found))} in {rows:,} of {counts.total():,} rows. If that means "
        f"that a row has no label, leave those rows out {way}. If it is {meant}, add `--keep-placeholders`."
    )


def _placeholders(classes: set[str]) -> set[str]:
    found = {label for label in classes if label.strip().lower() in _WORDS_FOR_MISSING or label == "None"}
    if all(re.fullmatch("[A-Z]{2}", label) for label in classes):  # North America, or Namibia
        found.discard("NA")
    # Beside `+`, or among the tags of punctuation, a dash is a class like any other.
    symbols = {label for label in classes if not any(map(str.isalnum, label))}
    if len(symbols) <= 2 and all(map(_DASHES_AND_MARKS.fullmatch, symbols)):
        found |= symbols
    negative = [label for label in classes if re.match(r"-\d", label)]
    if len(negative) == 1:
        number = without_zero_fraction(negative[0])
        is_scale = len(classes) == 3 and any(without_zero_fraction(label) == "0" for label in classes)
        if number in _NUMBERS_FOR_MISSING or (number == "-1" and not is_scale):
            found.add(negative[0])
    return found


def refuse_lists(name: str, labels: Iterable[str]) -> None:
    """Ask about labels that list several things, or none."""
    counts = Counter(labels)

    def is_list(label: str) -> bool:
        parts = [part.strip() for part in re.split("[,;|]", label)]
        return bool(_WRITTEN_LIST.fullmatch(label)) or (len(parts) > 1 and all(p in counts for p in parts))

    if lists := [label for label in counts if is_list(label)]:
        raise LayerprobeError(
            f"{name!r} is a list in {sum(counts[label] for label in lists):,} of {counts.total():,} rows, such "
            f"as {lists[0][:80]!r}, and a probe predicts one class for each row. To probe one class, give it a "
            "column of yes and no. For a tag on each word, give the text as a list of words too. To make each "
            "combination a class of its own, add `--no-regression`."
        )


def refuse_codes(name: str, cells: Collection[str], rows: int) -> None:
    """Ask about fractions that may be codes, like the sections 1.1, 1.2 and 1.10. `cells` are distinct."""
    if not 1 < len(cells) <= rows / 2:
        return
    if _number_sections(cells) or (len(cells) <= MOST_NUMBERED_CLASSES and _keeps_idle_zeros(cells)):
        shown = listing(sorted(cells, key=lambda cell: (len(cell), cell)), 5)
        raise quantities_or_classes(
            f"{name!r} holds {shown}, which could be quantities or the codes of classes."
        )


def _number_sections(cells: Collection[str]) -> bool:
    """Whether the part after the point counts up from 1. Measurements would also end in .0 or .05."""
    matches = [_CODE.fullmatch(cell) for cell in cells]
    codes = {(int(match[1]), int(match[2])) for match in matches if match}
    counted = sum(part == 1 or (whole, part - 1) in codes for whole, part in codes)
    return all(matches) and 2 * counted >= len(codes)


def _keeps_idle_zeros(cells: Collection[str]) -> bool:
    """Whether 1.10 stands beside a shorter fraction like 1.2, as no program would write two quantities."""
    fractions = [match[1] for cell in cells if (match := re.fullmatch(r"\d+\.(\d*[1-9]\d*)", cell))]
    return any(part.endswith("0") and len(part) > min(map(len, fractions)) for part in fractions)


def quantities_or_classes(doubt: str) -> LayerprobeError:
    return LayerprobeError(f"{doubt} Add `--regression` for quantities, or `--no-regression` for classes.")
