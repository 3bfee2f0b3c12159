"""One plain sentence on each further question that a sweep was asked."""

from collections.abc import Callable

from layerprobe.errors import listing
from layerprobe.report import sites, wording
from layerprobe.report.prose.numbers import interval
from layerprobe.results.layers import Capacity
from layerprobe.results.result import Result


def worded(result: Result) -> Result:
    if result.verdict.text:
        return result
    findings = {name: text for name, write in _WRITERS.items() if (text := write(result))}
    capacity = result.capacity and result.capacity.model_copy(update={"text": _capacity(result.capacity)})
    return result.model_copy(update={"findings": findings | result.findings, "capacity": capacity})


def _untrained(result: Result) -> str:
    best, twins = result.judged, result.method.twins or 1
    if not (best.untrained and best.over_untrained):
        return ""
    drawn = f" (the mean of {twins} draws)" if twins > 1 else ""
    opening = (
        f"At {sites.judged_label(result)}, the same architecture with random weights scores "
        f"{interval(best.untrained)}{drawn}"
    )
    if best.over_untrained.low is None:
        return f"{opening}; the test set is too small to say what training adds."
    if not best.over_untrained.above_zero:
        return f"{opening}; training adds nothing reliable: {interval(best.over_untrained)}."
    over_its_best = best.measures.get("over_best_untrained", best.over_untrained)
    if over_its_best.above_zero:
        return f"{opening}; training adds {interval(best.over_untrained)}."
    return f"{opening}, but against its own best site, training adds nothing reliable: {interval(over_its_best)}."


def _code_length(result: Result) -> str:
    if (code := result.judged.code_length) is None:
        return ""
    control = f", and the control's {interval(code.control_compression, '.2f')}" if code.control_bits else ""
    reliable = "shorter" if code.saving_over_prior.above_zero else "not reliably shorter"
    return (
        f"At {result.verdict.place.label}, the training labels compress {interval(code.compression, '.2f')} "
        f"times{control}. That code is {reliable} than one from class frequencies alone "
        f"({code.prior_compression:.2f} times)."
    )


def _conditional(result: Result) -> str:
    best = result.judged
    if (bits := best.conditional_bits) is None:
        return ""
    where, base = wording.capitalised(best.place.label), "layer 0" if result.ordered else "the first array"
    if bits.low is None:
        return f"The test set is too small to say what {best.place.label} adds beyond {base}."
    if not bits.above_zero:
        return f"{where} adds nothing reliable: {interval(bits, '.2f')} bits a label beyond {base}."
    text = f"{where} adds {interval(bits, '.2f')} bits a label beyond {base}."
    if result.method.layer_0_sees_one_token:
        text += f" Layer 0 is read at the {result.method.rule} position alone, so those bits may be in the others."
    elif "within_words" in best.measures and not best.measures["within_words"].is_above(0.5):
        text += " It cannot tell one word's labels apart, so those bits may be about the word alone."
    return text


def _detection(result: Result) -> str:
    best = result.judged
    if not (best.auroc and (found := best.detection)):
        return ""
    recall = found.note or (
        f"With the threshold set for 1% false positives on dev, recall of {found.positive} is "
        f"{interval(found.recall_at_1_fpr)} and the false-positive rate {interval(found.false_positive_rate)}."
    )
    if result.verdict.level == "none" or result.verdict.obstacle == "only_ranks":
        # The verdict has just given the AUROC, with the more cautious interval of its test.
        return "" if found.note else recall
    return f"At {sites.judged_label(result)}, AUROC is {interval(best.auroc)}. {recall}"


def _sparse(result: Result) -> str:
    if not result.judged.sparse:
        return ""
    entry, noun = sites.sparsest(result), sites.feature_noun(result)
    fewest, most = entry.sparse[0], entry.sparse[-1]
    text = (
        f"On dev, the best probe of {wording.counted(fewest.k, noun)} ({listing(fewest.features, 4)}) is at "
        f"{entry.place.label}. It scores {interval(fewest.score)}, against {fewest.random.value:.3f} for as many "
        f"{noun}s drawn at random"
    )
    if fewest.control:
        text += f" and {fewest.control.value:.3f} for a control task that chooses its own"
    further = f"{most.k} {noun}s score {most.score.value:.3f}, and " if most.k > fewest.k else ""
    return f"{text}. There, {further}all {noun}s together score {entry.score.value:.3f}."


def _slices(result: Result) -> str:
    parts, sentences = result.judged.slices, []
    if failing := [f"{one.column}={one.value} ({interval(one.score)})" for one in parts if one.below_chance]:
        sentences.append(
            f"The probe is reliably below chance on {listing(failing, 5)}, so it may be reading something else."
        )
    # A slice of one class is left out: nothing could beat guessing there.
    guessable = [
        f"{one.column}={one.value} ({one.score.value:.3f} against {one.baseline:.3f})"
        for one in parts
        if one.baseline is not None and one.score.value <= one.baseline < 1 and not one.below_chance
    ]
    if guessable:
        guess = "mean" if result.metric == "r2" else "commonest class"
        sentences.append(
            f"The probe does no better than always guessing the slice's own {guess} on {listing(guessable, 5)}."
        )
    return " ".join(sentences)


def _capacity(capacity: Capacity) -> str:
    text = (
        f"At {capacity.place.label}, going from the linear probe to an {capacity.points[-1].name} changes the "
        f"score by {interval(capacity.score_change, '+.3f')}"
    )
    if capacity.selectivity_change:
        text += f" and selectivity by {interval(capacity.selectivity_change, '+.3f')}"
    return f"{text}."


_WRITERS: dict[str, Callable[[Result], str]] = {
    "slices": _slices,
    "untrained": _untrained,
    "sparse": _sparse,
    "code_length": _code_length,
    "conditional": _conditional,
    "detection": _detection,
}
