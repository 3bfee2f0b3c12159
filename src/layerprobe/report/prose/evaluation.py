"""How a run's probes did on another set, in words."""

from layerprobe.report import wording
from layerprobe.report.prose.numbers import interval
from layerprobe.results.layers import EvaluatedLayer, Evaluation
from layerprobe.results.result import Result


def worded(result: Result) -> Result:
    evaluations = [
        entry if entry.text else entry.model_copy(update={"text": _described(entry, result)})
        for entry in result.evaluations
    ]
    return result.model_copy(update={"evaluations": evaluations})


def _described(evaluation: Evaluation, result: Result) -> str:
    at = next(
        (entry for entry in evaluation.layers if entry.place == result.verdict.place), evaluation.layers[0]
    )
    site = at.place.label + (" (chosen on the original dev set)" if at.place == result.verdict.place else "")
    rows = f"the {evaluation.split} split of {evaluation.name}" if evaluation.split else evaluation.name
    scores = f"{wording.metric_phrase(result.metric)} {interval(at.score)}"
    if at.auroc:
        scores += f" and AUROC {interval(at.auroc)}"
    if evaluation.constant_score is not None:
        scores += f"; always guessing this set's commonest class scores {evaluation.constant_score:.3f}"
    elif evaluation.majority_score is not None:
        scores += f"; the training majority scores {evaluation.majority_score:.3f}"
    sentences = [f"On {rows}, {site} has {scores}."]
    if at.score.low is None:
        sentences.append("The set has too few independent groups for an interval.")
    if at.inverted:
        sentences.append("The probe is inverted here: it is reliably below chance.")
    return " ".join(
        [*sentences, *_on_alarm(evaluation, at), *_on_overlap(evaluation, result), *evaluation.warnings]
    )


def _on_alarm(evaluation: Evaluation, at: EvaluatedLayer) -> list[str]:
    if not (found := at.detection) or not (found.recall_at_1_fpr or found.false_positive_rate):
        return []
    rates = {"a recall": found.recall_at_1_fpr, "a false-positive rate": found.false_positive_rate}
    has = " and ".join(f"{name} of {interval(rate)}" for name, rate in rates.items() if rate)
    if alarm := evaluation.alarm:
        moment = "at any token" if alarm.at == "token" else "at the end"
        return [f"The alarm on {alarm.on}, raised {moment} above {alarm.threshold:.6g}, has {has}."]
    return [f"The sweep's threshold for {found.positive} has {has}."]


def _on_overlap(evaluation: Evaluation, result: Result) -> list[str]:
    sentences = []
    if evaluation.shared_texts:
        noun = "row" if result.method.unit == "array" else wording.input_noun(result)
        sentences.append(f"{evaluation.shared_texts:,} of its {noun}s are also in train.")
    if evaluation.shared_groups:
        group = result.method.settings.get("group")
        sentences.append(f"It shares {evaluation.shared_groups:,} values of {group} with train.")
    if sentences:
        # An evaluation that does not know the option dates from when they always were.
        were_kept = evaluation.settings.get("keep_training_rows", True)
        sentences.append(
            "Those rows are scored too, which flatters the probe."
            if were_kept
            else f"The scores leave those out, and rest on the other {wording.counted(evaluation.rows, 'row')}."
        )
    return sentences
