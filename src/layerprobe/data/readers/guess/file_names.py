"""What the names in a folder say: which files are data, which hold another's labels, and which name a class."""

import re
from pathlib import Path

from layerprobe.data.corpus import Split
from layerprobe.data.readers.guess.file_format import format_by_name
from layerprobe.data.readers.split_names import SPLITS, split_of_file

_NEVER_DATA = re.compile(
    r"[.~].*|makefile|not-to-release|dataset_(infos?|dict)\.json|stats\.xml|thumbs\.db|desktop\.ini"
    r"|.*(~|\.(md|rst|log|py|ipynb|sh|pl|pdf|html|png|jpg|bib|ya?ml|toml|lock|bak))",
    re.IGNORECASE,
)
_PAPERWORK = re.compile(
    r"_.*|(licen[cs]e|readme)([._-].*)?|(copying|notice|changelog|citation|contributing)(\.\w+)?",
    re.IGNORECASE,
)
_LABEL_WORDS = {"label", "labels", "tag", "tags"}
_TEXT_WORDS = {"in", "text", "texts", "word", "words", "sentence", "sentences", "sents", "tokens", "tok"}
_NEVER_CLASSES = _LABEL_WORDS | _TEXT_WORDS | {"", "x", "y", "src", "tgt", "source", "target"}


def is_paperwork(path: Path) -> bool:
    """Whether this is a licence, a README, a script or the like."""
    if _NEVER_DATA.fullmatch(path.name):
        return True
    return bool(_PAPERWORK.fullmatch(path.name)) and not (format_by_name(path) or split_of_file(path.name))


def label_files(files: list[Path]) -> dict[Path, Path]:
    """Each file of texts with its file of labels, whose names differ only in a word such as `in` or `label`."""
    by_role: dict[tuple[str, ...], tuple[list[Path], list[Path]]] = {}
    for path in files:
        if format_by_name(path) is None:
            words = [word.lower() for word in _words(path)]
            if path.suffix == ".out":  # only as a suffix: `out_of_domain.txt` holds texts
                words[-1] = "labels"
            rest = tuple(word for word in words if word not in _LABEL_WORDS | _TEXT_WORDS)
            texts, labels = by_role.setdefault(rest, ([], []))
            (labels if _LABEL_WORDS.intersection(words) else texts).append(path)
    return {texts[0]: labels[0] for texts, labels in by_role.values() if len(texts) == len(labels) == 1}


def classes_by_name(found: dict[Split | None, list[Path]]) -> dict[Path, str]:
    """What tells each split's files apart, as in `polite_train` and `blunt_train`, if all splits agree on it."""
    words = {
        path: [word for word in _words(path) if word.lower() not in SPLITS]
        for paths in found.values()
        for path in paths
    }
    common = set.intersection(*map(set, words.values()))
    classes = {path: "_".join(word for word in own if word not in common) for path, own in words.items()}
    in_splits = {frozenset(classes[path] for path in paths) for paths in found.values()}
    # Two files that leave the same name are one file in two formats.
    are_distinct = all(
        len({classes[path] for path in paths}) == len({without_shard(path.name) for path in paths})
        for paths in found.values()
    )
    # Numbered files may be folds, and then one's train set holds another's test set.
    are_names = not any(name.lower() in _NEVER_CLASSES or re.search(r"\d", name) for name in classes.values())
    return classes if len(found) > 1 and len(in_splits) == 1 and are_distinct and are_names else {}


def _words(path: Path) -> list[str]:
    """The words of a name, without a shard's number or a suffix that only tells the format."""
    name = Path(without_shard(path.name).removesuffix(".gz"))
    stem = name.stem if format_by_name(name) or name.suffix.lower() == ".txt" else name.name
    return re.findall(r"[^\W_]+", stem)


def without_shard(name: str) -> str:
    """`train-00001-of-00002.parquet` and `cs_pdt-ud-train-a.conllu` are parts of one file."""
    return re.sub(r"-\d+-of-\d+(-[0-9a-f]+)?|(?<=-ud-train)-[a-z0-9-]+", "", name)
