"""What each table holds, whether it ends up in a page or in the terminal."""

from collections.abc import Iterable, Sequence

from layerprobe.report import wording
from layerprobe.results.comparison import Comparison
from layerprobe.results.interventions import Erasure, Steering
from layerprobe.results.layers import Evaluation
from layerprobe.results.provenance import Alignment, DataRecord
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result

Cell = str | bool | int | float | Estimate | None
Row = dict[str, Cell]  # heading -> cell; the rows of a table share their headings

_FURTHER_MEASURES = {
    "macro_f1": "Macro-F1",
    "balanced_accuracy": "Balanced accuracy",
    "auroc": "AUROC",
    "spearman": "Spearman",
    "dspr": "DSpr",
    "root_accuracy": "Root accuracy",
    "nspr": "NSpr",
    "seen": "Seen",
    "unseen": "Unseen",
    "without_overlap": "Without overlap",
    "untrained": "Untrained",
    "conditional_bits": "Bits beyond layer 0",
    "compression": "Compression",
}


def cell_text(cell: Cell) -> str:
    """A cell without its interval."""
    match cell:
        case None:
            return "–"
        case bool():
            return "yes" if cell else "no"
        case int():
            return f"{cell:,}"
        case float():
            return wording.number(cell)
        case Estimate():
            return wording.number(cell.value)
    return cell


def filled(rows: Iterable[Row]) -> list[Row]:
    """The rows, less the columns that are empty throughout."""
    table = list(rows)
    used = {heading for row in table for heading, cell in row.items() if cell is not None}
    return [{heading: cell for heading, cell in row.items() if heading in used} for row in table]


def textual(rows: list[Row]) -> set[str]:
    """The headings of the columns that hold words, which are set flush left."""
    return {
        name for row in rows for name, cell in row.items() if isinstance(cell, str) and not cell.endswith("%")
    }


def layers(result: Result) -> list[Row]:
    all_converged = all(entry.converged for entry in result.layers)
    return filled(
        {
            "Layer": wording.layer_name(result, entry.layer),
            wording.METRICS[result.metric]: entry.score,
            "Control": entry.control,
            "Selectivity": entry.selectivity,
            "Margin": entry.margin,
            "Converged": None if all_converged else entry.converged,
        }
        for entry in result.layers
    )


def further_measures(result: Result) -> list[Row]:
    """The measures that only some runs have; empty when this one has none."""
    shown = {field: heading for field, heading in _FURTHER_MEASURES.items() if field != result.metric}
    rows = filled(
        {"Layer": wording.layer_name(result, entry.layer)}
        | {heading: getattr(entry, field) for field, heading in shown.items()}
        for entry in result.layers
    )
    return rows if len(rows[0]) > 1 else []


def leads(result: Result) -> list[Row]:
    """The paired differences that the verdict rests on."""
    entry = result.at(result.verdict.layer)
    metric = wording.METRICS[result.metric]
    guess = {"r2": "the training mean", "uuas": "the chain"}.get(result.metric, "the majority class")
    best = wording.in_sentence(wording.baseline_name(result.best_baseline))
    differences = {
        f"{metric} over {guess}": entry.over_majority,
        f"{metric} over the best baseline ({best})": entry.margin,
        f"{metric} over the control (selectivity)": entry.selectivity,
        "Selectivity over that of random word vectors": entry.over_floor,
        f"{metric} over layer 0": entry.over_layer_0,
        f"{metric} over the untrained model": entry.over_untrained,
    }
    return [{"Lead": name, "Difference": lead} for name, lead in differences.items() if lead]


def baselines(result: Result) -> list[Row]:
    return filled(
        {
            "Baseline": wording.baseline_name(key),
            wording.METRICS[result.metric]: baseline.score,
            "Control": baseline.control,
            "Selectivity": baseline.selectivity,
            "DSpr": baseline.dspr,
            "Root accuracy": baseline.root_accuracy,
            "NSpr": baseline.nspr,
        }
        for key, baseline in result.baselines.items()
    )


def capacity(result: Result) -> list[Row]:
    return filled(
        {
            "Probe": point.name,
            "Parameters": point.parameters,
            wording.METRICS[result.metric]: point.score,
            "Control": point.control,
            "Selectivity": point.selectivity,
            "Converged": point.converged,
        }
        for point in (result.capacity.points if result.capacity else ())
    )


def code_length(result: Result) -> list[Row]:
    return filled(
        {
            "Layer": wording.layer_name(result, entry.layer),
            "Bits": round(code.bits),
            "Control bits": None if code.control_bits is None else round(code.control_bits),
            "Prior bits": round(code.prior_bits),
            "Compression": code.compression,
            "Control compression": code.control_compression,
            "Bits saved per label": code.saving_over_prior,
        }
        for entry in result.layers
        if (code := entry.code_length)
    )


def detection(result: Result) -> list[Row]:
    return filled(
        {
            "Layer": wording.layer_name(result, entry.layer),
            "AUROC": entry.auroc,
            "Recall at 1% FPR": found.recall_at_1_fpr,
            "Actual FPR": found.false_positive_rate,
            "Calibration error": found.calibration_error,
        }
        for entry in result.layers
        if (found := entry.detection)
    )


def evaluation(result: Result, other: Evaluation) -> list[Row]:
    return filled(
        {
            "Layer": wording.layer_name(result, entry.layer),
            wording.METRICS[result.metric]: entry.score,
            **({"Balanced accuracy": entry.balanced_accuracy} if result.metric == "accuracy" else {}),
            "AUROC": entry.auroc,
            "Recall at 1% FPR": entry.detection.recall_at_1_fpr if entry.detection else None,
            "Actual FPR": entry.detection.false_positive_rate if entry.detection else None,
            "Note": "inverted" if entry.inverted else None,
        }
        for entry in other.layers
    )


def damage(entries: Sequence[Erasure]) -> list[Row]:
    return filled(
        {
            "Edit": wording.erasure_name(entry),
            "Increase": entry.increase,
            "Random": entry.random_increase,
            "Control labels": entry.control_increase,
            "p (Holm)": entry.p_value,
            "Beats both": entry.beats_controls,
        }
        for entry in entries
    )


def survival(entries: Sequence[Erasure]) -> list[Row]:
    return filled(
        {
            "Edit": wording.erasure_name(entry),
            "Rank": entry.rank,
            "Probe before": entry.probe_before,
            "Probe after": entry.probe_after,
            "Chance": entry.probe_chance,
            "Lead that survives": None if entry.surviving_share is None else f"{entry.surviving_share:.0%}",
            "Top-1 change": entry.accuracy_change,
            "KL (nats)": entry.kl,
        }
        for entry in entries
    )


def class_damage(entry: Erasure) -> list[Row]:
    return filled(
        {
            "Class": group.name,
            "Rows": group.rows,
            "Increase": group.increase,
            "Random": group.random_increase,
            "Control labels": group.control_increase,
            "Top-1 change": group.accuracy_change,
            "KL (nats)": group.kl,
        }
        for group in sorted(entry.by_class, key=lambda group: -group.increase.value)
    )


def doses(entry: Steering) -> list[Row]:
    return filled(
        {
            "Dose": f"{dose.dose:g}",
            "Effect": dose.effect,
            "Random": dose.random_effect,
            "Wrong way": f"{dose.wrong_way:.0%}" if dose.dose else None,
            "Loss cost": dose.loss_increase,
        }
        for dose in sorted(entry.doses, key=lambda dose: dose.dose)
    )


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


def data_counts(data: DataRecord) -> list[Row]:
    counts: Row = {
        "Training rows": data.counts.train,
        "Dev rows": data.counts.dev,
        "Test rows": data.counts.test,
        "Classes": len(data.classes) or None,
        "Test texts also in train": data.overlap,
        "Test groups also in train": data.group_overlap or None,
        "Test rows whose control key is in train": None
        if data.seen_share is None
        else f"{data.seen_share:.1%}",
        "Rows left out": data.dropped,
        **{f"Left out: {reason}": rows for reason, rows in data.dropped_reasons.items()},
    }
    return [{"What": name, "Count": count} for name, count in counts.items() if count is not None]


def settings(result: Result) -> list[Row]:
    recorded = result.method.settings | {
        "data source": result.data.source,
        "data fingerprint": result.data.fingerprint,
        "model fingerprint": result.model.fingerprint,
    }
    return [
        {"Setting": name, "Value": None if value is None else str(value)} for name, value in recorded.items()
    ]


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
