"""Panels for probes on a few features."""

import math
from collections.abc import Sequence

from layerprobe.report import sites, wording
from layerprobe.report.figures.panels import (
    BLACK,
    BLUE,
    CONTROL,
    THIRD,
    Curve,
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
from layerprobe.report.figures.sweep import baseline_level
from layerprobe.results.layers import LayerResult
from layerprobe.results.result import Result

_MOST_CURVES = 6


def sparse(result: Result) -> list[Panel]:
    shown = sites.sparse_sites(result)
    if not shown:
        return []
    sizes = sorted(probe.k for probe in result.at(result.verdict.place).sparse)
    panels = [_at_site(result, entry, where, sizes) for entry, where in shown]
    return [*panels, *_across_sites(result, sizes), *_on_other_sets(result, sizes)]


def _at_site(result: Result, entry: LayerResult, where: str, sizes: list[int]) -> Panel:
    probes = [(math.log2(probe.k), probe) for probe in entry.sparse]
    curves = [
        curve(f"Best k {sites.feature_noun(result)}s", ((x, probe.score) for x, probe in probes), bars=True),
        curve(
            "Control task, its own best k", ((x, probe.control) for x, probe in probes), CONTROL, bars=True
        ),
        curve(
            f"k random {sites.feature_noun(result)}s",
            ((x, probe.random) for x, probe in probes),
            THIRD,
            bars=True,
        ),
    ]
    levels = [Level("Dense probe", entry.score.value, Style(BLUE, dashes=(1, 1.5)))]
    levels += [
        baseline_level(result, key, baseline.score.value)
        for key, baseline in result.baselines.items()
        if key in wording.GUESSES
    ]
    return _against_k(result, f"Sparse probes at {where}", sizes, curves, levels)


def _against_k(
    result: Result, title: str, sizes: list[int], curves: list[Curve], levels: Sequence[Level] = ()
) -> Panel:
    ticks = {math.log2(k): str(k) for k in sizes}
    x_label = f"Number of {sites.feature_noun(result)}s, k (log scale)"
    return Panel(title, x_label, wording.METRICS[result.metric], curves, levels, ticks)


def _across_sites(result: Result, sizes: list[int]) -> list[Panel]:
    if len(result.layers) == 1:
        return []
    curves = []
    for index, k in enumerate(sizes[:: math.ceil(len(sizes) / _MOST_CURVES)]):
        scores = [
            (entry.place, probe.score) for entry in result.layers for probe in entry.sparse if probe.k == k
        ]
        curves.append(site_curve(result, f"k = {k}", scores, nth_style(index)))
    curves.append(by_site(result, "score", "Dense probe", Style(BLACK, "*")))
    return site_panel(result, "Sparse and dense probes", wording.METRICS[result.metric], legible(curves))


def _on_other_sets(result: Result, sizes: list[int]) -> list[Panel]:
    place = result.verdict.place
    scores = [
        (other.name, entry.sparse)
        for other in result.evaluations
        for entry in other.layers
        if entry.place == place and entry.sparse
    ]
    if not scores:
        return []
    original = ("Original test set", {probe.k: probe.score for probe in result.at(place).sparse})
    curves = [
        curve(name, ((math.log2(k), score) for k, score in by_k.items()), nth_style(index), bars=True)
        for index, (name, by_k) in enumerate([original, *scores])
    ]
    return [_against_k(result, f"Every set, at {place.label}", sizes, curves)]
