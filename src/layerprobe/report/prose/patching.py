"""What a patching run found, in words."""

from layerprobe.errors import listing
from layerprobe.report import wording
from layerprobe.report.patch_maps import METHOD_PHRASES, cell_name, cells_of, layers, region_name, summary_of
from layerprobe.report.prose.numbers import interval
from layerprobe.results.patching import ChosenPatch, PatchSummary, Stage
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result

_MOST_STAGES = 5
_MOST_NAMED_CELLS = 3


def worded(result: Result) -> Result:
    if result.verdict.text:
        return result
    findings = {"patching": _route(result), "unedited": _unedited(result), "outdoes_whole": _excess(result)}
    verdict = result.verdict.model_copy(update={"text": _verdict(result)})
    return result.model_copy(
        update={"verdict": verdict, "findings": {key: text for key, text in findings.items() if text}}
    )


def _nats(estimate: Estimate | None) -> str:
    return interval(estimate, "z.2f")


def _verdict(result: Result) -> str:
    summary, model = summary_of(result), wording.model_name(result)
    chosen = summary.judged_patch
    subject = "what differs between the two texts of a pair"
    if not summary.does_task:
        claim = (
            f"Use cannot be tested, because {model} cannot do this task unedited, as far as these pairs show."
        )
    elif result.verdict.causal == "untested":
        claim = "Use cannot be tested, because there are too few pairs or groups for intervals."
    elif result.verdict.causal == "used":
        claim = f"{model} uses {subject}: swapping it moves the odds toward the other text's continuation."
    else:
        claim = f"No effect was found of swapping {subject}, at the places that were patched."
    basis = "" if result.verdict.causal == "untested" else _basis(summary)
    sentences = [claim, basis, _support(result, chosen), _beside(summary)]
    return " ".join(filter(None, [*sentences, "Decodability was not tested: no probe was scored."]))


def _basis(summary: PatchSummary) -> str:
    """What the verdict rests on, and why."""
    if len(summary.chosen) == 1 or summary.two_classes is None:
        return ""
    if not summary.two_classes:
        return "The pairs are not two classes, so they share no one direction and are judged on whole states."
    classes = "The pairs are two classes"
    if summary.turned:
        classes += (
            f" ({summary.turned:,} of {summary.pairs:,} were written the other way round, and were turned)"
        )
    if summary.judged != "whole":
        return f"{classes}, so they are judged on one direction."
    return (
        f"{classes}, but {METHOD_PHRASES[summary.chosen[1].method]} does not reliably carry the effect, so they "
        "are judged on whole states."
    )


def _beside(summary: PatchSummary) -> str:
    whole = summary.chosen[0]
    return (
        ""
        if summary.judged == "whole"
        else f"Where it does best, the whole state gives {_nats(whole.effect)}."
    )


def _support(result: Result, chosen: ChosenPatch) -> str:
    text = f"Swapping {METHOD_PHRASES[chosen.method]} moves the log odds by {_nats(chosen.effect)}"
    if chosen.random_effect:
        text += f", against {_nats(chosen.random_effect)} for random directions of the same length"
    if chosen.control_effect:
        text += f" and {_nats(chosen.control_effect)} for the control task"
    folds, where = result.method.folds or 1, cell_name(result, chosen)
    if folds == 1:
        return f"{text}, at {where}, where it does most."
    chooser = "its dev pairs" if chosen.effect.low is not None else "the other pairs"
    text += (
        f". Each fold was tested where {chooser} did best, which for {chosen.folds} of {folds} is {where}."
    )
    if chosen.outdoes_whole:
        text += (
            " There it outdoes the whole state, so it may not be the direction that the model itself uses."
        )
    return text


def _unedited(result: Result) -> str:
    summary = summary_of(result)
    return (
        f"Unedited, the model prefers each side's own continuation with accuracy {_nats(summary.accuracy)}. "
        f"Its log odds differ between the sides by {_nats(summary.gap)}, which is what a complete swap would give."
    )


def _route(result: Result) -> str:
    summary = summary_of(result)
    if not summary.route:
        return "At no layer and position does swapping the whole state reliably move the odds toward the other side."
    is_residual = summary.route[0].peak.site == "residual"
    text = _hand_overs(result, summary.route) if is_residual else _strongest_parts(result, summary.route)
    if summary.gap.low is None:
        return f"{text} With no intervals, that describes these pairs alone."
    if not summary.does_task:
        return f"{text} That is what moves the odds, and not how the task is solved."
    return text


def _hand_overs(result: Result, route: list[Stage]) -> str:
    first, *later = route
    is_complete = layers(result)[0] == 0 and not result.method.settings.get("positions")
    opening = "The property starts" if is_complete else "Among the places patched, the property starts"
    sentences = [f"{opening} at {_stage(result, first)}."]
    for number, stage in enumerate(later[: _MOST_STAGES - 1]):
        sentences.append(f"It {'then ' if number else ''}moves to {_stage(result, stage)}.")
    if len(route) > _MOST_STAGES:
        sentences.append(f"The lead changes {wording.counted(len(route) - _MOST_STAGES, 'more time')}.")
    if not later:
        sentences.append("No other position clearly takes the lead.")
    return " ".join(sentences)


def _stage(result: Result, stage: Stage) -> str:
    return (
        f"{region_name(result, stage.position)}, where swapping the whole state does most in "
        f"{wording.site(stage.layers)}, reaching {_nats(stage.peak.effect)} at layer {stage.peak.layer}"
    )


def _strongest_parts(result: Result, route: list[Stage]) -> str:
    """A part adds to the residual stream and hands nothing on, so the strongest are named."""
    _, part = wording.PARTS[route[0].peak.site]
    cells = [cell for cell in cells_of(result, "whole") if cell.reliable] or [stage.peak for stage in route]
    cells.sort(key=lambda cell: -cell.effect.value)
    toward = [cell for cell in cells[:_MOST_NAMED_CELLS] if cell.effect.value > 0]
    named = "; ".join(f"{cell_name(result, cell)}, {_nats(cell.effect)}" for cell in toward)
    first, last = route[0], route[-1]
    text = f"Among the {part} patched, the effect starts in layer {first.layers[0]}"
    text += f", at {region_name(result, first.position)}"
    if last.position != first.position:
        text += f", and by layer {last.layers[0]} has moved to {region_name(result, last.position)}"
    text += f". The strongest, swapped whole: {named}."
    if cells[-1].effect.value < 0:
        text += f" Pushing the other way: {cell_name(result, cells[-1])}, {_nats(cells[-1].effect)}."
    return text


def _excess(result: Result) -> str:
    sentences = []
    for chosen in summary_of(result).chosen:
        flagged = [cell for cell in cells_of(result, chosen.method) if cell.outdoes_whole]
        if flagged:
            flagged.sort(key=lambda cell: -abs(cell.effect.value))
            places = listing(
                (f"{c.place.label} at position {c.position}" for c in flagged), _MOST_NAMED_CELLS
            )
            sentences.append(
                f"{wording.capitalised(METHOD_PHRASES[chosen.method])} outdoes the whole state in "
                f"{wording.counted(len(flagged), 'cell')}: {places}."
            )
    if sentences:
        sentences.append(
            "Such a direction can work through a path that the model normally leaves idle, so trust the "
            "whole state there."
        )
    return " ".join(sentences)
