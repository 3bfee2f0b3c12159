"""Which column holds the label, when no option says."""

from layerprobe.data.readers.splits import obvious_split_column
from layerprobe.data.readers.table import Table, is_number

LABEL_TIERS = (
    ("label",),
    ("labels", "gold_label", "class", "ner_tags", "tags", "tag"),
    ("target", "score", "sentiment", "category", "rating", "y"),
    ("upos",),
)
"""Obvious names. The first tier that the data has decides; two columns of one tier leave doubt."""


def evident_label(table: Table, others: list[str]) -> str | None:
    """The label of a table with no header, among the columns that are neither text nor split."""
    if "2" in others and obvious_split_column(table) == "1":
        return "2"  # SentEval
    if len(others) > 1:
        others = [column for column in others if not _identifies_rows(table.sample(column))]
    return others[0] if len(others) == 1 else None


def _identifies_rows(cells: list[object]) -> bool:
    values = [str(cell) for cell in cells]
    measured = all(map(is_number, values)) and not all(map(str.isdigit, values))
    return len(set(values)) == len(values) and not measured
