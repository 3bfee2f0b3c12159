"""Join labelled rows with their passages, keys and split."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from layerprobe.data.corpus import Corpus
from layerprobe.data.numerals import as_number, decimal_mark
from layerprobe.data.rows.columns import strings
from layerprobe.data.rows.placement import PlacedRows, place_rows
from layerprobe.data.rows.places import Places
from layerprobe.data.rows.rows import Targets
from layerprobe.data.splits.dividing import count_by_side, leak_warnings, shared_with_train
from layerprobe.data.splits.related_texts import relate_texts
from layerprobe.data.trees import checked_heads
from layerprobe.errors import LayerprobeError
from layerprobe.results.provenance import MEDIA, WHOLE_INPUTS
from layerprobe.settings.data import TargetSettings

MISSING = "(none)"
_ARC_LENGTHS = (1, 2, 3, 4, 5, 7, 11)
_FREQUENCIES = (0, 1, 2, 5, 10, 100, 1000)
_MOST_UNBINNED_NUMBERS = 12
_QUANTILES = 5


@dataclass(frozen=True)
class Labelling:
    """What each row is to be predicted as."""

    name: str
    values: np.ndarray
    outputs: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def assemble(
    corpus: Corpus,
    rows: Places,
    labelling: Labelling,
    settings: TargetSettings,
    among: np.ndarray | None,
    is_trained: bool = False,
) -> Targets:
    """Targets whose split divides the texts in `among`; with None, every row is test."""
    placement = place_rows(rows, settings, is_trained)
    keys, key_name = placement.keys, placement.key_name
    if settings.control_key is not None:
        column = rows.column(settings.control_key, "`--control-key`")
        keys, key_name = rows.values(column), column.name
    relations = relate_texts(rows.columns, settings)
    division = relations.divide(corpus, among, settings.seed)
    split, copies, groups = (
        division.sides[rows.text],
        relations.copies[rows.text],
        relations.items.groups[rows.text],
    )
    placed = split != ""
    copied = shared_with_train(copies, split) & placed
    related = shared_with_train(groups, split) & placed
    # The targets of one text are Texts of their own, and must not be counted as such.
    counted = copies if rows.columns.texts[0].marked_spans else rows.text
    shared_texts = count_by_side(copied, counted, split)
    shared_groups = count_by_side(related, groups, split)
    noun = relations.items.noun
    warnings = [
        *corpus.warnings,
        *placement.warnings,
        *relations.warnings,
        *division.warnings,
    ]
    warnings += leak_warnings(shared_texts, f"{noun}s")
    named = relations.items.named_groups
    if named:
        warnings += leak_warnings(shared_groups, f"values of `--group {relations.items.unit}`")
    if not labelling.outputs:
        warnings += _contradictions(rows, placement, relations.copies, labelling.values)
    targets = Targets(
        unit=rows.unit,
        label=labelling.name,
        passages=placement.passages,
        spans=placement.spans,
        labels=labelling.values,
        split=split,
        ids=rows.ids(),
        sentences=relations.items.sentences[rows.text],
        copies=copies,
        groups=groups,
        named_groups=named,
        in_train=copied | related if named else copied,
        keys=keys,
        key_name=key_name,
        group_unit=relations.items.unit,
        split_unit=division.unit,
        split_text=division.text,
        overlap=shared_texts["test"],
        group_overlap=shared_groups["test"] if named else 0,
        outputs=labelling.outputs,
        breakdowns=break_down(rows, keys, split, settings),
        dropped=dict(Counter(corpus.dropped) + rows.dropped),
        notes=(*corpus.notes, *labelling.notes),
        warnings=tuple(warnings),
    )
    return targets.without(
        ~placed, f"a copy of {'a file' if corpus.medium else 'a text'} in another split's group"
    )


def _contradictions(rows: Places, placement: PlacedRows, copies: np.ndarray, labels: np.ndarray) -> list[str]:
    """Point out identical texts that give the same word, span or whole different labels."""
    spans = [span for passage in placement.passages for span in passage.spans]
    repeated = np.bincount(copies)[copies] > 1
    first_rows: dict[tuple, dict[str, int]] = defaultdict(dict)
    for row in np.flatnonzero(repeated[rows.text]).tolist():
        text = rows.text[row]
        # The words of a contraction share one span, so words go by their number.
        if rows.words is not None:
            place = (len(rows.columns.texts[text].words), *(rows.words[row] - rows.columns.word_starts[text]))
        else:
            is_whole_text = rows.unit in (*WHOLE_INPUTS, "text_pair")
            place = () if is_whole_text else tuple(spans[index] for index in placement.spans[row])
        first_rows[copies[text], place].setdefault(labels[row], row)
    clashes = {copy: found for (copy, _), found in first_rows.items() if len(found) > 1}
    if not clashes:
        return []
    example = " but ".join(
        f"{label!r} at {rows.origin(row)}" for label, row in [*next(iter(clashes.values())).items()][:2]
    )
    noun = rows.unit if rows.unit in MEDIA else "text"
    count = f"{len(clashes):,} {noun}s occur" if len(clashes) > 1 else f"1 {noun} occurs"
    return [f"{count} more than once with contradictory labels, such as {example}. All their rows are kept."]


def break_down(
    rows: Places, keys: np.ndarray | None, split: np.ndarray, settings: TargetSettings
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


def _arc_lengths(rows: Places) -> np.ndarray:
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
