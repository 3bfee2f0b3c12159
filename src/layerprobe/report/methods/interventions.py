"""The methods paragraph's sentences on erasure and steering."""

from layerprobe.report import wording
from layerprobe.results.result import Result


def erasure(result: Result) -> list[str]:
    if not result.erasure:
        return []
    methods = dict.fromkeys(wording.in_sentence(wording.ERASERS[entry.method]) for entry in result.erasure)
    measures = dict.fromkeys(wording.behaviour_name(entry.metric) for entry in result.erasure)
    return [
        f"We erased the property with {' and '.join(methods)}, fitted on training rows, and compared the "
        f"held-out change in {' and '.join(measures)} with that from random subspaces of the same rank and "
        "from an eraser of control labels, both scaled to the real edit's RMS size. "
        "Tests were Holm-corrected over all the erasures tried."
    ]


def steering(result: Result) -> list[str]:
    if not result.steering:
        return []
    directions = " and ".join(dict.fromkeys(wording.DIRECTIONS[entry.direction] for entry in result.steering))
    return [
        f"We steered along the {directions} direction, in doses of the gap between the class means, "
        "against random directions of the same norm."
    ]
