"""Which files of a folder hold data and for which split, and a file of texts beside one of their labels."""

import re
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from layerprobe.data.corpus import Split, Text
from layerprobe.data.readers import column_names
from layerprobe.data.readers.column_names import LABEL_TIERS, name_key
from layerprobe.data.readers.guess.file_format import (
    classes_by_name,
    format_by_name,
    is_paperwork,
    label_files,
    without_shard,
)
from layerprobe.data.readers.media import media_sources
from layerprobe.data.readers.splits import MAYBE_SPLIT, split_of_file
from layerprobe.data.readers.table import ReadingLog, Row, Table
from layerprobe.errors import LayerprobeError, listing
from layerprobe.settings.data import ReadSettings

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")
_LEAST_SHARED = 0.75  # of all their columns, for files to be joined


@dataclass(frozen=True)
class DataFile:
    """A file to read, or a folder of images or clips, with what its neighbours and its name add to it."""

    path: Path
    labels: Path | None = None  # the file that labels it line for line
    named_class: str | None = None


def data_files(
    place: Path, settings: ReadSettings, reading_log: ReadingLog
) -> dict[Split | None, list[DataFile]]:
    """A folder's files by split, or all under None when no name says one. A lone file is under None too."""
    may_pair = settings.format is None and settings.delimiter is None and settings.header is None
    if not place.is_dir():
        return {None: [_with_its_pair(place, reading_log) if may_pair else DataFile(place)]}
    if sources := media_sources(place, settings, reading_log):
        return {split: [DataFile(path)] for split, path in sources.items()}
    files = _candidates(place, reading_log)
    labels = label_files(files) if may_pair else {}
    label_paths = set(labels.values())
    found = _by_split([path for path in files if path not in label_paths], place, reading_log)
    classes = _classes(found, place)
    return {
        split: [DataFile(path, labels.get(path), classes.get(path)) for path in paths]
        for split, paths in found.items()
    }


def with_class(texts: list[Text], named_class: str, name: str, reading_log: ReadingLog) -> list[Text]:
    """A file's texts with the class that its name gives. It is their label unless they have their own."""
    columns = {column for text in texts for column in (*text.columns, *text.word_columns)}
    filled = {name_key(column) for text in texts for column, cell in text.columns.items() if cell}
    named = {*column_names.LABEL, *(name_key(label) for tier in LABEL_TIERS for label in tier)}
    has_labels = texts[0].word_columns or "label" in map(name_key, columns) or filled & named
    column = "source_file" if "file" in map(str.lower, columns) else "file"
    added = {column: named_class} if has_labels else {column: named_class, "label": named_class}
    reading_log.note(name, f"the class in each file's name is in {' and '.join(map(repr, added))}.")
    return [replace(text, columns={**text.columns, **added}) for text in texts]


def joined(files: dict[str, list[Text]], reading_log: ReadingLog) -> list[Text]:
    """Files with no split in their names are one corpus, provided that they are alike."""
    columns = {name: _columns(texts) for name, texts in files.items()}
    every, shared = set.union(*columns.values()), set.intersection(*columns.values())
    if len(shared) < _LEAST_SHARED * len(every):
        described = (f"{name} ({listing(sorted(own), 8) or 'plain text'})" for name, own in columns.items())
        raise LayerprobeError(
            "The folder's files have different columns, and no train, dev or test in their names: "
            f"{listing(described)}. Give one of them as DATA, and another with `--test` if you wish."
        )
    column = "source_file" if "file" in every else "file"
    partial = f" Only some have {listing(sorted(every - shared))}." if every != shared else ""
    texts = []
    for name, own in files.items():
        reading_log.note(name, f"joined, with each file's name in the column {column!r}.{partial}")
        added = dict.fromkeys(sorted(every - columns[name]), "") | {column: name}
        texts += [replace(text, columns={**text.columns, **added}) for text in own]
    return texts


def _with_its_pair(path: Path, reading_log: ReadingLog) -> DataFile:
    """A file of labels means nothing alone, so it stands for its pair. A file of texts stands for itself."""
    if format_by_name(path):
        return DataFile(path)
    neighbours = [near for near in path.parent.glob("*") if not is_paperwork(near) and not near.is_dir()]
    for texts, labels in label_files(neighbours).items():
        if path == labels:
            return DataFile(texts, labels)
        if path == texts:
            reading_log.note(path.name, f"to read the labels in {labels.name} too, give that file instead.")
    return DataFile(path)


def _by_split(files: list[Path], folder: Path, reading_log: ReadingLog) -> dict[Split | None, list[Path]]:
    found: dict[Split | None, list[Path]] = {}
    for path in files:
        found.setdefault(split_of_file(path.name), []).append(path)
    if len(files) == 1 or set(found) == {None}:
        return {None: files}
    has_sure_train = any("train" in path.name.lower() for path in found.get("train", ()))
    may_lack_test = "test" not in found and any(MAYBE_SPLIT.search(path.name) for path in found.get(None, ()))
    if may_lack_test or (None in found and len(found) == 2 and not has_sure_train):
        raise LayerprobeError(
            f"Cannot tell which of {listing(path.name for path in files)} in {folder} is the train set, "
            "and which the test set. Give the first as DATA, and the others with `--dev` and `--test`."
        )
    if unnamed := found.pop(None, None):
        reading_log.warnings.append(
            f"{folder.name}: left out {listing(path.name for path in unnamed)}, "
            "since only files named train, dev or test are read."
        )
    return found


def _classes(found: dict[Split | None, list[Path]], folder: Path) -> dict[Path, str]:
    """Several files of one split must be its shards, or its classes."""
    for split, paths in found.items():
        if split and len({without_shard(path.name) for path in paths}) > 1:
            if classes := classes_by_name(found):
                return classes
            raise LayerprobeError(
                f"{folder} has several {split} files: {listing(path.name for path in paths)}. "
                "If their names are classes, give each class a file in two or more splits, the same for all. "
                "Otherwise give the train file as DATA and the others with `--dev` and `--test`."
            )
    return {}


def _candidates(folder: Path, reading_log: ReadingLog) -> list[Path]:
    try:
        entries = sorted(path for path in folder.iterdir() if not is_paperwork(path))
    except OSError as error:
        raise LayerprobeError(f"Cannot read {folder}: {error.strerror}.") from None
    closed = [path for path in entries if path.is_dir() or path.name.lower().endswith(_ARCHIVES)]
    # A UD release has each treebank file's plain text beside it.
    plain = {path.with_suffix(".txt") for path in entries if path.suffix == ".conllu"}
    files = [path for path in entries if path not in closed and path not in plain]
    names = listing(path.name for path in closed)
    if not files:
        inner = f" Name one of its folders, or unpack an archive: {names}." if closed else ""
        raise LayerprobeError(f"{folder} holds no data files.{inner}")
    if closed:
        reading_log.warnings.append(
            f"{folder.name}: left out {names}, since folders and archives are not opened."
        )
    if copies := plain.intersection(entries):
        reading_log.note(
            folder.name, f"read the .conllu files, not {listing(sorted(p.name for p in copies))}."
        )
    return files


def _columns(texts: list[Text]) -> set[str]:
    if "deprel" in texts[0].word_columns:  # a treebank's comments and features come and go
        return {"form", "upos", "head", "deprel"}
    return {name.lower() for name in (*texts[0].columns, *texts[0].word_columns)}


def paired_table(texts: str, name: str, labels: str, labels_name: str, reading_log: ReadingLog) -> Table:
    """A line's labels are one for each of its words, or else one for the whole text."""
    pairs = _line_pairs(texts, name, labels, labels_name)
    split_up = [(number, _words(text), _words(label)) for number, text, label in pairs]
    are_parallel = [len(words) == len(tags) for _, words, tags in split_up if len(words) > 1]
    if 2 * sum(are_parallel) <= len(are_parallel):
        _check_one_label_a_line(split_up, name, labels_name)
        reading_log.note(name, "each line's label is in the file beside it.")
        rows = [
            Row(f"{name}, line {number}", {"text": text, "label": label}) for number, text, label in pairs
        ]
        return Table(name, ["text", "label"], rows)
    for number, words, tags in split_up:
        if len(words) != len(tags):
            raise _unequal(number, words, tags, name, labels_name)
    reading_log.note(name, "each word's label is in the file beside it.")
    rows = [
        Row(f"{name}, line {number}", {"words": words, "label": tags}) for number, words, tags in split_up
    ]
    return Table(name, ["words", "label"], rows)


def _line_pairs(texts: str, name: str, labels: str, labels_name: str) -> list[tuple[int, str, str]]:
    pairs = []
    lines = zip_longest(texts.split("\n"), labels.split("\n"), fillvalue="")
    for number, (text, label) in enumerate(lines, 1):
        if bool(text.strip()) != bool(label.strip()):
            filled, empty = (name, labels_name) if text.strip() else (labels_name, name)
            raise LayerprobeError(
                f"{filled}, line {number}: {empty} has nothing on that line. The two must match line for line."
            )
        if text.strip():
            pairs.append((number, text, label))
    return pairs


def _check_one_label_a_line(
    split_up: list[tuple[int, list[str], list[str]]], name: str, labels_name: str
) -> None:
    """A class may be called "very good", but tags that are out of step seldom repeat as a whole."""
    several = [(number, words, tags) for number, words, tags in split_up if len(tags) > 1]
    distinct = {tuple(tags) for _, _, tags in several}
    if 2 * len(several) > len(split_up) and 2 * len(distinct) > len(several):
        for number, words, tags in several:
            if len(words) != len(tags):
                raise _unequal(number, words, tags, name, labels_name)


def _unequal(number: int, words: list[str], tags: list[str], name: str, labels_name: str) -> LayerprobeError:
    return LayerprobeError(
        f"{name}, line {number}: {len(words)} words, but {len(tags)} labels in {labels_name}. "
        "Give one label for each word, with spaces between them, or one for each line."
    )


def _words(line: str) -> list[str]:
    return re.findall(r"[^ \t]+", line.strip())  # a no-break space is part of its word
