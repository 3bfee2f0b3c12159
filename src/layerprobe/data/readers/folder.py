"""Which files of a folder hold data, and for which split."""

import re
from dataclasses import replace
from pathlib import Path

from layerprobe.data.corpus import Split, Text
from layerprobe.data.readers.formats import format_by_name
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.split_names import split_of_file
from layerprobe.errors import LayerprobeError, listing

_NEVER_DATA = re.compile(
    r"[.~].*|makefile|not-to-release|dataset_(infos?|dict)\.json|stats\.xml|thumbs\.db|desktop\.ini"
    r"|.*(~|\.(md|rst|log|py|ipynb|sh|pl|pdf|html|png|jpg|bib|ya?ml|toml|lock|bak))",
    re.IGNORECASE,
)
_PAPERWORK = re.compile(
    r"_.*|(licen[cs]e|readme)([._-].*)?|(copying|notice|changelog|citation|contributing)(\.\w+)?",
    re.IGNORECASE,
)
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")
_LEAST_SHARED = 0.75  # of all their columns, for files to be joined


def data_files(folder: Path, reading_log: ReadingLog) -> dict[Split | None, list[Path]]:
    """A folder's files by split, or all under None when no name says one."""
    files = _candidates(folder, reading_log)
    if len(files) == 1:
        return {None: files}
    found: dict[Split | None, list[Path]] = {}
    for path in files:
        found.setdefault(split_of_file(path.name), []).append(path)
    if set(found) == {None}:
        return found
    if (
        None in found
        and len(found) == 2
        and not any("train" in p.name.lower() for p in found.get("train", ()))
    ):
        raise LayerprobeError(
            f"Cannot tell which of {listing(path.name for path in files)} in {folder} is the train set. "
            "Give it as DATA, and the others with --dev and --test."
        )
    if unnamed := found.pop(None, None):
        reading_log.warnings.append(
            f"{folder.name}: left out {listing(path.name for path in unnamed)}, "
            "since only files named train, dev or test are read."
        )
    for split, paths in found.items():
        if len({_without_shard(path.name) for path in paths}) > 1:
            raise LayerprobeError(
                f"{folder} has several {split} files: {listing(path.name for path in paths)}. "
                "Give the train file as DATA and the others with --dev and --test."
            )
    return found


def joined(files: dict[str, list[Text]], reading_log: ReadingLog) -> list[Text]:
    """Files with no split in their names are one corpus, provided that they are alike."""
    columns = {name: _columns(texts) for name, texts in files.items()}
    every, shared = set.union(*columns.values()), set.intersection(*columns.values())
    if len(shared) < _LEAST_SHARED * len(every):
        described = (f"{name} ({listing(sorted(own), 8) or 'plain text'})" for name, own in columns.items())
        raise LayerprobeError(
            "The folder's files have different columns, and no train, dev or test in their names: "
            f"{listing(described)}. Give one of them as DATA, and another with --test if you wish."
        )
    column = "source_file" if "file" in every else "file"
    partial = f" Only some have {listing(sorted(every - shared))}." if every != shared else ""
    texts = []
    for name, own in files.items():
        reading_log.note(name, f"joined, with each file's name in the column {column!r}.{partial}")
        added = dict.fromkeys(sorted(every - columns[name]), "") | {column: name}
        texts += [replace(text, columns={**text.columns, **added}) for text in own]
    return texts


def _candidates(folder: Path, reading_log: ReadingLog) -> list[Path]:
    try:
        entries = sorted(path for path in folder.iterdir() if not _is_paperwork(path))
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


def _is_paperwork(path: Path) -> bool:
    if _NEVER_DATA.fullmatch(path.name):
        return True
    return bool(_PAPERWORK.fullmatch(path.name)) and not (format_by_name(path) or split_of_file(path.name))


def _columns(texts: list[Text]) -> set[str]:
    if "deprel" in texts[0].word_columns:  # a treebank's comments and features come and go
        return {"form", "upos", "head", "deprel"}
    return {name.lower() for name in (*texts[0].columns, *texts[0].word_columns)}


def _without_shard(name: str) -> str:
    """`train-00001-of-00002.parquet` and `cs_pdt-ud-train-a.conllu` are parts of one file."""
    return re.sub(r"-\d+-of-\d+(-[0-9a-f]+)?|(?<=-ud-train)-[a-z0-9-]+", "", name)
