"""Tables of several runs."""

from layerprobe.report import sites, wording
from layerprobe.report.tables.cells import Row, filled
from layerprobe.results.comparison import Comparison
from layerprobe.results.result import Result
from layerprobe.site import Site


def peaks(comparison: Comparison) -> list[Row]:
    """What each run's verdict rests on, and the sites that the test set cannot tell from it."""
    has_one_metric = len({run.result.metric for run in comparison.runs}) == 1
    are_layers = all(_is_plain(run.result) for run in comparison.runs)
    noun = "layer" if are_layers else "site"

    def where(place: Site) -> int | str:
        return place.layer if are_layers else place.label

    rows: list[Row] = []
    for run in comparison.runs:
        result = run.result
        entry, metric = result.judged, wording.METRICS[result.metric]
        most_selective = result.peaks.selectivity
        rows.append(
            {
                "Run": run.name,
                noun.capitalize(): result.verdict.layer if are_layers else sites.judged_label(result),
                "Metric": None if has_one_metric else metric,
                metric if has_one_metric else "Score": entry.score,
                "Tied with": _others(result, result.peaks.score.tied_sites),
                "Higher on test": _others(result, result.peaks.score.higher_sites),
                "Selectivity": entry.selectivity,
                "Margin": entry.margin,
                f"Most selective {noun}": where(most_selective.place) if most_selective else None,
                "As selective": _others(result, most_selective.tied_sites) if most_selective else None,
                "More selective on test": _others(result, most_selective.higher_sites)
                if most_selective
                else None,
                "Verdict": result.verdict.level,
                "Used?": wording.answers(result)[-1].answer,
            }
        )
    return filled(rows)


def _others(result: Result, keys: list[str]) -> str | None:
    """The sites that stand beside a peak."""
    places = [entry.place for entry in sites.ranked(result, result.layers) if entry.place.key in keys]
    return wording.sites_phrase(places) if places else None


def _is_plain(result: Result) -> bool:
    """Whether a layer's number says all about where the run was read."""
    return not (result.verdict.name or sites.profile_note(result) or result.cross_validation)


def differences(comparison: Comparison) -> list[Row]:
    where = {run.name: sites.judged_label(run.result) for run in comparison.runs}
    return [
        {
            "First": f"{pair.first}, {where[pair.first]}",
            "Second": f"{pair.second}, {where[pair.second]}",
            "First minus second": pair.score,
        }
        for pair in comparison.differences
    ]
