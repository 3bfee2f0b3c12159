"""Judging the site that dev chose: each claim needs all of its evidence."""

from dataclasses import dataclass

from layerprobe.results.layers import LayerResult
from layerprobe.results.record import Estimate, site_fields
from layerprobe.results.result import BeyondConfounds, Level, Metric, Obstacle, Permutation, Verdict

_LEAST_GROUPS_TO_CALL_INVERTED = 8  # with fewer, a probe that only tells groups apart is too often all wrong
_TO_99_PERCENT = 2.576 / 1.96
_NEARLY_MEMORISED = 0.9  # of the way from guessing to the ceiling
_NEARLY_PERFECT = 0.9  # a ranking
_LOWEST_SELECTIVITY = -0.05  # that a control at its ceiling can excuse


@dataclass(frozen=True)
class Circumstances:
    """What the verdict needs to know besides the judged site's measures."""

    groups: int  # that were tested
    control_at_ceiling: bool
    converged: bool
    split_is_given: bool
    ranks_across_folds: bool
    tests_context: bool
    beyond_confounds: BeyondConfounds | None = None
    confounds_block_selectivity: bool = False
    permutation: Permutation | None = None  # it takes the place of the ranking's interval
    too_few_groups: bool = False


def judge(best: LayerResult, metric: Metric, known: Circumstances) -> Verdict:
    # A probe leans away from the label that its fold held out, so rankings across folds fall below chance by nature.
    is_below_chance = (
        metric not in ("r2", "uuas")
        and not known.ranks_across_folds
        and is_inverted(best.measures["ranking"], 0.5, known.groups)
    )
    # Train and test are alike on a random split. Only relatives with opposite labels can mislead a probe there.
    parts_relatives = is_below_chance and not known.split_is_given
    level = "inconclusive" if parts_relatives else _decodability(best, metric, known)
    obstacle = None
    if level == "decodable" and (obstacle := _obstacle(best, metric, known)) is None:
        level = "selective"
    return Verdict(
        **site_fields(best.place),
        level=level,
        contextual=_is_contextual(best, metric, level) if known.tests_context else None,
        beyond_confounds=_beyond_confounds(level, known.beyond_confounds),
        obstacle=obstacle,
        control_at_ceiling=known.control_at_ceiling and level in ("decodable", "selective"),
        inverted=is_below_chance and known.split_is_given,
        split_parts_relatives=parts_relatives,
        permutation=known.permutation,
        too_few_groups=known.too_few_groups,
    )


def _decodability(best: LayerResult, metric: Metric, known: Circumstances) -> Level:
    if known.permutation:
        return "decodable" if known.permutation.passing_sites else "none"
    if known.too_few_groups or not _can_be_judged(best, metric):
        return "inconclusive"
    return "decodable" if is_decodable(best, metric) else "none"


def chance_ranking(metric: Metric) -> float:
    return 0.0 if metric == "r2" else 0.5


def is_decodable(best: LayerResult, metric: Metric) -> bool:
    """By ranking, since accuracy misses a rare class, and noise can beat a majority that has shifted."""
    if metric == "uuas":
        return _is_positive(best.over_majority)
    return best.measures["ranking"].is_above(chance_ranking(metric))


def is_inverted(measure: Estimate, chance: float, groups: int) -> bool:
    """Well below chance. Every run is asked this, so the bar is that of a 99% interval."""
    if groups < _LEAST_GROUPS_TO_CALL_INVERTED or measure.high is None:
        return False
    return measure.value + _TO_99_PERCENT * (measure.high - measure.value) < chance


def is_at_ceiling(control: float, guessing: float, ceiling: float) -> bool:
    """Whether a control task was memorised about as well as a lookup table could."""
    return ceiling > guessing and control - guessing >= _NEARLY_MEMORISED * (ceiling - guessing)


def _can_be_judged(best: LayerResult, metric: Metric) -> bool:
    """False without intervals, and where a perfect ranking of these rows, or a nearly perfect one, would fail."""
    if best.over_majority is None or best.over_majority.low is None:
        return False
    if (ranking := best.measures.get("ranking")) is None:
        return True
    if ranking.low is None or ranking.high is None:
        return False
    chance = chance_ranking(metric)
    if ranking.value > _NEARLY_PERFECT and not ranking.is_above(chance):
        return False
    return max(ranking.value - ranking.low, ranking.high - ranking.value) < 1 - chance


def _obstacle(best: LayerResult, metric: Metric, known: Circumstances) -> Obstacle | None:
    over_guessing = best.measures.get("over_test_majority") or best.measures.get("over_test_mean")
    if not (_is_positive(best.over_majority) and _is_positive(over_guessing or best.over_majority)):
        return "only_ranks"
    if best.selectivity is None:
        return "no_control"
    generalises = _generalises_to_new_words(best, metric)
    if obstacle := _obstacle_among_controls(best):
        is_behind = best.selectivity.below_zero or best.selectivity.value < _LOWEST_SELECTIVITY
        if is_behind or not known.control_at_ceiling:
            return obstacle
        if not generalises:
            return "held_out_types"
    if "over_spelling" in best.measures and not (best.measures["over_spelling"].above_zero or generalises):
        return "spelling"
    if best.over_untrained and not (
        best.over_untrained.above_zero and best.measures["over_best_untrained"].above_zero
    ):
        return "untrained"
    if known.beyond_confounds == "explained" or known.confounds_block_selectivity:
        return "confounds"
    return None if known.converged else "unconverged"


def _beyond_confounds(level: Level, found: BeyondConfounds | None) -> BeyondConfounds | None:
    """What cannot be read needs no explanation."""
    if found is None or level == "none":
        return None
    return "cannot_tell" if level == "inconclusive" else found


def _obstacle_among_controls(best: LayerResult) -> Obstacle | None:
    """What stands between the score and selectivity, if anything does."""
    if not _is_positive(best.selectivity):
        return "memorising"
    if "over_best_control" in best.measures and not best.measures["over_best_control"].above_zero:
        return "best_control"
    return None if _is_positive(best.over_floor) else "floor"


def _generalises_to_new_words(best: LayerResult, metric: Metric) -> bool:
    ranking, lead = (
        best.measures.get("held_out_types_ranking"),
        best.measures.get("held_out_types_over_spelling"),
    )
    return ranking is not None and ranking.is_above(chance_ranking(metric)) and _is_positive(lead)


def _is_contextual(best: LayerResult, metric: Metric, level: Level) -> bool | None:
    """Beating layer 0 is not enough: a function of the word alone can do that, by being easier to read."""
    if best.over_layer_0 is None or level == "inconclusive":
        return None
    if level == "none" or not best.over_layer_0.above_zero:
        return False
    if metric == "uuas":
        return True
    if "within_words" in best.measures:
        return best.measures["within_words"].is_above(chance_ranking(metric))
    has_words = best.seen is not None or best.unseen is not None
    return None if has_words else True


def _is_positive(lead: Estimate | None) -> bool:
    return lead is not None and lead.above_zero
