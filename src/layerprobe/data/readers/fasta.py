"""FASTA: sequences whose words are their residues, with labels in the headers or one for each residue."""

import re
from dataclasses import dataclass, field

from layerprobe.data.corpus import Text
from layerprobe.data.readers.decoding import numbered_lines
from layerprobe.data.readers.splits import SPLITS
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Span
from layerprobe.settings.data import ReadSettings

FASTA_FORMATS = ("fasta", "labelled-fasta")
_KEY = re.compile(r"(?:^|\s)(\w+)=")
_BRACKETED = re.compile(r"\[(\w+)=([^\]]*)\]")  # as NCBI writes its fields
_NO_RESIDUE = re.compile(r"[^A-Za-z*.-]")


@dataclass
class _Record:
    origin: str
    columns: dict[str, str]
    lines: list[str] = field(default_factory=list)  # without white space
    labels: str | None = None


def read_fasta(
    content: str, name: str, settings: ReadSettings, labels_file: tuple[str, str] | None = None
) -> list[Text]:
    """`labels_file` is the content and the name of a second FASTA file, with a label for each residue."""
    records = _records(content, name)
    if settings.format == "labelled-fasta":
        for record in records:
            half = len(record.lines) // 2
            record.lines, record.labels = record.lines[:half], "".join(record.lines[half:])
    elif labels_file:
        _add_labels(records, _records(*labels_file), name, labels_file[1])
    elif settings.format is None:
        _refuse_lines_of_labels(records)
    longest = max((sum(map(len, record.lines)) for record in records), default=0)
    residues = tuple((place, place + 1) for place in range(longest))
    return [_text(record, residues) for record in records]


def _records(content: str, name: str) -> list[_Record]:
    records: list[_Record] = []
    for number, written in numbered_lines(content):
        line, origin = written.strip(), f"{name}, line {number}"
        if line.startswith(">"):
            records.append(_Record(origin, _header_columns(line[1:], origin)))
        elif line.startswith(";") or (line.startswith("#") and not records):
            continue
        elif records:
            records[-1].lines.append("".join(line.split()))
        else:
            raise LayerprobeError(
                f"{origin}: a FASTA file begins with a header, like >name. If this is not one, give its `--format`."
            )
    return records


def _header_columns(header: str, origin: str) -> dict[str, str]:
    """`id`, each `key=value`, any other words as `description`, and the parts between bars as `field1`, ..."""
    start, *pairs = _KEY.split(_BRACKETED.sub(" ", header))
    name, *description = start.split() or [""]
    found = [("id", name), *_BRACKETED.findall(header), *zip(pairs[::2], pairs[1::2], strict=True)]
    columns = {"description": " ".join(description)} if description else {}
    if "|" in start:
        columns |= {f"field{number}": part.strip() for number, part in enumerate(start.split("|"), 1)}
    for key, value in found:
        if columns.get(key) and columns[key] != value.strip():
            raise LayerprobeError(f"{origin}: the header gives {key} twice. Keep one.")
        columns[key] = value.strip()
    return columns


def _refuse_lines_of_labels(records: list[_Record]) -> None:
    """Labels such as H, E and C are residues too, so only the lengths of the lines can betray them."""

    def repeats(record: _Record) -> bool:
        lengths = list(map(len, record.lines))
        return any(lengths == lengths[: len(lengths) // times] * times for times in (2, 3))

    doubtful = [record for record in records if record.lines and repeats(record)]
    if 2 * len(doubtful) > len(records):
        raise LayerprobeError(
            f"{doubtful[0].origin}: the lines under this header could be one wrapped sequence, or a sequence and "
            "a label for each residue. Give `--format fasta` for the first, or `--format labelled-fasta` for the "
            "second."
        )


def _add_labels(records: list[_Record], labelled: list[_Record], name: str, labels_name: str) -> None:
    sequences, labels = _by_id(records), _by_id(labelled)
    for own, other, other_name in ((sequences, labels, labels_name), (labels, sequences, name)):
        if alone := next((record for key, record in own.items() if key not in other), None):
            raise LayerprobeError(
                f"{alone.origin}: {other_name} has no record {alone.columns['id']!r}. Add it, or remove this one."
            )
    for key, record in sequences.items():
        record.labels = "".join(labels[key].lines)
        for column, value in labels[key].columns.items():
            if record.columns.setdefault(column, value) != value and column != "description":
                raise LayerprobeError(
                    f"{record.origin} and {labels[key].origin} give different values of {column}. Keep one."
                )


def _by_id(records: list[_Record]) -> dict[str, _Record]:
    found: dict[str, _Record] = {}
    for record in records:
        if (first := found.setdefault(record.columns["id"], record)) is not record:
            raise LayerprobeError(f"{record.origin} has the same id as {first.origin}. Rename one.")
    return found


def _text(record: _Record, residues: tuple[Span, ...]) -> Text:
    sequence, origin = "".join(record.lines), record.origin
    if not sequence:
        raise LayerprobeError(
            f"{origin}: this record lacks its sequence or its labels. Complete or remove it."
        )
    if odd := _NO_RESIDUE.search(sequence):
        raise LayerprobeError(
            f"{origin}: this sequence holds {odd[0]!r}, which is no residue. If a line of labels follows each "
            "sequence, give `--format labelled-fasta`."
        )
    word_columns: dict[str, tuple[str | None, ...]] = {"form": tuple(sequence)}
    if record.labels is not None:
        if len(record.labels) != len(sequence):
            raise LayerprobeError(
                f"{origin}: the sequence has {len(sequence):,} residues and {len(record.labels):,} labels. "
                "Give one character for each residue."
            )
        word_columns["label"] = tuple(record.labels)
    columns = _with_validation_in_set(record.columns, origin)
    return Text(sequence, origin, columns["id"], residues[: len(sequence)], word_columns, columns)


def _with_validation_in_set(columns: dict[str, str], origin: str) -> dict[str, str]:
    """FLIP marks its dev set as `SET=train VALIDATION=True`."""
    keys = {key.lower(): key for key in columns}
    if not {"set", "validation"} <= set(keys) or columns[keys["validation"]].lower() != "true":
        return columns
    if SPLITS.get(columns[keys["set"]].lower()) == "test":
        raise LayerprobeError(f"{origin}: a sequence cannot be in both the test and the validation set.")
    return columns | {keys["set"]: "dev"}
