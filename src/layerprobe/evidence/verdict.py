"""Judging the best dev layer, and wording the claim no more strongly than its evidence."""

from collections.abc import Mapping

from layerprobe.evidence.bootstrap import LEAST_UNITS
from layerprobe.results.layers import Baseline, LayerResult
from layerprobe.results.record import Estimate
from layerprobe.results.result import Level, Metric, Peaks, Verdict

METRIC_NAMES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "r2": "R²", "uuas": "UUAS"}
BASELINE_NAMES = {
    "majority": "the majority class",
    "mean": "the training mean",
    "chain": "the left-to-right chain",
    "lookup": "a lookup table",
    "random_vectors": "random word vectors",
    "bag_of_words": "a bag of words",
    "bag_of_words_conversation": "a bag of the conversation's words",
    "bag_of_words_prompt": "a bag of the prompt's words",
    "length": "length alone",
    "untrained": "the untrained model",
}


def interval(estimate: Estimate | None, spec: str = ".3f") -> str:
    """A value with its bounds, for use in a sentence."""
    if estimate is None:
        return "undefined"
    bounds = "" if estimate.low is None else f" [{estimate.low:{spec}}, {estimate.high:{spec}}]"
    return f"{estimate.value:{spec}}{bounds}"


def is_inverted(score: Estimate, auroc: Estimate | None, metric: Metric, guessing: float) -> bool:
    """Reliably worse than guessing at random among the classes."""
    if metric in ("r2", "uuas"):
        return False
    if auroc is not None and auroc.high is not None:
        return auroc.high < 0.5
    return score.high is not None and score.high < guessing


def _beats_chance(best: LayerResult) -> bool:
    """When the test labels are distributed unlike train's, even noise can beat the training majority."""
    if best.balanced_accuracy is None:
        return best.score.above_zero
    return (best.balanced_accuracy.low or 0) > 1 / sum(entry.support > 0 for entry in best.per_class)


def level_of(best: LayerResult) -> Level:
    if best.over_majority is None or best.over_majority.low is None:
        return "inconclusive"
    if not (best.over_majority.above_zero and _beats_chance(best)):
        return "none"
    selective = all(lead is not None and lead.above_zero for lead in (best.selectivity, best.over_floor))
    return "selective" if selective else "decodable"


def judge(
    label: str,
    metric: Metric,
    layers: Mapping[int, LayerResult],
    baselines: Mapping[str, Baseline],
    best_baseline: str,
    peaks: Peaks,
    classes: int,
) -> Verdict:
    best = layers[peaks.score.layer]
    level = level_of(best)
    trivial, trivial_score = next((BASELINE_NAMES[name], b.score.value) for name, b in baselines.items())
    where = f"layer {best.layer}" + (f" ({best.name})" if best.name else "")
    scores = f"{METRIC_NAMES[metric]} {interval(best.score)}, against {trivial_score:.3f} for {trivial}"
    contextual = None
    if level == "inconclusive":
        sentences = [
            f"The test set is too small to judge {label}: intervals need {LEAST_UNITS} independent units.",
            f"At {where}, the best on dev: {scores}.",
        ]
    elif level == "none":
        sentences = [f"No evidence that this probe can read {label}: at {where}, the best on dev, {scores}."]
        if best.over_majority and best.over_majority.above_zero:
            sentences.append(
                "That lead comes from the test labels differing from train's: it is not reliably above chance."
            )
    else:
        claim = f"encodes {label} selectively" if level == "selective" else f"lets a probe read {label}"
        sentences = [
            f"L{where[1:]} {claim}: {scores}.",
            _on_selectivity(best, level),
        ]
        if best.selectivity is None or not best.margin.above_zero or level == "decodable":
            sentences.append(_on_margin(best, baselines[best_baseline], BASELINE_NAMES[best_baseline]))
        sentences += [_on_context(best), _on_late_peak(best, layers, peaks)]
    if best.over_layer_0 is not None and level != "inconclusive":
        contextual = level != "none" and best.over_layer_0.above_zero
    if is_inverted(best.score, best.auroc, metric, 1 / max(1, classes)):
        sentences.append("The probe is inverted on the test set: it scores reliably below chance.")
    return Verdict(
        level=level, layer=best.layer, contextual=contextual, text=" ".join(filter(None, sentences))
    )


def _on_selectivity(best: LayerResult, level: Level) -> str:
    if best.selectivity is None or best.control is None:
        return "There is no control task here, so this does not show that the model encodes it."
    numbers = (
        f"The control task reaches {best.control.value:.3f}, a selectivity of {interval(best.selectivity)}"
    )
    if level == "selective":
        return f"{numbers}, which is {interval(best.over_floor)} above that of random word vectors."
    if not best.selectivity.above_zero:
        return f"{numbers}, so the score could be the probe memorising."
    return f"{numbers}, but that is not reliably above what random word vectors get from identity alone."


def _on_margin(best: LayerResult, baseline: Baseline, name: str) -> str:
    rival = f"the best baseline, {name} ({baseline.score.value:.3f})"
    if best.margin.above_zero:
        return f"It beats {rival}, by {interval(best.margin)}."
    return f"It does not reliably beat {rival}: the margin is {interval(best.margin)}."


def _on_context(best: LayerResult) -> str:
    if best.over_layer_0 is None:
        return ""
    if best.layer == 0:
        return "No later layer does better on dev, so there is no sign that context helps."
    if best.over_layer_0.above_zero:
        return f"It beats layer 0 by {interval(best.over_layer_0)}."
    return "It does not reliably beat layer 0, so there is no sign that context helps."


def _on_late_peak(best: LayerResult, layers: Mapping[int, LayerResult], peaks: Peaks) -> str:
    if peaks.selectivity is None or best.layer in (peaks.selectivity.layer, *peaks.selectivity.ties):
        return ""
    peak = layers[peaks.selectivity.layer]
    assert peak.control and best.control
    fall, change = best.control.value - peak.control.value, peak.score.value - best.score.value
    opening = f"Selectivity peaks at layer {peak.layer}"
    if fall <= change:
        return f"{opening}."
    text = f"{opening}, but because the control falls by {fall:.3f} while the score changes by {change:+.3f}"
    if not (peak.conditional_bits and best.conditional_bits):
        return f"{text}: a sign of word identity fading, not of more being known."
    bits = f"{peak.conditional_bits.value:.2f} bits beyond layer 0, against {best.conditional_bits.value:.2f}"
    if peak.conditional_bits.low is not None and peak.conditional_bits.low > (
        best.conditional_bits.high or 0
    ):
        return f"{text}. It also holds new information: {bits} at layer {best.layer}."
    return f"{text}. It holds {bits} at layer {best.layer}, so the peak is fading word identity, not new information."


def further_findings(best: LayerResult) -> dict[str, str]:
    """One sentence for each further question that was asked."""
    findings = {}
    at = f"At layer {best.layer}"
    if best.untrained and best.over_untrained:
        conclusion = "training adds" if best.over_untrained.above_zero else "training adds nothing reliable:"
        findings["untrained"] = (
            f"{at}, the same architecture with random weights scores {interval(best.untrained)}; "
            f"{conclusion} {interval(best.over_untrained)}."
        )
    if code := best.code_length:
        control = (
            f", and the control's {interval(code.control_compression, '.2f')}" if code.control_bits else ""
        )
        reliable = "shorter" if code.saving_over_prior.above_zero else "not reliably shorter"
        findings["code_length"] = (
            f"{at}, the training labels compress {interval(code.compression, '.2f')} times{control}. "
            f"That code is {reliable} than one from class frequencies alone ({code.prior_compression:.2f} times)."
        )
    if bits := best.conditional_bits:
        amount = "adds" if bits.above_zero else "adds nothing reliable:"
        findings["conditional"] = (
            f"Layer {best.layer} {amount} {interval(bits, '.2f')} bits a label beyond layer 0."
        )
    if best.auroc and (found := best.detection):
        recall = found.note or (
            f"With the threshold set for 1% false positives on dev, recall of {found.positive} is "
            f"{interval(found.recall_at_1_fpr)} and the false-positive rate {interval(found.false_positive_rate)}."
        )
        findings["detection"] = f"{at}, AUROC is {interval(best.auroc)}. {recall}"
    return findings
