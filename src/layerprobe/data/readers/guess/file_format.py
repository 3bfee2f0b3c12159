"""What a file is, by its name and content: its format, whether it is data, and what it is to its neighbours."""

import re
from pathlib import Path

from layerprobe.data.corpus import Split
from layerprobe.data.readers.conllu import DECLARATION
from layerprobe.data.readers.grid import given_delimiter
from layerprobe.data.readers.guess.word_lines import looks_like_conll
from layerprobe.data.readers.splits import SPLITS, split_of_file
from layerprobe.settings.data import ReadSettings

_SUFFIXES = {
    **{f".{kind}": kind for kind in ("conllu", "conll", "csv", "tsv", "json", "jsonl", "parquet", "xlsx")},
    **dict.fromkeys((".bio", ".iob", ".iob2", ".conll03", ".conll09", ".conllx", ".sdp"), "conll"),
    **dict.fromkeys((".conllup", ".cupt"), "conllu"),
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fna"), "fasta"),
    ".ndjson": "jsonl",
    ".tab": "tsv",
    ".xlsm": "xlsx",
}
_COMMENT_LINES = r"(?:[ \t]*+(?:#.*+)?\n)*+"
_CONLLU_START = re.compile(
    _COMMENT_LINES + r"(?:1|1-\d+|0\.1)(?:\t[^\t\n]*+){5}\t(?:\d+|_)(?:\t[^\t\n]*+){3}\t?$", re.MULTILINE
)
_JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|\[\s*["\[\d]|"[^"\n]*"\s*[,\]]))')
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
_TEXT_WORDS |= {"sequence", "sequences"}
_NEVER_CLASSES = _LABEL_WORDS | _TEXT_WORDS | {"", "x", "y", "src", "tgt", "source", "target"}


def format_by_name(path: Path) -> str | None:
    """The format that a file's suffix names."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return "conll" if suffix.endswith("_conll") else _SUFFIXES.get(suffix)  # OntoNotes' .v4_gold_conll


def binary_format(content: bytes, by_name: str | None) -> str | None:
    """Parquet or xlsx, if the file is one. What is named a workbook may be a CSV all the same."""
    if by_name == "parquet" or content[:4] == content[-4:] == b"PAR1":
        return "parquet"
    is_zip = content.startswith(b"PK\x03\x04")
    return "xlsx" if is_zip and (by_name == "xlsx" or b"xl/workbook.xml" in content) else None


def text_format(content: str, by_name: str | None, settings: ReadSettings) -> str | None:
    """The format of a text file; None for a table or lines whose name says nothing."""
    by_name = None if by_name == "xlsx" else by_name
    if by_name in ("conllu", "json", "jsonl", "csv", "fasta"):
        return by_name
    if by_name is None and settings.delimiter is None and _JSON_START.match(content):
        return "json"
    may_have_tabs = settings.delimiter is None or given_delimiter(settings.delimiter) == "\t"
    if may_have_tabs and not settings.header and _starts_like_treebank(content):
        return "conllu"
    is_said_to_be_table = settings.delimiter is not None or settings.contrast
    if by_name != "conll" and not is_said_to_be_table and looks_like_conll(content, by_name == "tsv"):
        return "conll"
    return by_name


def _starts_like_treebank(content: str) -> bool:
    comments = re.match(_COMMENT_LINES, content)
    return bool((comments and DECLARATION.search(comments[0])) or _CONLLU_START.match(content))


def is_paperwork(path: Path) -> bool:
    """Whether this is a licence, a README, a script or the like."""
    if _NEVER_DATA.fullmatch(path.name):
        return True
    return bool(_PAPERWORK.fullmatch(path.name)) and not (format_by_name(path) or split_of_file(path.name))


def label_files(files: list[Path]) -> dict[Path, Path]:
    """Each file of texts with its file of labels, whose names differ only in a word such as `in` or `label`."""
    by_role: dict[tuple[str, ...], tuple[list[Path], list[Path]]] = {}
    for path in files:
        if format_by_name(path) in (None, "fasta"):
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
