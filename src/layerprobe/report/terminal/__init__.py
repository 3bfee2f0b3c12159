"""Results as rich renderables that fit 80 columns."""

from layerprobe.report.terminal.interventions import erasure_table, steering_table
from layerprobe.report.terminal.layout import plain
from layerprobe.report.terminal.runs import comparison_table, evaluation_table, summary
from layerprobe.report.terminal.texts import alignment_view, prediction_table

__all__ = [
    "alignment_view",
    "comparison_table",
    "erasure_table",
    "evaluation_table",
    "plain",
    "prediction_table",
    "steering_table",
    "summary",
]
