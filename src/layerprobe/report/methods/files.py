"""The methods paragraph's sentences on images and clips."""

from layerprobe.results.provenance import LONG_TEXT_FATES
from layerprobe.results.result import Result

_PREPARATION = {
    "image": "Images were turned upright, converted to RGB and prepared by the checkpoint's own processor.",
    "clip": "Clips were mixed to mono, resampled and prepared by the checkpoint's own feature extractor.",
}
_POSITIONS = {"image": "its patches' states", "clip": "its frames' states, without any padding"}
_RAW_FEATURES = {
    "pixels": "The pixel baseline is a linear model of the image at 32 by 32.",
    "log_mel": (
        "The log-mel baseline is a linear model of 40 bands: their means in eight stretches of the clip, and "
        "their standard deviations."
    ),
}


def file_states(result: Result) -> list[str]:
    unit = result.method.unit
    if result.model.architecture == "resnet":
        layers, rule = (
            "Layer 0 is the stem's output, and layer k that of stage k.",
            "its feature map's mean over space",
        )
    else:
        layers = "Layer 0 is the first block's input."
        rule = {
            "first": "the state of its CLS token",
            "max": f"the element-wise maximum of {_POSITIONS[unit]}",
        }.get(result.method.rule or "", f"the mean of {_POSITIONS[unit]}")
    sentences = [_PREPARATION[unit], layers, f"Each {unit} was represented by {rule}."]
    if result.alignment and (long_clips := result.alignment.long_texts):
        fate = LONG_TEXT_FATES[result.method.settings["long"]]
        sentences.append(f"Clips longer than the model allows ({long_clips:,}) were {fate}.")
    return sentences


def file_baselines(result: Result) -> list[str]:
    return [sentence for name, sentence in _RAW_FEATURES.items() if name in result.baselines]
