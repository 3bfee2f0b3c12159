"""Sort rows into the bins that --by reports on."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from layerprobe.data.numerals import as_number, decimal_mark
from layerprobe.data.targets.columns import strings
from layerprobe.data.targets.rows import Rows
from layerprobe.data.trees import checked_heads
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import TargetSettings

MISSING = "(none)"
_ARC_LENGTHS = (1, 2, 3, 4, 5, 7, 11)
_FREQUENCIES = (0, 1, 2, 5, 10, 100, 1000)
_MOST_UNBINNED_NUMBERS = 12
_QUANTILES = 5


def break_down(
    rows: Rows, keys: np.ndarray | None, split: np.ndarray, settings: TargetSettings
) -> dict[str, np.ndarray]:
    """A bin for each row under each --by name. `pieces` needs a tokenizer, and is left to the caller."""
    bins = {}
    for name in settings.by:
        if name == "pieces":
            continue
        if name == "arc_length" and not rows.columns.get(name):
            bins[name] = _arc_lengths(rows)
        elif name == "frequency" and not rows.columns.get(name):
            bins[name] = _frequencies(keys, split)
        else:
            bins[name] = _cells(rows.values(rows.column(name, "`--by`")), settings.decimal)
    return bins


def _arc_lengths(rows: Rows) -> np.ndarray:
    if rows.words is None or rows.unit == "span":
        raise LayerprobeError(
            "`--by arc_length` needs the words or word pairs of a treebank. Choose another `--by`."
        )
    heads = (checked_heads(text) for text in rows.columns.texts)
    lengths = np.array(
        [abs(head - word) if head else 0 for tree in heads for word, head in enumerate(tree, 1)]
    )
    chosen = lengths[rows.words[:, 0]]
    return np.where(chosen == 0, "root", _ranges(chosen, _ARC_LENGTHS))


def _frequencies(keys: np.ndarray | None, split: np.ndarray) -> np.ndarray:
    if keys is None:
        raise LayerprobeError(
            "`--by frequency` counts words, and these rows are whole texts. Add `--control-key COLUMN`."
        )
    counts = Counter(keys[split == "train"])
    return _ranges(np.array([counts[key] for key in keys]), _FREQUENCIES)


def _ranges(counts: np.ndarray, starts: Sequence[int]) -> np.ndarray:
    names = [str(low) if high == low + 1 else f"{low}-{high - 1}" for low, high in pairwise(starts)]
    return strings([*names, f"{starts[-1]}+"])[np.searchsorted(starts, counts, side="right") - 1]


def _cells(cells: np.ndarray, decimal: str | None) -> np.ndarray:
    """The cells themselves, or quantile bins where they are many numbers."""
    distinct = set(cells) - {""}
    mark = decimal or decimal_mark(distinct)
    numbers = {cell: as_number(cell, mark) for cell in distinct} if mark else {}
    if len(numbers) <= _MOST_UNBINNED_NUMBERS or not np.isfinite(list(numbers.values())).all():
        return strings(cell or MISSING for cell in cells)
    values = np.array([numbers[cell] for cell in cells if cell])
    starts = np.unique(np.quantile(values, np.arange(_QUANTILES) / _QUANTILES, method="higher")).tolist()
    if len(starts) == 1:  # one value fills most rows: set it against the rest
        starts.append(values[values > starts[0]].min())
    ends = [*(values[values < start].max() for start in starts[1:]), values.max()]
    names = [
        f"{low:.12g}" if low == high else f"{low:.12g} to {high:.12g}"
        for low, high in zip(starts, ends, strict=True)
    ]
    return strings(names[bisect_right(starts, numbers[cell]) - 1] if cell else MISSING for cell in cells)
