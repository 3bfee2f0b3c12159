"""Tables of several runs."""

from layerprobe.report import wording
from layerprobe.report.tables.cells import Row, filled
from layerprobe.results.comparison import Comparison


def peaks(comparison: Comparison) -> list[Row]:
    """Each run at the layer that its verdict judges."""
    metrics = {wording.METRICS[run.result.metric] for run in comparison.runs}
    rows: list[Row] = []
    for run in comparison.runs:
        result = run.result
        entry, metric = result.at(result.verdict.layer), wording.METRICS[result.metric]
        most_selective = result.peaks.selectivity
        rows.append(
            {
                "Run": run.name,
                "Layer": entry.layer,
                "Metric": metric if len(metrics) > 1 else None,
                "Score" if len(metrics) > 1 else metric: entry.score,
                "Selectivity": entry.selectivity,
                "Margin": entry.margin,
                "Most selective layer": most_selective.layer if most_selective else None,
                "Verdict": result.verdict.level,
                "Used?": wording.answers(result)[-1].answer,
            }
        )
    return filled(rows)


def differences(comparison: Comparison) -> list[Row]:
    return [
        {
            "First": f"{pair.first}, layer {pair.first_layer}",
            "Second": f"{pair.second}, layer {pair.second_layer}",
            "First minus second": pair.score,
        }
        for pair in comparison.differences
    ]
