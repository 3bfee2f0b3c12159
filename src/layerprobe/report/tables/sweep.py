"""Tables of one run: its measures, its data and its predictions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from layerprobe.report import sites, wording
from layerprobe.report.layer_rows import statistics
from layerprobe.report.tables.cells import Row, filled
from layerprobe.results.layers import Evaluation
from layerprobe.results.provenance import Alignment
from layerprobe.results.result import Result

_MEASURES_PER_TABLE = 6
# The named measures that are a lead in score, and over what.
_RIVALS = {
    "over_best_control": "the control at its own best site",
    "over_test_majority": "the commonest class in test",
    "over_test_mean": "the test mean",
    "over_spelling": "spelling and frequency",
    "held_out_types_over_spelling": "{spelling}, on held-out {types}",
    "over_best_untrained": "the untrained model at its best site",
}
_FURTHER_FIELDS = (
    *("macro_f1", "balanced_accuracy", "auroc", "spearman", "dspr", "root_accuracy", "nspr"),
    *("seen", "unseen", "without_overlap", "untrained", "conditional_bits", "compression"),
)


def layers(result: Result) -> list[Row]:
    """Every site, or the best ones with the dev score that ranks them."""
    rows, is_ranked = sites.named_rows(result), sites.is_shortlisted(result)
    all_converged = all(entry.converged for _, entry in rows)
    return filled(
        {
            sites.heading(result): name,
            "Dev": entry.dev_score if is_ranked else None,
            wording.METRICS[result.metric]: entry.score,
            "Control": entry.control,
            "Selectivity": entry.selectivity,
            "Margin": entry.margin,
            "Converged": None if all_converged else entry.converged,
        }
        for name, entry in rows
    )


def further_keys(result: Result) -> list[str]:
    """The measures that only some runs have, by their names in results.json."""
    measured = [statistics(entry) for _, entry in sites.named_rows(result)]
    others = (entry for entry in result.layers if entry.place != result.verdict.place)
    by_name = (key for entry in others for key in entry.measures)  # the rest are in `verdict_measures`
    keys = dict.fromkeys([*_FURTHER_FIELDS, *by_name])
    return [key for key in keys if key != result.metric and any(key in found for found in measured)]


def further_measures(result: Result) -> list[list[Row]]:
    """Those measures, spread evenly over as many tables as they need."""
    keys = further_keys(result)
    if not keys:
        return []
    size = math.ceil(len(keys) / math.ceil(len(keys) / _MEASURES_PER_TABLE))
    return [_measures(result, keys[start : start + size]) for start in range(0, len(keys), size)]


def _measures(result: Result, keys: list[str]) -> list[Row]:
    return [
        {sites.heading(result): name}
        | {wording.measure_name(result, key): statistics(entry).get(key) for key in keys}
        for name, entry in sites.named_rows(result)
    ]


def leads(result: Result) -> list[Row]:
    """The paired differences that the verdict rests on."""
    entry = result.judged
    metric = wording.METRICS[result.metric]
    guess = {"r2": "the training mean", "uuas": "the chain"}.get(result.metric, "the majority class")
    best = wording.best_baseline_name(result)
    differences = {
        f"{metric} over {guess}": entry.over_majority,
        f"{metric} over the best baseline ({best})": entry.margin,
        f"{metric} over the control (selectivity)": entry.selectivity,
        f"Selectivity over that of {wording.baseline_phrase('random_vectors', result)}": entry.over_floor,
        f"{metric} over {sites.input_label(result)}": entry.over_layer_0,
        f"{metric} over the untrained model": entry.over_untrained,
    }
    for key, rival in _RIVALS.items():
        differences[f"{metric} over {rival.format(**wording.key_terms(result))}"] = entry.measures.get(key)
    return [{"Lead": name, "Difference": lead} for name, lead in differences.items() if lead]


def verdict_measures(result: Result) -> list[Row]:
    """The named measures where the verdict reads, other than the leads. Some are taken only there."""
    return [
        {"Measure": wording.measure_name(result, key), "Value": estimate}
        for key, estimate in result.judged.measures.items()
        if key not in _RIVALS
    ]


def baselines(result: Result) -> list[Row]:
    return filled(
        {
            "Baseline": wording.baseline_name(key, result),
            wording.METRICS[result.metric]: None if key == "ceiling" else baseline.score,
            "Control": baseline.score if key == "ceiling" else baseline.control,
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
            sites.heading(result): name,
            "Bits": round(code.bits),
            "Control bits": None if code.control_bits is None else round(code.control_bits),
            "Prior bits": round(code.prior_bits),
            "Compression": code.compression,
            "Control compression": code.control_compression,
            "Bits saved per label": code.saving_over_prior,
        }
        for name, entry in sites.named_rows(result)
        if (code := entry.code_length)
    )


def detection(result: Result) -> list[Row]:
    return filled(
        {
            sites.heading(result): name,
            "AUROC": entry.auroc,
            "Recall at 1% FPR": found.recall_at_1_fpr,
            "Actual FPR": found.false_positive_rate,
            "Calibration error": found.calibration_error,
        }
        for name, entry in sites.named_rows(result)
        if (found := entry.detection)
    )


def evaluation(result: Result, other: Evaluation) -> list[Row]:
    by_place = {entry.place: entry for entry in other.layers}
    entries = [by_place[entry.place] for entry in sites.listed(result) if entry.place in by_place]
    recall = f"Recall at {100 * (other.alarm.false_alarms if other.alarm else 0.01):g}% FPR"
    sparse_sizes = sorted({k for entry in entries for k in entry.sparse})
    return filled(
        {
            sites.heading(result): sites.name(result, entry.place),
            wording.METRICS[result.metric]: entry.score,
            **({"Balanced accuracy": entry.balanced_accuracy} if result.metric == "accuracy" else {}),
            "AUROC": entry.auroc,
            recall: entry.detection.recall_at_1_fpr if entry.detection else None,
            "Actual FPR": entry.detection.false_positive_rate if entry.detection else None,
            **{f"k = {k}": entry.sparse.get(k) for k in sparse_sizes},
            "Note": "inverted" if entry.inverted else None,
        }
        for entry in entries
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


def settings(result: Result) -> list[Row]:
    recorded = result.method.settings | {
        "data source": result.data.source,
        "data fingerprint": result.data.fingerprint,
        "model fingerprint": result.model.fingerprint,
    }
    return [
        {"Setting": name, "Value": None if value is None else str(value)} for name, value in recorded.items()
    ]


def predictions(predicted: Sequence[Mapping[str, Any]]) -> list[Row]:
    """Each has a `text`, a `label`, `probabilities` by class and `values` by output."""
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
    return filled(rows)
