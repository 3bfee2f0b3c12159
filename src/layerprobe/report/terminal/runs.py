"""Runs in the terminal."""

import math
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from layerprobe.report import tables, wording
from layerprobe.report.terminal.layout import lines, only, plain, spaced, table
from layerprobe.results.comparison import Comparison
from layerprobe.results.layers import Evaluation
from layerprobe.results.result import Result

_MEASURES_PER_TABLE = 7
_ROOMY_LAYER_NAME = 12  # characters; a longer one leaves room for one interval only


def summary(result: Result) -> RenderableType:
    """The layer table, baselines, peaks, verdict and findings."""
    metric, counts = wording.METRICS[result.metric], result.data.counts
    rows = f"{counts.train:,} train, {counts.dev:,} dev and {counts.test:,} test rows"
    return spaced(
        plain(wording.title(result), "bold") + plain(f"\n{result.data.name}: {rows}", "not bold"),
        *_layer_tables(result),
        table(tables.baselines(result), {metric} if result.method.study == "sweep" else ()),
        table(tables.capacity(result), {"Selectivity"}),
        lines([*wording.peak_lines(result), result.no_selectivity_reason]),
        Text("   ").join(
            Text.assemble(f"{question} ", (answer, "bold")) for question, answer, _ in wording.answers(result)
        ),
        plain(result.verdict.text),
        lines([*result.findings.values(), result.capacity.text if result.capacity else None]),
    )


def evaluation_table(result: Result, evaluation: Evaluation) -> RenderableType:
    """The run's probes on another set, by layer."""
    chosen = wording.layer_name(result, result.verdict.layer)
    return spaced(
        plain(f"{evaluation.name}: {wording.counted(evaluation.rows, 'row')}", "bold"),
        Group(
            table(tables.evaluation(result, evaluation), {wording.METRICS[result.metric]}, chosen),
            plain("* chosen on the original dev set. 95% intervals.", "dim"),
        ),
        plain(evaluation.text),
    )


def comparison_table(comparison: Comparison) -> RenderableType:
    """Each run's peak and verdict, the paired differences, and any failed cells."""
    rows = tables.peaks(comparison)
    columns = [name for name in (rows[0] if rows else ()) if name not in ("Margin", "Most selective layer")]
    return spaced(
        table(only(rows, columns)),
        table(tables.differences(comparison), {"First minus second"}),
        lines(f"Failed: {name}: {cause}" for name, cause in comparison.failures.items()),
    )


def _layer_tables(result: Result) -> Iterator[RenderableType]:
    chosen = wording.layer_name(result, result.verdict.layer)
    rows = tables.layers(result)
    intervals = {"Selectivity" if "Selectivity" in rows[0] else "Margin"}
    if all(len(entry.name or "") <= _ROOMY_LAYER_NAME and entry.converged for entry in result.layers):
        intervals.add(wording.METRICS[result.metric])
    best = wording.in_sentence(wording.baseline_name(result.best_baseline))
    key = f"* Best on dev. 95% intervals. Margin: lead over {best}."
    yield Group(table(rows, intervals, chosen), plain(key, "dim"))
    if further := tables.further_measures(result):
        measures = list(further[0])[1:]
        size = math.ceil(len(measures) / math.ceil(len(measures) / _MEASURES_PER_TABLE))
        for start in range(0, len(measures), size):
            yield table(only(further, ["Layer", *measures[start : start + size]]), chosen=chosen)
