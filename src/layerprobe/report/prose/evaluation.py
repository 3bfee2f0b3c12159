"""How a run's probes did on another set, in words."""

from layerprobe.report import wording
from layerprobe.report.prose.numbers import interval
from layerprobe.results.layers import Evaluation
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
    if evaluation.majority_score is not None:
        scores += f"; the training majority scores {evaluation.majority_score:.3f}"
    sentences = [f"On {rows}, {site} has {scores}."]
    if at.score.low is None:
        sentences.append("The set has too few independent groups for an interval.")
    if at.inverted:
        sentences.append("The probe is inverted here: it is reliably below chance.")
    if evaluation.shared_texts:
        sentences.append(
            f"{evaluation.shared_texts:,} of its {wording.input_noun(result)}s are also in train."
        )
    if evaluation.shared_groups:
        group = result.method.settings.get("group")
        sentences.append(f"It shares {evaluation.shared_groups:,} values of {group} with train.")
    return " ".join([*sentences, *evaluation.warnings])
