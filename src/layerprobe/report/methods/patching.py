"""The methods paragraph of a patching run."""

from layerprobe.errors import listing
from layerprobe.report import wording
from layerprobe.report.methods.provenance import model_details, software
from layerprobe.report.patch_maps import layers, positions, summary_of
from layerprobe.results.result import Result

_SITES = {
    "residual": "the residual stream",
    "attention": "the attention output",
    "mlp": "the MLP output",
    "head": "each attention head's input to the output projection",
    "neurons": "the MLP neurons",
}
_DIRECTIONS = {
    "mean": "the difference of the class means",
    "probe": "the weights of an L2-penalised logistic regression",
    "das": "a direction learnt by distributed alignment search (DAS)",
}


def patching_paragraph(result: Result) -> str:
    return " ".join(
        sentence for part in (_swaps, _directions, _statistics, software) for sentence in part(result)
    )


def _swaps(result: Result) -> list[str]:
    summary = summary_of(result)
    return [
        f"We ran interchange interventions on {model_details(result)}, with "
        f"{wording.counted(summary.pairs, 'pair')} ({result.data.name}), each in both directions, and "
        f"{'a' if result.method.bos else 'no'} BOS token.",
        f"One at a time, we patched {_SITES[result.patching[0].site]} in {wording.site(layers(result))} at the "
        f"last token of {wording.counted(len(positions(result)), 'region')}, reading each side at its own token "
        "positions. Layer k is the output of the k-th block, and layer 0 is the embedding output.",
        "The effect is the change in the log odds of the other side's continuation against the side's own, "
        "summed over their tokens.",
        f"Unedited accuracy was {wording.with_interval(summary.accuracy)}.",
    ]


def _directions(result: Result) -> list[str]:
    summary, settings = summary_of(result), result.method.settings
    methods = [chosen.method for chosen in summary.chosen if chosen.method != "whole"]
    if not methods:
        return ["We swapped the whole state."]
    sentences = [
        "We swapped the whole state, and its coordinate along one direction for each site and region: "
        f"{'; '.join(_DIRECTIONS[method] for method in methods)}.",
        f"As a control, each pair was moved equally far along one of {settings['draws']} random directions.",
    ]
    if summary.turned:
        sentences.append(
            f"Before fitting, we exchanged the sides of {wording.counted(summary.turned, 'pair')}, going by the "
            "continuations and the unedited odds, so that all bases were of one class."
        )
    if summary.two_classes is False:
        sentences.append("The pairs were not two classes, so use was judged on whole states.")
    if "das" in methods:
        sentences.append(
            f"DAS and its control task follow Arora, Jurafsky and Potts (2024), with {settings['das_steps']:,} "
            "steps of Adam; the control replaces the continuations with "
            f"{listing(f'“{token}”' for token in summary.control_continuations)}."
        )
    return sentences


def _statistics(result: Result) -> list[str]:
    method, summary = result.method, summary_of(result)
    sentences = [result.data.split_text]
    if summary.gap.low is None:
        sentences.append("There were too few pairs or groups for confidence intervals.")
    else:
        fitted = ", and directions were fitted on the remaining folds" if len(summary.chosen) > 1 else ""
        sentences += [
            f"For each test fold, the cell was chosen on one other fold{fitted}.",
            f"Intervals are 95%, from {method.resamples:,} bootstrap resamples by {method.resample_unit} "
            f"({method.resample_count:,} in all), which keep a pair with its reverse. Statements about the whole "
            "map are corrected for its cells by Holm's method.",
        ]
    return sentences
