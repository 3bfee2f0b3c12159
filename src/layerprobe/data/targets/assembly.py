"""Join labelled rows with their passages, keys and split."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from layerprobe.data.corpus import Corpus
from layerprobe.data.splits.dividing import count_by_side, leak_warnings, shared_with_train
from layerprobe.data.splits.related_texts import relate_texts
from layerprobe.data.targets.breakdowns import break_down
from layerprobe.data.targets.placement import PlacedRows, place_rows
from layerprobe.data.targets.rows import Rows
from layerprobe.data.targets.targets import Targets
from layerprobe.results.provenance import MEDIA, WHOLE_INPUTS
from layerprobe.settings.data import TargetSettings


@dataclass(frozen=True)
class Labelling:
    """What each row is to be predicted as."""

    name: str
    values: np.ndarray
    outputs: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def assemble(
    corpus: Corpus,
    rows: Rows,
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


def _contradictions(rows: Rows, placement: PlacedRows, copies: np.ndarray, labels: np.ndarray) -> list[str]:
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
