"""A methods paragraph to paste into a paper."""

from layerprobe.report import wording
from layerprobe.results.result import Result


def methods_paragraph(result: Result) -> str:
    return f"We probed {wording.title(result)}."
