"""Panels for what a sweep measures. Each function returns none when the run lacks the measure."""

from layerprobe.report import sites, wording
from layerprobe.report.figures.panels import (
    AMBER,
    BLACK,
    CONTROL,
    FLOOR,
    FOURTH,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    SKY,
    THIRD,
    Level,
    Panel,
    Style,
    by_site,
    curve,
    legible,
    nth_style,
    site_curve,
    site_panel,
)
from layerprobe.results.result import Result

_GUESS = Style(GREY, dashes=(8, 3))
_BASELINE_STYLES = {
    "majority": _GUESS,
    "mean": _GUESS,
    "chain": _GUESS,
    "ceiling": Style(ORANGE, dashes=(1, 1.5)),
    "lookup": Style(BLACK, dashes=(6, 2, 1, 2)),
    "random_vectors": Style(PINK, dashes=(3, 2)),
    "untrained": Style(GREEN, dashes=(6, 2, 1, 2)),
    "spelling": Style(AMBER, dashes=(2, 1)),
    "bag_of_words": Style(AMBER, dashes=(6, 2, 1, 2, 1, 2)),
    "bag_of_words_conversation": Style(PINK, dashes=(2, 1)),
    "bag_of_words_prompt": Style(BLACK, dashes=(1, 4)),
    "pixels": Style(AMBER, dashes=(6, 2, 1, 2, 1, 2)),
    "log_mel": Style(AMBER, dashes=(6, 2, 1, 2, 1, 2)),
    "duration": Style(SKY, dashes=(4, 4)),
    "length": Style(SKY, dashes=(4, 4)),
}
_TREE_MEASURES = {
    "uuas": ("Distance probe", "UUAS", "Share of edges found"),
    "dspr": ("Distance probe", "DSpr", "Rank correlation with distances"),
    "root_accuracy": ("Depth probe", "root accuracy", "Share of roots found"),
    "nspr": ("Depth probe", "NSpr", "Rank correlation with depths"),
}


def baseline_level(result: Result, key: str, value: float, label: str | None = None) -> Level:
    return Level(label or wording.baseline_name(key, result), value, _BASELINE_STYLES.get(key, FLOOR))


def scores(result: Result) -> list[Panel]:
    metric = wording.METRICS[result.metric]
    untrained_curve = by_site(result, "untrained", "Untrained model", THIRD)
    levels = [
        baseline_level(result, key, baseline.score.value)
        for key, baseline in result.baselines.items()
        if not (key == "untrained" and untrained_curve.points)
    ]
    control = by_site(result, "control", "Control task", CONTROL)
    title = f"{metric} beside {'control and ' if control.points else ''}baselines"
    return site_panel(
        result, title, metric, [by_site(result, "score", "Task"), control, untrained_curve], levels
    )


def selectivity(result: Result) -> list[Panel]:
    """Selectivity above its floor, or the margin where there is no selectivity."""
    metric = wording.METRICS[result.metric]
    line = by_site(result, "selectivity", "Selectivity")
    if not line.points:
        best = wording.best_baseline_name(result)
        margin = by_site(result, "margin", f"Margin over {best}")
        return site_panel(
            result, "Margin over the best baseline", f"{metric} − baseline", [margin], zero=True
        )
    vectors = result.baselines.get("random_vectors")
    levels = []
    if vectors and vectors.selectivity:
        label = f"Floor: {wording.baseline_phrase('random_vectors', result)}"
        levels = [baseline_level(result, "random_vectors", vectors.selectivity.value, label)]
    return site_panel(result, "Selectivity", f"{metric} − control", [line], levels, zero=True)


def untrained(result: Result) -> list[Panel]:
    random_weights = by_site(result, "untrained", "Untrained", THIRD)
    if not random_weights.points:
        return []
    metric = wording.METRICS[result.metric]
    curves = [
        by_site(result, "score", "Trained"),
        random_weights,
        by_site(result, "control", "Trained, control", CONTROL),
        by_site(result, "untrained_control", "Untrained, control", FOURTH),
    ]
    lead = by_site(result, "over_untrained", "Trained − untrained")
    return site_panel(result, "Trained and untrained model", metric, curves) + site_panel(
        result, "What training adds", f"Difference in {wording.in_sentence(metric)}", [lead], zero=True
    )


def capacity(result: Result) -> list[Panel]:
    if result.capacity is None:
        return []
    metric, points = wording.METRICS[result.metric], list(enumerate(result.capacity.points))
    curves = [
        curve("Task", ((x, point.score) for x, point in points), bars=True),
        curve("Control task", ((x, point.control) for x, point in points), CONTROL, bars=True),
        curve("Selectivity", ((x, point.selectivity) for x, point in points), THIRD, bars=True),
    ]
    title = f"Probe capacity at {result.capacity.place.label}"
    return [Panel(title, "Probe", metric, curves, ticks={x: point.name for x, point in points})]


def code_length(result: Result) -> list[Panel]:
    codes = [(entry.place, entry.code_length) for entry in result.layers if entry.code_length]
    if not codes:
        return []
    curves = [
        site_curve(result, "Task", ((place, code.compression) for place, code in codes)),
        site_curve(
            result, "Control task", ((place, code.control_compression) for place, code in codes), CONTROL
        ),
    ]
    prior = [Level("Label prior", codes[0][1].prior_compression)]
    return site_panel(result, "Online code length", "Compression (uniform bits / bits)", curves, prior)


def learning_curve(result: Result) -> list[Panel]:
    entry, where = sites.judged_with(result, "code_length")
    if not entry.code_length or not entry.code_length.learning_curve:
        return []
    points = entry.code_length.learning_curve
    curves = [
        curve("Task", ((point.rows, point.score) for point in points)),
        curve("Control task", ((point.rows, point.control) for point in points), CONTROL),
    ]
    title = f"Learning curve at {where}"
    return [Panel(title, "Training rows", "Dev accuracy", curves, log_x=True)]


def conditional(result: Result) -> list[Panel]:
    bits = by_site(result, "conditional_bits", "Conditional information")
    return site_panel(
        result, f"Information beyond {sites.input_label(result)}", "Bits per label", [bits], zero=True
    )


def structure(result: Result) -> list[Panel]:
    panels = []
    for measure, (probe, name, meaning) in _TREE_MEASURES.items():
        levels = [
            baseline_level(result, key, found.value)
            for key, baseline in result.baselines.items()
            if (found := getattr(baseline, "score" if measure == "uuas" else measure))
        ]
        panels += site_panel(result, f"{probe}: {name}", meaning, [by_site(result, measure, probe)], levels)
    return panels


def evaluations(result: Result) -> list[Panel]:
    if not result.evaluations:
        return []
    scored = [by_site(result, "score", "Original test set")]
    ranked = [by_site(result, "auroc", "Original test set")]
    guesses: dict[float, list[int]] = {}
    for index, other in enumerate(result.evaluations):
        style = nth_style(index + 1)
        scored.append(
            site_curve(result, other.name, ((entry.place, entry.score) for entry in other.layers), style)
        )
        ranked.append(
            site_curve(result, other.name, ((entry.place, entry.auroc) for entry in other.layers), style)
        )
        if other.majority_score is not None:
            guesses.setdefault(round(other.majority_score, 2), []).append(index)
    levels = []
    for first, *rest in guesses.values():
        names = ", ".join(result.evaluations[index].name for index in (first, *rest))
        label = "Training majority" if len(guesses) == 1 else f"Training majority: {names}"
        colour = GREY if rest or len(guesses) == 1 else nth_style(first + 1).colour
        levels.append(
            Level(label, result.evaluations[first].majority_score or 0, Style(colour, dashes=(1, 1.5)))
        )
    metric, chance = wording.METRICS[result.metric], Level("Chance", 0.5, Style(GREY, dashes=(1, 1.5)))
    return site_panel(result, f"{metric} on every set", metric, legible(scored), levels) + site_panel(
        result, "AUROC on every set", "AUROC", legible(ranked), [chance]
    )


def detection(result: Result) -> list[Panel]:
    auroc = by_site(result, "auroc", "AUROC")
    panels = site_panel(result, "Detection", "AUROC", [auroc], [Level("Chance", 0.5)])
    entry, where = sites.judged_with(result, "detection")
    if found := entry.detection:
        score = f"Probe's probability of class {found.positive}"
        calibration = [
            curve("Probe", ((mean, share) for mean, share, _ in found.calibration), bars=True),
            curve("Perfect calibration", [(0, 0.0), (1, 1.0)], FLOOR),
        ]
        histograms = [
            curve(
                f"Class {name}",
                ((edge / len(counts), rows) for edge, rows in enumerate([*counts, counts[-1]])),
                nth_style(index)._replace(marker=""),
                steps=True,
            )
            for index, (name, counts) in enumerate(found.histograms.items())
        ]
        panels += [
            Panel(f"Calibration at {where}", score, f"Share that is in class {found.positive}", calibration),
            Panel(f"Scores at {where}", score, "Test rows", histograms, zero=True),
        ]
    return panels
