"""Which of a run's sites a table or a curve shows, and what they are called there.

Whatever is picked from many sites is picked on dev, so that the test set chooses nothing.
"""

from collections.abc import Iterable

from layerprobe.report.kit import wording
from layerprobe.results.layers import LayerResult
from layerprobe.results.record import Estimate
from layerprobe.results.result import Result
from layerprobe.site import Site, position_name

FOLDS_ROW = "By fold"
_MOST_LISTED = 30
_BEST_LISTED = 10


def layer_numbers(result: Result) -> list[int]:
    return sorted({entry.layer for entry in result.layers})


def offsets(result: Result) -> list[int]:
    return sorted({entry.offset for entry in result.layers})


def components(result: Result) -> list[str]:
    return list(dict.fromkeys(entry.site for entry in result.layers))


def is_one_per_layer(result: Result) -> bool:
    return result.ordered and len(layer_numbers(result)) == len(result.layers)


def noun(result: Result) -> str:
    """What one of the run's sites is called."""
    if not result.ordered:
        return "array"
    if is_one_per_layer(result):
        return "layer"
    return "head" if components(result) == ["head"] and len(offsets(result)) == 1 else "site"


def heading(result: Result) -> str:
    """Of the column that holds `name`."""
    return "Layer" if result.ordered else "Array"


def name(result: Result, place: Site) -> str:
    """Short, and unique within the run: "3", "3, head 5", "3, word -1", or an array's name."""
    if not result.ordered:
        return place.label
    if place.name:
        return f"{place.layer} ({place.name})"
    parts = [str(place.layer)]
    if place.component == "head":
        parts.append(f"head {place.index}")
    elif place.component != "residual" and len(components(result)) > 1:
        parts.append(place.component)
    if len(offsets(result)) > 1:
        parts.append(f"word {offset_name(place.offset)}")
    return ", ".join(parts)


def input_label(result: Result) -> str:
    """The site nearest to the input, which the others are compared with."""
    return result.layers[0].name or "layer 0"


def offset_name(offset: int) -> str:
    return f"{offset:+d}" if offset else "0"


def extent(result: Result) -> str:
    """What was probed: "13 layers", "12 MLP outputs", "144 heads at 5 positions"."""
    if not result.ordered:
        return wording.counted(len(result.layers), "array")
    kinds, read_at = components(result), offsets(result)
    in_model = {entry.place.in_model for entry in result.layers}
    counted = wording.counted(len(in_model), _countable(kinds[0]) if len(kinds) == 1 else "site")
    if len(read_at) > 1:
        return f"{counted} at {len(read_at)} positions"
    return f"{counted} at {position_name(read_at[0])}" if read_at[0] else counted


def _countable(component: str) -> str:
    return {"residual": "layer", "neurons": "neuron layer"}.get(component) or wording.PARTS[component][0]


def ranked(result: Result, entries: Iterable[LayerResult]) -> list[LayerResult]:
    """The best on dev first. The verdict's site leads, even where another ties with it."""
    chosen = result.verdict.place
    return sorted(entries, key=lambda entry: (entry.place != chosen, -entry.dev_score))


def at_most(result: Result, count: int) -> list[LayerResult]:
    """The `count` best sites, in the run's own order."""
    kept = {entry.place for entry in ranked(result, result.layers)[:count]}
    return [entry for entry in result.layers if entry.place in kept]


def is_shortlisted(result: Result) -> bool:
    """Whether tables list only the best sites."""
    return not is_one_per_layer(result) and len(result.layers) > _MOST_LISTED


def listed(result: Result) -> list[LayerResult]:
    """The sites that get a row in a table."""
    return ranked(result, result.layers)[:_BEST_LISTED] if is_shortlisted(result) else result.layers


def named_rows(result: Result) -> list[tuple[str, LayerResult]]:
    """The listed sites by name, and then the cross-validated measurements if there are any."""
    rows = [(name(result, entry.place), entry) for entry in listed(result)]
    if result.cross_validation:
        rows.append((FOLDS_ROW, result.judged))
    return rows


def judged_row(result: Result) -> str:
    """The name, among `named_rows`, of what the verdict rests on."""
    return FOLDS_ROW if result.cross_validation else name(result, result.verdict.place)


def judged_label(result: Result) -> str:
    """Where the verdict's numbers were read, for a sentence."""
    if result.cross_validation is None:
        return result.verdict.place.label
    places = {fold.place for fold in result.cross_validation.folds}
    return places.pop().label if len(places) == 1 else f"each fold's own {noun(result)}"


def judged_with(result: Result, field: str) -> tuple[LayerResult, str]:
    """The verdict's measurements and their label, or those of its site if `field` is not cross-validated."""
    if getattr(result.judged, field):
        return result.judged, judged_label(result)
    return result.at(result.verdict.place), result.verdict.place.label


def higher_on_test(result: Result) -> list[Site]:
    """The sites that score reliably higher on test than the one that dev chose."""
    return [entry.place for entry in result.layers if entry.place.key in result.peaks.score.higher_sites]


def best_by_layer(result: Result, offset: int) -> list[LayerResult]:
    """The best site of each layer among those read at one position."""
    best: dict[int, LayerResult] = {}
    for entry in ranked(result, result.layers):
        if entry.offset == offset:
            best.setdefault(entry.layer, entry)
    return [best[layer] for layer in sorted(best)]


def profile(result: Result) -> list[LayerResult]:
    """One site for each layer, which is what a curve over the layers passes through."""
    return best_by_layer(result, result.verdict.offset)


def profile_note(result: Result) -> str:
    """What `profile` reads in each layer; empty for the residual stream at the row's own word."""
    kinds = components(result)
    notes = []
    if len(kinds) > 1:
        notes.append("best site on dev")
    elif kinds != ["residual"]:
        notes.append("best head on dev" if kinds == ["head"] else wording.PARTS[kinds[0]][0])
    if offsets(result) != [0]:
        notes.append(f"at {position_name(result.verdict.offset)}")
    return ", ".join(notes)


def with_profile_note(text: str, result: Result) -> str:
    note = profile_note(result)
    return f"{text} ({note})" if note else text


def shortlist_note(result: Result) -> str:
    if not is_shortlisted(result):
        return ""
    return f"These are the best {len(listed(result))} of {len(result.layers):,} {noun(result)}s on dev."


def statistics(entry: LayerResult) -> dict[str, Estimate]:
    """What can be compared between sites, by its name in results.json."""
    found = measured_fields(entry) | entry.measures
    found.pop("threshold", None)  # a setting of one probe, on a scale of its own
    return found


def measured_fields(entry: LayerResult) -> dict[str, Estimate]:
    found = {}
    for name, value in [*entry, *(entry.detection or ())]:
        if isinstance(value, Estimate):
            found[name] = value
        elif isinstance(value, float):
            found[name] = Estimate(value=value)
    return found
