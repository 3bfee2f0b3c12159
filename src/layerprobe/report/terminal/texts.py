"""Users' texts in the terminal: how they met the model's pieces, and what a probe makes of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from layerprobe.report import tables, wording
from layerprobe.report.terminal.layout import empty_table, plain, spaced, table
from layerprobe.results.provenance import AlignedText, Alignment

_POOLED = "bold underline"


def alignment_view(alignment: Alignment) -> RenderableType:
    """Sample texts as the model saw them, and the counts of odd cases."""
    return spaced(
        *(
            Group(plain(sample.origin, "bold"), _aligned(sample, alignment.rule))
            for sample in alignment.samples
        ),
        plain(f"Rule: {alignment.rule}. The pieces that it uses are in [brackets].", "dim"),
        table(tables.alignment_counts(alignment)),
    )


def prediction_table(predictions: Sequence[Mapping[str, Any]]) -> RenderableType:
    """Each text with its label and the runner-up, or with its predicted values."""
    return table(tables.predictions(predictions))


def _aligned(sample: AlignedText, rule: str) -> RenderableType:
    def pieces(word: int | None) -> Text:
        marked = wording.marked_pieces(sample, rule, word)
        return Text(" ").join(Text(f"[{piece}]", _POOLED) if used else Text(piece) for piece, used in marked)

    if len(sample.words) <= 1:
        return pieces(None)
    words = empty_table()
    words.add_column("Word", overflow="fold")
    words.add_column("Pieces", overflow="fold")
    for index, word in enumerate(sample.words):
        words.add_row(plain(word), pieces(index) or Text("no piece: left out", "italic"))
    return words
