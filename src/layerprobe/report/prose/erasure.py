"""What a run's erasure shows, in words."""

from layerprobe.results.result import Result


def worded(result: Result) -> Result:
    return result
