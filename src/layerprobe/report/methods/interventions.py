"""The methods paragraph's sentences on erasure and steering."""

from layerprobe.report import wording
from layerprobe.results.result import Result


def erasure(result: Result) -> list[str]:
    if not result.erasure:
        return []
    methods = dict.fromkeys(wording.in_sentence(wording.ERASERS[entry.method]) for entry in result.erasure)
    measures = dict.fromkeys(map(wording.erasure_measure, result.erasure))
    sentences = [
        f"We erased the property with {' and '.join(methods)}, fitted on training rows, and compared the "
        f"held-out change in {' and '.join(measures)} with that from random subspaces of the same rank and "
        "from an eraser of control labels, both scaled to the real edit's RMS size."
    ]
    if any(entry.swap_increase for entry in result.erasure):
        one = wording.swapped_noun(result)
        sentences.append(
            f"We tested use by giving each {one} the erased component of a random held-out {one}, against the "
            "same swap for control labels, with no rescaling."
        )
    if any(entry.pairs for entry in result.erasure):
        sentences.append("A pair's margin is the log probability of its good side less that of its bad side.")
    return [*sentences, "Tests were Holm-corrected over all the erasures tried."]


def steering(result: Result) -> list[str]:
    if not result.steering:
        return []
    directions = " and ".join(dict.fromkeys(wording.DIRECTIONS[entry.direction] for entry in result.steering))
    has_heads = any(dose.random_heads_effect for entry in result.steering for dose in entry.doses)
    heads = ", and against as many random heads, each pushed along its own direction" if has_heads else ""
    return [
        f"We steered along the {directions} direction, in doses of the gap between the class means, "
        f"against random directions of the same norm{heads}."
    ]
