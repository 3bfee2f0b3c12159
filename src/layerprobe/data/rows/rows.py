"""The rows to predict. Word, span, pair and sentence tasks differ only here."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np

from layerprobe.passage import Passage
from layerprobe.progress import log
from layerprobe.results.provenance import Unit


@dataclass(frozen=True, repr=False)
class Targets:
    """Each array has one entry for each row. Strings are held in object arrays."""

    unit: Unit
    label: str
    # For word and pair tasks: every text with every word, whatever the label or filter, so that
    # another label on the same corpus finds its states in the store.
    passages: tuple[Passage, ...]
    spans: np.ndarray  # [rows, 1 or 2] indices into all the passages' spans, counted in order
    labels: np.ndarray  # [rows] strings, or [rows, outputs] floats for regression
    split: np.ndarray  # [rows] train, dev or test
    ids: np.ndarray  # [rows] a name that finds the row in its source, unique
    sentences: np.ndarray  # [rows] integers, equal for rows of identical texts and of one minimal pair
    copies: np.ndarray  # [rows] integers, equal for rows of identical texts, files or states
    groups: np.ndarray  # [rows] integers: the --group value, else the document, else the sentence
    in_train: np.ndarray  # [rows] True where a dev or test row's text or --group value is also in train
    keys: np.ndarray | None  # [rows] what a probe could memorise
    key_name: str | None  # "word type", "span text", or the --control-key column
    group_unit: str  # what `groups` holds: document, sentence, row, or the --group column
    split_unit: str  # given, or what was kept together by a generated split
    split_text: str  # how the split came about, in a sentence
    named_groups: bool = False  # the user chose the groups
    overlap: int = 0  # test texts that are also in train
    group_overlap: int = 0  # test --group values that are also in train
    outputs: tuple[str, ...] = ()  # the columns of a regression
    breakdowns: Mapping[str, np.ndarray] = field(default_factory=dict)  # --by name -> [rows] strings
    neighbours: Mapping[int, np.ndarray] = field(
        default_factory=dict
    )  # offset -> [rows] indices as in `spans`
    dropped: Mapping[str, int] = field(default_factory=dict)  # reason -> rows, the corpus's included
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_regression(self) -> bool:
        return bool(self.outputs)

    def rows_of(self, split: str) -> np.ndarray:
        """Indices of the rows in one split."""
        return np.flatnonzero(self.split == split)

    def span_owners(self) -> np.ndarray:
        return span_owners(self.passages)

    @property
    def offsets(self) -> list[int]:
        return sorted({0, *self.neighbours})

    def spans_at(self, offset: int) -> np.ndarray:
        """[rows, 1 or 2] the spans that are read at an offset from each row's own."""
        return self.neighbours[offset][:, None] if offset else self.spans

    def keys_at(self, offset: int) -> np.ndarray | None:
        """What a probe could memorise there: the word that it reads, unless the user named a key."""
        if not offset or self.key_name not in ("word type", "span text"):
            return self.keys
        return self.span_texts()[self.neighbours[offset]]

    def span_texts(self) -> np.ndarray:
        """[all spans] strings."""
        return np.array([p.text[start:end] for p in self.passages for start, end in p.spans], dtype=object)

    def without(self, unwanted: np.ndarray, reason: str) -> "Targets":
        """Leave out the rows where the mask is True, and count them under `reason`."""
        if not unwanted.any():
            return self
        values = {column.name: getattr(self, column.name) for column in fields(self)}
        kept: dict = {
            name: value[~unwanted] for name, value in values.items() if isinstance(value, np.ndarray)
        }
        return replace(
            self,
            **kept,
            breakdowns={name: column[~unwanted] for name, column in self.breakdowns.items()},
            neighbours={offset: spans[~unwanted] for offset, spans in self.neighbours.items()},
            dropped=dict(Counter(self.dropped) + Counter({reason: int(unwanted.sum())})),
        )


def span_owners(passages: Sequence[Passage]) -> np.ndarray:
    """[all spans, 2]: each span's passage, and its place among that passage's spans."""
    sizes = np.array([len(passage.spans) for passage in passages], dtype=np.int64)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return np.stack([owners, np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners]], axis=1)


def announce(targets: Targets, folds: int | None = None) -> None:
    """Say what was chosen, while there is still time to stop."""
    for note in targets.notes:
        log.info("%s", note)
    if folds:
        log.info("Rows: %s, in %d folds by %s.", f"{len(targets):,}", folds, targets.group_unit)
    else:
        sizes = ", ".join(f"{len(targets.rows_of(split)):,} {split}" for split in ("train", "dev", "test"))
        log.info("Rows: %s. %s", sizes, targets.split_text if len(targets.rows_of("train")) else "")
    if targets.dropped:
        log.info("Left out: %s.", dropped_text(targets))
    for warning in targets.warnings:
        log.warning("%s", warning)


def dropped_text(targets: Targets) -> str:
    return "; ".join(f"{count:,} ({reason})" for reason, count in targets.dropped.items())
