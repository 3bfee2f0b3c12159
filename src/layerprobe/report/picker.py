"""What the page's layer picker shows."""

from layerprobe.results.result import Result


def picker_data(result: Result) -> dict[str, object]:
    return {}
