"""Which files of a folder hold data, and for which split."""

import re
from pathlib import Path

from layerprobe.data.corpus import Split
from layerprobe.data.readers.remarks import Remarks
from layerprobe.data.readers.split_names import split_of_file
from layerprobe.errors import LayerprobeError, listing

_PAPERWORK = re.compile(
    r"[._~].*|(licen[cs]e|readme|copying|notice|changelog|citation|contributing)([._-].*)?|makefile"
    r"|dataset_(infos?|dict)\.json|stats\.xml|thumbs\.db|desktop\.ini"
    r"|.*(~|\.(md|rst|log|py|ipynb|sh|pl|pdf|html|png|jpg|bib|ya?ml|toml|lock|bak|zip|tgz|tar\.gz))",
    re.IGNORECASE,
)


def data_files(folder: Path, remarks: Remarks) -> dict[Split | None, list[Path]]:
    """A folder's files by split, or all under None when no name says one."""
    try:
        entries = sorted(path for path in folder.iterdir() if not _PAPERWORK.fullmatch(path.name))
    except OSError as error:
        raise LayerprobeError(f"Cannot read {folder}: {error.strerror}.") from None
    files = [path for path in entries if not path.is_dir()]
    if not files:
        inner = f" Name one of its folders: {listing(path.name for path in entries)}." if entries else ""
        raise LayerprobeError(f"{folder} holds no data files.{inner}")
    if len(files) == 1:
        return {None: files}
    found: dict[Split | None, list[Path]] = {}
    for path in files:
        found.setdefault(split_of_file(path.name), []).append(path)
    if set(found) == {None}:
        return found
    if unnamed := found.pop(None, None):
        remarks.warnings.append(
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


def _without_shard(name: str) -> str:
    """`train-00001-of-00002.parquet` and `cs_pdt-ud-train-a.conllu` are parts of one file."""
    return re.sub(r"-\d+-of-\d+(-[0-9a-f]+)?|(?<=-ud-train)-[a-z0-9-]+", "", name)
