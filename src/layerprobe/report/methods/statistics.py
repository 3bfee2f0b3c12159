"""The methods paragraph's sentences on how the site was chosen, and on intervals."""

from layerprobe.report import sites, wording
from layerprobe.results.result import Result


def statistics(result: Result) -> list[str]:
    method = result.method
    if result.judged.score.low is None:
        return [*_choice(result), "The test set was too small for confidence intervals."]
    widened = result.peaks.selectivity is not None and len(method.control_seeds) > 1
    by_ranking = (
        "No development score stood out from guessing, so that choice went by how well rows were ranked."
    )
    with_students_t = "" if result.migrated_from == 1 else ", with Student's t"
    return [
        *_choice(result),
        by_ranking if method.chosen_by == "ranking" else "",
        "That set held one class, so the choice went by cross-entropy." if method.chosen_by == "loss" else "",
        f"Intervals are 95%, from {method.resamples:,} paired bootstrap resamples of the test set by "
        f"{method.resample_unit} ({method.resample_count:,} in all){with_students_t}"
        f"{', widened for the spread between control seeds' if widened else ''}; "
        f"they {wording.interval_scope(result)}.",
    ]


def _choice(result: Result) -> list[str]:
    """How the site that the verdict judges was chosen."""
    has_choice, validation = len(result.layers) > 1, result.cross_validation
    if validation is None:
        among = f"Of {sites.extent(result)}, we chose {result.verdict.place.label} on the development set."
        return [among] if has_choice else []
    sentences = [f"We used {len(validation.folds)}-fold cross-validation."]
    if has_choice:
        sentences.append(f"Each fold chose its {sites.noun(result)} on its own development rows.")
    if result.method.probe_saved:
        sentences.append(f"The saved probes are those of fold {validation.saved_fold + 1}.")
    return sentences
