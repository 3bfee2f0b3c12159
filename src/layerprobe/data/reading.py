"""Any source of data to a Corpus."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from layerprobe.data.corpus import Corpus, Split, Text
from layerprobe.data.readers.folder import data_files
from layerprobe.data.readers.formats import read_file
from layerprobe.data.readers.limiting import limited
from layerprobe.data.readers.locations import Location, locate
from layerprobe.data.readers.remarks import Remarks
from layerprobe.errors import LayerprobeError, listing
from layerprobe.settings.base import flag
from layerprobe.settings.data import ReadSettings

_Parts = dict[Split | None, list[Text]]
_HELD_OUT: tuple[Split, ...] = ("dev", "test")


def read(source: object, settings: ReadSettings | None = None) -> Corpus:
    """Read a file, a folder, `ud:NAME`, `sample:`, or data that is already in memory."""
    given = settings or ReadSettings()
    settings = given.part(ReadSettings)
    if isinstance(source, Corpus):
        return _reuse(source, settings)
    remarks = Remarks()
    held_out = {split: locate(name) for split in _HELD_OUT if (name := getattr(settings, split))}
    location = locate(source) if isinstance(source, str | os.PathLike) else None
    files = _choose_files(location, held_out, remarks)
    name, parts = (location.name, {}) if location else ("data", {})
    parts = {split: texts for split, texts in parts.items() if split not in held_out}
    parts |= _read_files(files, settings, remarks)
    corpus = Corpus(
        _with_splits(parts, set(held_out), name, remarks),
        name,
        location.source if location else None,
        settings.model_copy(update={split: place.source for split, place in held_out.items()}),
        dict(remarks.dropped),
        remarks.worded_notes(),
        tuple(remarks.warnings),
    )
    return limited(corpus, settings.limit)


def _reuse(corpus: Corpus, settings: ReadSettings) -> Corpus:
    late = [
        flag(name)
        for name, value in settings.model_dump(exclude_defaults=True, exclude={"limit"}).items()
        if value != getattr(corpus.settings, name)
    ]
    if late:
        raise LayerprobeError(f"This corpus is already read, so give {listing(late)} to lp.read instead.")
    limit, earlier = settings.limit, corpus.settings.limit
    if limit is None or limit == earlier or limit >= len(corpus):
        return corpus
    if earlier and corpus.source:  # a sample of a sample could not be read again from its settings
        return read(corpus.source, corpus.settings.model_copy(update={"limit": limit}))
    return limited(corpus, limit)


def _choose_files(
    location: Location | None, held_out: dict[Split, Location], remarks: Remarks
) -> dict[Split | None, list[Path]]:
    def files_at(place: Location) -> dict[Split | None, list[Path]]:
        return data_files(place.path, remarks) if place.path.is_dir() else {None: [place.path]}

    files = files_at(location) if location else {}
    for split, place in held_out.items():
        offered = files_at(place)
        if split not in offered and None not in offered:
            raise LayerprobeError(f"{place.source} has no {split} file. Give --{split} one of its files.")
        files[split] = offered.get(split) or offered[None]
    return files


def _read_files(files: dict[Split | None, list[Path]], settings: ReadSettings, remarks: Remarks) -> _Parts:
    uses = Counter(path.name for path in {path for paths in files.values() for path in paths})
    parts: _Parts = {}
    for split, paths in files.items():
        names = [path.name if uses[path.name] == 1 else str(path) for path in paths]
        read_in = {
            name: read_file(path, name, settings, remarks) for name, path in zip(names, paths, strict=True)
        }
        for name, texts in read_in.items():
            if not texts:
                raise LayerprobeError(f"{name}, line 1: the file holds no texts.")
            if split:
                remarks.note(name, f"the {split} set.")
        joined = split is None and len(paths) > 1
        parts[split] = _joined(read_in, remarks) if joined else [t for ts in read_in.values() for t in ts]
    return parts


def _joined(files: dict[str, list[Text]], remarks: Remarks) -> list[Text]:
    """Files with no split in their names are one corpus, provided that they are alike."""

    def columns(texts: list[Text]) -> frozenset[str]:
        if "deprel" in texts[0].word_columns:  # a treebank's comments and features come and go
            return frozenset(["CoNLL-U"])
        return frozenset(name.lower() for text in texts for name in (*text.columns, *text.word_columns))

    kinds = {name: columns(texts) for name, texts in files.items()}
    if len(set(kinds.values())) > 1:
        described = listing(
            f"{name} ({listing(sorted(kind), 8) or 'plain text'})" for name, kind in kinds.items()
        )
        raise LayerprobeError(
            f"The folder's files have different columns and no train, dev or test in their names: {described}. "
            "Give one of them as DATA, and another with --test if you wish."
        )
    column = "source_file" if "file" in next(iter(kinds.values())) else "file"
    for name in files:
        remarks.note(name, f"joined, with each file's name in the column {column!r}.")
    return [replace(t, columns={**t.columns, column: name}) for name, texts in files.items() for t in texts]


def _with_splits(parts: _Parts, flagged: set[Split], name: str, remarks: Remarks) -> tuple[Text, ...]:
    """A flag outranks a split column, and a split column outranks the name of a file."""
    texts: list[Text] = []
    for split in (None, "train", *_HELD_OUT):
        for text in parts.get(split, ()):
            if split in flagged:
                chosen = split
            elif text.split in flagged:
                remarks.dropped[f"{text.split} rows replaced by --{text.split}"] += 1
                continue
            else:
                chosen = text.split or split or ("train" if len(parts) > 1 else None)
            texts.append(text if chosen == text.split else replace(text, split=chosen))
    if not texts:
        raise LayerprobeError(f"The {name} holds no texts.")
    return tuple(texts)
