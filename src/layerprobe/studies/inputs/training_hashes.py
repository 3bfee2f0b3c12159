"""Hashes of a run's training texts and groups, so that overlap can be counted without the data."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import safetensors.numpy

from layerprobe.data.corpus import Corpus
from layerprobe.data.splits.related_texts import normalised
from layerprobe.data.targets.selection import group_values
from layerprobe.data.targets.targets import Targets
from layerprobe.passage import Passage
from layerprobe.seeds import stable_hash

HASHES_PATH = "probes/training_marks.safetensors"  # its name since format 1


def training_hashes(corpus: Corpus, targets: Targets, group: str | None) -> bytes:
    return safetensors.numpy.save(_hashes_of_split(corpus, targets, "train", group))


def shared_with_training(
    hashes: bytes, corpus: Corpus, targets: Targets, group: str | None
) -> tuple[int, int | None]:
    """How many distinct test texts, and --group values, were also trained on."""
    trained, tested = safetensors.numpy.load(hashes), _hashes_of_split(corpus, targets, "test", group)
    texts, groups = (int(np.isin(tested[kind], trained[kind]).sum()) for kind in ("texts", "groups"))
    return texts, groups if len(tested["groups"]) else None


def _hashes_of_split(
    corpus: Corpus, targets: Targets, split: str, group: str | None
) -> dict[str, np.ndarray]:
    owners = np.unique(targets.span_owners()[targets.spans[targets.rows_of(split)], 0], axis=0)
    rows = [[targets.passages[index] for index in row] for row in owners]
    origins = {row[0].origin for row in rows}
    used = replace(corpus, texts=tuple(text for text in corpus.texts if text.origin in origins))
    return {
        "texts": _hashes(map(_content, rows)),
        "groups": _hashes(group_values(used, group) if group else ()),
    }


def _content(row: list[Passage]) -> str:
    if row[0].file:
        return row[0].file.digest
    return normalised("\n".join(m.whole_text for m in row[0].messages) or "\n".join(p.text for p in row))


def _hashes(values: Iterable[str]) -> np.ndarray:
    return np.array(sorted({stable_hash(value) for value in values}), dtype=np.int64)
