"""What each table holds, whether it ends up in a page, in LaTeX or in the terminal."""

from layerprobe.report.tables.breakdowns import folds, positions, slices, sparse
from layerprobe.report.tables.cells import Row, TableValue, cell_text, textual
from layerprobe.report.tables.comparison import differences, peaks
from layerprobe.report.tables.interventions import (
    class_damage,
    damage,
    doses,
    other_damage,
    pair_accuracy,
    slice_damage,
    survival,
    swap_damage,
)
from layerprobe.report.tables.sweep import (
    alignment_counts,
    baselines,
    capacity,
    code_length,
    data_counts,
    detection,
    evaluation,
    further_keys,
    further_measures,
    layers,
    leads,
    predictions,
    settings,
    verdict_measures,
)
from layerprobe.report.tables.tokens import errors_by_length

__all__ = [
    "Row",
    "TableValue",
    "alignment_counts",
    "baselines",
    "capacity",
    "cell_text",
    "class_damage",
    "code_length",
    "damage",
    "data_counts",
    "detection",
    "differences",
    "doses",
    "errors_by_length",
    "evaluation",
    "folds",
    "further_keys",
    "further_measures",
    "layers",
    "leads",
    "other_damage",
    "pair_accuracy",
    "peaks",
    "positions",
    "predictions",
    "settings",
    "slice_damage",
    "slices",
    "sparse",
    "survival",
    "swap_damage",
    "textual",
    "verdict_measures",
]
