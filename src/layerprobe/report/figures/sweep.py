"""Panels for what a sweep measures. Each function returns none when the run lacks the measure."""

from layerprobe.report import wording
from layerprobe.report.figures.panels import (
    AMBER,
    BLACK,
    CONTROL,
    FLOOR,
    FOURTH,
    GREY,
    ORANGE,
    PINK,
    SKY,
    THIRD,
    Level,
    Panel,
    Style,
    by_layer,
    curve,
    layer_panel,
    nth_style,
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
    "bag_of_words": Style(AMBER, dashes=(6, 2, 1, 2, 1, 2)),
    "bag_of_words_conversation": Style(PINK, dashes=(2, 1)),
    "bag_of_words_prompt": Style(BLACK, dashes=(1, 4)),
    "length": Style(SKY, dashes=(4, 4)),
}


def scores(result: Result) -> list[Panel]:
    metric = wording.METRICS[result.metric]
    untrained_curve = by_layer(result, "untrained", "Untrained model", THIRD)
    levels = [
        Level(wording.baseline_name(key), baseline.score.value, _BASELINE_STYLES.get(key, FLOOR))
        for key, baseline in result.baselines.items()
        if not (key == "untrained" and untrained_curve.points)
    ]
    control = by_layer(result, "control", "Control task", CONTROL)
    title = f"{metric} beside {'control and ' if control.points else ''}baselines"
    return layer_panel(
        result, title, metric, [by_layer(result, "score", "Task"), control, untrained_curve], levels
    )


def selectivity(result: Result) -> list[Panel]:
    """Selectivity above its floor, or the margin where there is no selectivity."""
    metric = wording.METRICS[result.metric]
    line = by_layer(result, "selectivity", "Selectivity")
    if not line.points:
        best = wording.in_sentence(wording.baseline_name(result.best_baseline))
        margin = by_layer(result, "margin", f"Margin over {best}")
        return layer_panel(
            result, "Margin over the best baseline", f"{metric} − baseline", [margin], zero=True
        )
    vectors = result.baselines.get("random_vectors")
    levels = []
    if vectors and vectors.selectivity:
        levels = [
            Level("Floor: random word vectors", vectors.selectivity.value, _BASELINE_STYLES["random_vectors"])
        ]
    return layer_panel(result, "Selectivity", f"{metric} − control", [line], levels, zero=True)


def untrained(result: Result) -> list[Panel]:
    random_weights = by_layer(result, "untrained", "Untrained", THIRD)
    if not random_weights.points:
        return []
    metric = wording.METRICS[result.metric]
    curves = [
        by_layer(result, "score", "Trained"),
        random_weights,
        by_layer(result, "control", "Trained, control", CONTROL),
        by_layer(result, "untrained_control", "Untrained, control", FOURTH),
    ]
    lead = by_layer(result, "over_untrained", "Trained − untrained")
    return layer_panel(result, "Trained and untrained model", metric, curves) + layer_panel(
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
    title = f"Probe capacity at layer {result.capacity.layer}"
    return [Panel(title, "Probe", metric, curves, ticks={x: point.name for x, point in points})]


def code_length(result: Result) -> list[Panel]:
    codes = [(entry.layer, entry.code_length) for entry in result.layers if entry.code_length]
    curves = [
        curve("Task", ((layer, code.compression) for layer, code in codes)),
        curve("Control task", ((layer, code.control_compression) for layer, code in codes), CONTROL),
    ]
    prior = [Level("Label prior", code.prior_compression) for _, code in codes[:1]]
    return layer_panel(result, "Online code length", "Compression (uniform bits / bits)", curves, prior)


def learning_curve(result: Result) -> list[Panel]:
    entry = result.at(result.verdict.layer)
    if not entry.code_length or not entry.code_length.learning_curve:
        return []
    points = entry.code_length.learning_curve
    curves = [
        curve("Task", ((point.rows, point.score) for point in points)),
        curve("Control task", ((point.rows, point.control) for point in points), CONTROL),
    ]
    title = f"Learning curve at layer {entry.layer}"
    return [Panel(title, "Training rows", "Dev accuracy", curves, log_x=True)]


def conditional(result: Result) -> list[Panel]:
    bits = by_layer(result, "conditional_bits", "Conditional information")
    return layer_panel(result, "Information beyond layer 0", "Bits per label", [bits], zero=True)


def structure(result: Result) -> list[Panel]:
    panels = []
    measures = {"uuas": "UUAS", "dspr": "DSpr", "root_accuracy": "Root accuracy", "nspr": "NSpr"}
    for measure, name in measures.items():
        levels = [
            Level(wording.baseline_name(key), found.value, _BASELINE_STYLES.get(key, FLOOR))
            for key, baseline in result.baselines.items()
            if (found := getattr(baseline, "score" if measure == "uuas" else measure))
        ]
        probe = "Distance probe" if measure in ("uuas", "dspr") else "Depth probe"
        panels += layer_panel(result, f"{probe}: {name}", name, [by_layer(result, measure, probe)], levels)
    return panels


def evaluations(result: Result) -> list[Panel]:
    if not result.evaluations:
        return []
    scored = [by_layer(result, "score", "Original test set")]
    ranked = [by_layer(result, "auroc", "Original test set")]
    guesses: dict[float, list[int]] = {}
    for index, other in enumerate(result.evaluations):
        style = nth_style(index + 1)
        scored.append(curve(other.name, ((entry.layer, entry.score) for entry in other.layers), style))
        ranked.append(curve(other.name, ((entry.layer, entry.auroc) for entry in other.layers), style))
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
    metric = wording.METRICS[result.metric]
    return layer_panel(result, f"{metric} on every set", metric, scored, levels) + layer_panel(
        result, "AUROC on every set", "AUROC", ranked, [Level("Chance", 0.5, Style(GREY, dashes=(1, 1.5)))]
    )


def detection(result: Result) -> list[Panel]:
    auroc = by_layer(result, "auroc", "AUROC")
    panels = layer_panel(result, "Detection", "AUROC", [auroc], [Level("Chance", 0.5)])
    layer = result.verdict.layer
    if found := result.at(layer).detection:
        score = f"Probe's probability of {found.positive}"
        calibration = [
            curve("Probe", ((mean, share) for mean, share, _ in found.calibration), bars=True),
            curve("Perfect calibration", [(0, 0.0), (1, 1.0)], FLOOR),
        ]
        histograms = [
            curve(
                name,
                ((edge / len(counts), rows) for edge, rows in enumerate([*counts, counts[-1]])),
                nth_style(index)._replace(marker=""),
                steps=True,
            )
            for index, (name, counts) in enumerate(found.histograms.items())
        ]
        panels += [
            Panel(f"Calibration at layer {layer}", score, "Share that is positive", calibration),
            Panel(f"Scores at layer {layer}", score, "Test rows", histograms, zero=True),
        ]
    return panels
