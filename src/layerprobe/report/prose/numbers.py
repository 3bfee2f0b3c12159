"""Numbers as they stand in a sentence."""

from layerprobe.results.record import Estimate


def interval(estimate: Estimate | None, spec: str = ".3f") -> str:
    """A value with its bounds."""
    if estimate is None:
        return "undefined"
    bounds = "" if estimate.low is None else f" [{estimate.low:{spec}}, {estimate.high:{spec}}]"
    return f"{estimate.value:{spec}}{bounds}"
