"""Results as rich renderables that fit 80 columns."""

import math
import textwrap
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from layerprobe.report import tables, wording
from layerprobe.results.comparison import Comparison
from layerprobe.results.interventions import Erasure, Steering
from layerprobe.results.layers import Evaluation
from layerprobe.results.provenance import AlignedText, Alignment
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result

_MEASURES_PER_TABLE = 7
_ROOMY_LAYER_NAME = 12  # characters; a longer one leaves room for one interval only
_SURVIVAL_COLUMNS = ["Edit", "Rank", "Probe before", "Probe after", "Chance", "Lead that survives"]
_DAMAGE_COLUMNS = ["Edit", "Increase", "Random", "Control labels", "Beats both"]
_POOLED = "bold underline"


def plain(text: str, style: str = "") -> Text:
    """Users' text, with no markup read and no control character passed on."""
    return Text(wording.printable(text, keep="\n"), style=style)


def summary(result: Result) -> RenderableType:
    """The layer table, baselines, peaks, verdict and findings."""
    metric, counts = wording.METRICS[result.metric], result.data.counts
    rows = f"{counts.train:,} train, {counts.dev:,} dev and {counts.test:,} test rows"
    return _spaced(
        plain(wording.title(result), "bold") + plain(f"\n{result.data.name}: {rows}", "not bold"),
        *_layer_tables(result),
        _table(tables.baselines(result), {metric} if result.method.study == "sweep" else ()),
        _table(tables.capacity(result), {"Selectivity"}),
        _lines([*wording.peak_lines(result), result.no_selectivity_reason]),
        Text("   ").join(
            Text.assemble(f"{question} ", (answer, "bold")) for question, answer, _ in wording.answers(result)
        ),
        plain(result.verdict.text),
        _lines([*result.findings.values(), result.capacity.text if result.capacity else None]),
    )


def erasure_table(entries: Sequence[Erasure]) -> RenderableType:
    """How much of the property each edit removes, and its damage beside both controls."""
    parts = [_table(_only(tables.survival(entries), _SURVIVAL_COLUMNS))]
    for yardstick in dict.fromkeys(entry.yardstick for entry in entries):
        group = [entry for entry in entries if entry.yardstick == yardstick]
        measure = f"{wording.behaviour_name(group[0].metric)} from {wording.number(group[0].base)}"
        parts.append(
            Group(
                plain(f"Increase in {measure}, beside edits of the same size", "bold"),
                _table(_only(tables.damage(group), _DAMAGE_COLUMNS), {"Increase"}),
            )
        )
    return _spaced(*parts)


def steering_table(entries: Sequence[Steering]) -> RenderableType:
    """The dose-response of each direction."""
    return _spaced(*map(_steering, entries))


def evaluation_table(result: Result, evaluation: Evaluation) -> RenderableType:
    """The run's probes on another set, by layer."""
    chosen = wording.layer_name(result, result.verdict.layer)
    return _spaced(
        plain(f"{evaluation.name}: {wording.counted(evaluation.rows, 'row')}", "bold"),
        Group(
            _table(tables.evaluation(result, evaluation), {wording.METRICS[result.metric]}, chosen),
            plain("* chosen on the original dev set. 95% intervals.", "dim"),
        ),
        plain(evaluation.text),
    )


def alignment_view(alignment: Alignment) -> RenderableType:
    """Sample texts as the model saw them, and the counts of odd cases."""
    return _spaced(
        *(
            Group(plain(sample.origin, "bold"), _aligned(sample, alignment.rule))
            for sample in alignment.samples
        ),
        plain(f"Rule: {alignment.rule}. The pieces that it uses are in [brackets].", "dim"),
        _table(tables.alignment_counts(alignment)),
    )


def comparison_table(comparison: Comparison) -> RenderableType:
    """Each run's peak and verdict, the paired differences, and any failed cells."""
    rows = tables.peaks(comparison)
    columns = [name for name in (rows[0] if rows else ()) if name not in ("Margin", "Most selective layer")]
    return _spaced(
        _table(_only(rows, columns)),
        _table(tables.differences(comparison), {"First minus second"}),
        _lines(f"Failed: {name}: {cause}" for name, cause in comparison.failures.items()),
    )


def prediction_table(predictions: Sequence[Mapping[str, Any]]) -> RenderableType:
    """Each text with its label and the runner-up, or with its predicted values."""
    return _table(tables.predictions(predictions))


def _layer_tables(result: Result) -> Iterator[RenderableType]:
    chosen = wording.layer_name(result, result.verdict.layer)
    rows = tables.layers(result)
    intervals = {"Selectivity" if "Selectivity" in rows[0] else "Margin"}
    if all(len(entry.name or "") <= _ROOMY_LAYER_NAME and entry.converged for entry in result.layers):
        intervals.add(wording.METRICS[result.metric])
    best = wording.in_sentence(wording.baseline_name(result.best_baseline))
    key = f"* Best on dev. 95% intervals. Margin: lead over {best}."
    yield Group(_table(rows, intervals, chosen), plain(key, "dim"))
    if further := tables.further_measures(result):
        measures = list(further[0])[1:]
        size = math.ceil(len(measures) / math.ceil(len(measures) / _MEASURES_PER_TABLE))
        for start in range(0, len(measures), size):
            yield _table(_only(further, ["Layer", *measures[start : start + size]]), chosen=chosen)


def _steering(entry: Steering) -> RenderableType:
    tokens = {"Rising": entry.rising, "Falling": entry.falling}
    return Group(
        plain(wording.steering_name(entry), "bold"),
        plain(f"Effect: change in {entry.measure}, from {wording.number(entry.base)} at dose 0", "dim"),
        _table(tables.doses(entry), {"Effect"}),
        *(
            plain(f"{name}: " + ", ".join(f"{token!r} {change:+.2f}" for token, change in moved))
            for name, moved in tokens.items()
            if moved
        ),
        plain(entry.text),
    )


def _aligned(sample: AlignedText, rule: str) -> RenderableType:
    def pieces(word: int | None) -> Text:
        marked = wording.marked_pieces(sample, rule, word)
        return Text(" ").join(Text(f"[{piece}]", _POOLED) if used else Text(piece) for piece, used in marked)

    if len(sample.words) <= 1:
        return pieces(None)
    table = _empty_table()
    table.add_column("Word", overflow="fold")
    table.add_column("Pieces", overflow="fold")
    for index, word in enumerate(sample.words):
        table.add_row(plain(word), pieces(index) or Text("no piece: left out", "italic"))
    return table


def _empty_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def _table(
    rows: list[tables.Row], intervals: Container[str] = (), chosen: str | None = None
) -> RenderableType:
    """Only the columns named in `intervals` show them. The row that starts with `chosen` is starred."""
    if not rows:
        return Group()
    table = _empty_table()
    textual = tables.textual(rows)
    for heading in rows[0]:
        if heading in textual:
            table.add_column(plain(heading), overflow="fold")
        else:
            lines = textwrap.fill(heading, 20 if heading in intervals else 9, break_long_words=False)
            table.add_column(plain(lines), justify="right", no_wrap=True)
    for row in rows:
        cells = [plain(tables.cell_text(cell)) for cell in row.values()]
        for text, (heading, cell) in zip(cells, row.items(), strict=True):
            if heading in intervals and isinstance(cell, Estimate) and wording.interval(cell):
                text.append(f" {wording.interval(cell)}", "dim")
        starred = chosen is not None and next(iter(row.values())) == chosen
        if starred:
            cells[0].append(" *")
        table.add_row(*cells, style="bold" if starred else None)
    return table


def _only(rows: list[tables.Row], headings: list[str]) -> list[tables.Row]:
    return [{heading: row[heading] for heading in headings if heading in row} for row in rows]


def _lines(lines: Iterable[str | None]) -> Text:
    return plain("\n".join(line for line in lines if line))


def _spaced(*parts: RenderableType | None) -> Group:
    """The parts that have something to show, with a blank line between."""
    shown = [part for part in parts if part and (not isinstance(part, Group) or part.renderables)]
    return Group(*[piece for part in shown for piece in (Text(), part)][1:])
