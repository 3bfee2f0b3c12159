"""Users' texts: how they met the model's pieces, how many there were, and what a probe makes of new ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from layerprobe.report.kit import wording
from layerprobe.report.kit.markup import render
from layerprobe.report.kit.sections import Section
from layerprobe.report.kit.tables import Row, filled
from layerprobe.report.kit.terminal import empty_table, plain, spaced, table
from layerprobe.results.provenance import AlignedText, Alignment
from layerprobe.results.result import Result

_POOLED = "bold underline"


def sections() -> list[Section]:
    return [
        Section("alignment", "Alignment", lambda result: result.alignment and not result.method.medium),
        Section("data", "Data"),
    ]


def alignment_view(alignment: Alignment) -> RenderableType:
    """Sample texts as the model saw them, and the counts of odd cases."""
    return spaced(
        *(
            Group(plain(sample.origin, "bold"), _aligned(sample, alignment.rule))
            for sample in alignment.samples
        ),
        plain(f"Rule: {alignment.rule}. The pieces that it uses are in [brackets].", "dim"),
        table(alignment_counts(alignment)),
    )


def _aligned(sample: AlignedText, rule: str) -> RenderableType:
    def pieces(word: int | None) -> Text:
        marked = marked_pieces(sample, rule, word)
        return Text(" ").join(Text(f"[{piece}]", _POOLED) if used else Text(piece) for piece, used in marked)

    if len(sample.words) <= 1:
        return pieces(None)
    words = empty_table()
    words.add_column("Word", overflow="fold")
    words.add_column("Pieces", overflow="fold")
    for index, word in enumerate(sample.words):
        words.add_row(plain(word), pieces(index) or Text("no piece: left out", "italic"))
    return words


def marked_pieces(sample: AlignedText, rule: str, word: int | None = None) -> list[tuple[str, bool]]:
    """The pieces of one word, or of the whole text, each with whether the rule uses it."""
    indices = range(len(sample.pieces)) if word is None else sample.word_pieces[word]
    used = set(sample.pooled)
    if word is not None and rule in ("first", "last"):  # a shared piece may be pooled for the neighbour only
        used = set(indices[:1] if rule == "first" else indices[-1:])
    return [(wording.printable(sample.pieces[index]), index in used) for index in indices]


def alignment_counts(alignment: Alignment) -> list[Row]:
    counts = {
        "Texts": alignment.texts,
        "Words or spans": alignment.words,
        "Pieces": alignment.pieces,
        "Split into several pieces": alignment.split,
        "Sharing a piece with another word": alignment.shared,
        "Holding the unknown token": alignment.unknown,
        "Vanished: no piece, so left out": alignment.vanished,
        "Texts longer than the model allows": alignment.long_texts,
        "Left out of those long texts": alignment.cut,
    }
    return [{"What": name, "Count": count} for name, count in counts.items()]


def data_counts(result: Result) -> list[Row]:
    data = result.data
    counts: Row = {
        "Training rows": data.counts.train,
        "Dev rows": data.counts.dev,
        "Test rows": data.counts.test,
        "Classes": len(data.classes) or None,
        f"Test {wording.input_noun(result)}s also in train": data.overlap,
        "Test groups also in train": data.group_overlap or None,
        "Test rows whose control key is in train": None
        if data.seen_share is None
        else f"{data.seen_share:.1%}",
        "Rows left out": data.dropped,
        **{f"Left out: {reason}": rows for reason, rows in data.dropped_reasons.items()},
    }
    return [{"What": name, "Count": count} for name, count in counts.items() if count is not None]


def prediction_view(predicted: Sequence[Mapping[str, Any]]) -> RenderableType:
    """Each text with its label and the runner-up, or with its predicted values.

    Each has a `text`, a `label`, `probabilities` by class and `values` by output.
    """
    outputs = dict.fromkeys(name for entry in predicted for name in entry["values"])
    rows: list[Row] = []
    for entry in predicted:
        label, chances = entry["label"], entry["probabilities"]
        second = max((name for name in chances if name != label), key=chances.get, default=None)
        rows.append(
            {
                "Text": entry["text"],
                "Label": label,
                "Probability": chances.get(label),
                "Runner-up": None if second is None else f"{second} ({chances[second]:.3f})",
                **{f"Predicted {name}": entry["values"].get(name) for name in outputs},
                "Note": None if chances or entry["values"] else "no token to read",
            }
        )
    return table(filled(rows))


def render_token_scores(texts: list[list[tuple[str, float | None]]], *, title: str, legend: str) -> str:
    """A self-contained page. Each text is a list of (piece of text, score in 0..1 or None for unscored)."""
    return render("scored_tokens.html", texts=texts, title=title, legend=legend)
