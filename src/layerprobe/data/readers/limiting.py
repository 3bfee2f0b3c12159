"""`--limit`: a small corpus that still resembles the whole."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from layerprobe.data.corpus import Corpus, Text
from layerprobe.seeds import generator

_FEWEST_PER_SPLIT = 5
_FEWEST_RUNS = 10  # so that one long document cannot fill a split's share


def limited(corpus: Corpus, limit: int | None) -> Corpus:
    """About `limit` texts, shared between the splits in proportion and spread through each."""
    if limit is None or limit >= len(corpus):
        return corpus
    by_split: dict[str | None, list[int]] = {}
    for index, text in enumerate(corpus.texts):
        by_split.setdefault(text.split, []).append(index)
    kept = []
    for split, indices in by_split.items():
        share = max(round(limit * len(indices) / len(corpus)), min(_FEWEST_PER_SPLIT, limit))
        runs = _runs(corpus.texts, indices, longest=max(2, share // _FEWEST_RUNS))
        kept += _spread(runs, share, generator("limit", split or ""))
    note = (
        f"--limit kept {len(kept):,} of {len(corpus):,} {corpus.medium or 'text'}s, spread through the data."
    )
    return replace(
        corpus,
        texts=tuple(corpus.texts[index] for index in sorted(kept)),
        settings=corpus.settings.model_copy(update={"limit": limit}),
        notes=(*corpus.notes, note),
    )


def _runs(texts: Sequence[Text], indices: list[int], longest: int) -> list[list[int]]:
    """What is kept or left as one: a document, or a stretch of a long one."""
    documents: dict[str | int, list[int]] = {}
    for index in indices:
        documents.setdefault(texts[index].document or index, []).append(index)
    return [whole[at : at + longest] for whole in documents.values() for at in range(0, len(whole), longest)]


def _spread(runs: list[list[int]], share: int, random: np.random.Generator) -> list[int]:
    # A random run from each stretch of the file. Even steps would keep one class of a file that alternates.
    wanted = min(len(runs), max(1, round(share * len(runs) / sum(map(len, runs)))))
    edges = np.arange(wanted + 1) * len(runs) // wanted
    picks = random.permutation(random.integers(edges[:-1], edges[1:]))
    kept: list[int] = []
    for pick in dict.fromkeys([*picks.tolist(), *random.permutation(len(runs)).tolist()]):
        if len(kept) >= share:
            break
        kept += runs[pick]
    return kept
