"""The sentences that a result carries, written from its numbers alone."""

from layerprobe.report.prose import erasure, steering
from layerprobe.results.result import Result

_WRITERS = (erasure.worded, steering.worded)


def worded(result: Result) -> Result:
    """The result with every missing sentence filled in. Those that it already has are kept."""
    for writer in _WRITERS:
        result = writer(result)
    return result
