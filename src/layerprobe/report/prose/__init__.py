"""The sentences that a result carries, written from its numbers alone."""

from layerprobe.report.prose import erasure, evaluation, findings, patching, steering, verdict
from layerprobe.results.result import Result

# The findings come before the verdict, whose missing text is what marks a result as new.
_WRITERS = (findings.worded, verdict.worded, evaluation.worded, erasure.worded, steering.worded)


def worded(result: Result) -> Result:
    """The result with every missing sentence filled in. Those that it already has are kept."""
    if result.patching:
        return patching.worded(result)
    for writer in _WRITERS:
        result = writer(result)
    return result
