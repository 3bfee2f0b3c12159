"""Data that is too large: a file that would not fit in memory, and the sample that `--limit` draws."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from layerprobe.data.corpus import Corpus, Text
from layerprobe.data.readers import decoding
from layerprobe.data.readers.fasta import FASTA_FORMATS
from layerprobe.data.readers.table import ReadingLog
from layerprobe.errors import LayerprobeError
from layerprobe.memory import free_host_memory
from layerprobe.seeds import generator

# The peak memory of reading, from measurements on tables, JSON Lines and treebanks.
_MEMORY_PER_BYTE = 8
_MEMORY_PER_ROW = 1000
_MEMORY_PER_LINE: dict[str | None, int] = {"conllu": 100, "conll": 400, "json": 0, "parquet": 0, "xlsx": 0}

_PART_MEMORY = 250 * 10**6  # fixed, so that the part is the same on every machine that needs one
_NEVER_IN_PART = ("json", "parquet", "xlsx", "paired")
_ONE_WORD_A_LINE = ("conll", "conllu")
_FEWEST_PER_SPLIT = 5
_FEWEST_RUNS = 10  # so that one long document cannot fill a split's share


def bytes_that_fit(path: Path, kind: str | None, limit: int | None) -> tuple[bytes, bool]:
    """The file's content, or its beginning if it is too large and there is a limit; and whether it is whole."""
    per_line = _MEMORY_PER_LINE.get(kind, _MEMORY_PER_ROW)
    room = free_host_memory()
    content = bytearray()
    needed = part_end = 0
    for chunk in decoding.chunks_of(path):
        content += chunk
        needed += _MEMORY_PER_BYTE * len(chunk) + per_line * chunk.count(b"\n")
        if needed <= min(_PART_MEMORY, room):
            part_end = len(content)
        if len(content) > decoding.MOST_BYTES or needed > room:
            break
    else:
        return bytes(content), True
    if limit is not None and part_end and kind not in _NEVER_IN_PART:
        return _whole_characters(content[:part_end]), False
    if len(content) > decoding.MOST_BYTES:
        raise _too_large(path, kind, f"holds more than the limit of {decoding.MOST_BYTES / 1e9:g} GB")
    raise _too_large(path, kind, f"would take more than the {room / 1e9:.1f} GB of memory that is free")


def _too_large(path: Path, kind: str | None, cause: str) -> LayerprobeError:
    """The refusal, with the ways out that this format has."""
    other_way = "" if kind in _NEVER_IN_PART else ", or `--limit` to draw from its first part"
    return LayerprobeError(f"{path} {cause}. Give a sample of its rows{other_way}.")


def first_part(text: str, name: str, kind: str | None, reading_log: ReadingLog) -> str:
    """The beginning of a file, without the sentence or row in which it breaks off."""
    lines = text.split("\n")[:-1]
    if kind in _ONE_WORD_A_LINE:
        while lines and lines[-1].strip():
            lines.pop()
    elif kind in FASTA_FORMATS:
        while lines and not lines.pop().startswith(">"):
            pass
    else:
        # An odd number of quotation marks leaves a cell open, so the row that opens it goes too.
        marks = sum(line.count('"') for line in lines)
        half = len(lines) // 2  # a TSV may never close its mark
        while marks % 2 and len(lines) > half:
            marks -= lines.pop().count('"')
    reading_log.warnings.append(
        f"{name} is too large to read whole, so `--limit` drew from its first {len(lines):,} lines only. "
        "If the file is sorted, by class or split for instance, give a shuffled sample instead."
    )
    return "\n".join(lines)


def _whole_characters(part: bytearray) -> bytes:
    """Cut after a space or control byte at a multiple of four, where a character ends in any encoding."""
    end = len(part) // 4 * 4
    while end and part[end - 1] > ord(" "):
        end -= 4
    return bytes(part[:end])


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
    note = f"`--limit` kept {len(kept):,} of {len(corpus):,} {corpus.medium or 'text'}s, spread through the data."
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
