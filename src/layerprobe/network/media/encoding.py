"""Which of a file's positions become its row: CLS, the patches or the real frames."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from layerprobe.errors import LayerprobeError, listing
from layerprobe.media.file import MediaFile
from layerprobe.network.media.audio import AudioModel
from layerprobe.network.media.model import FileIds, MediaModel
from layerprobe.network.text.alignment import Encoded, Encoding
from layerprobe.results.provenance import LONG_TEXT_FATES, Alignment
from layerprobe.settings.model import ModelSettings


def encode_files(model: MediaModel, files: Sequence[MediaFile], settings: ModelSettings) -> Encoding:
    """A file is one span, whose pieces are its patches or its frames."""
    _refuse_text_options(model, settings)
    rule = _choose_rule(model, settings)
    positions = cache(lambda length: list(range(model.lead, length)))  # files of one length share a list
    encoded, long_files = [], 0
    for file in files:
        length = _checked_length(model, file)
        if model.max_tokens and length > model.max_tokens:
            long_files += 1
            length = _shortened(model, file, settings.long)
        pieces = positions(length)
        pooled = [0] if rule == "first" else pieces
        encoded.append(Encoded(FileIds(file, length), model.lead, 0, [pieces], [pooled]))
    cut = np.array([not passage.ids for passage in encoded])
    summary = Alignment(
        rule=rule,
        texts=len(files),
        words=len(files),
        pieces=sum(len(passage.ids) for passage in encoded),
        long_texts=long_files,
        cut=int(cut.sum()),
        **dict.fromkeys(("split", "shared", "unknown", "vanished"), 0),
    )
    warnings = []
    if long_files:
        warnings.append(
            f"Clips longer than the model allows were {LONG_TEXT_FATES[settings.long]}: {long_files:,}."
        )
    return Encoding(encoded, rule, False, cut, summary, tuple(warnings))


def _refuse_text_options(model: MediaModel, settings: ModelSettings) -> None:
    asked = {
        "`--align`": settings.align,
        "`--end-of-turn`": settings.end_of_turn,
        "`--no-bos`": not settings.bos,
        "`--long window`": settings.long == "window",
    }
    if given := [option for option, is_given in asked.items() if is_given]:
        raise LayerprobeError(
            f"{listing(given)} is for texts, and these rows are {model.medium}s. Leave it out."
        )


def _choose_rule(model: MediaModel, settings: ModelSettings) -> str:
    if model.layout.holds_maps:
        offered = {"mean": "the mean over space"}
    elif model.lead:
        offered = {"mean": "the mean of the patches", "max": "their maximum", "first": "the CLS token"}
    else:
        offered = {"mean": "the mean of the frames", "max": "their maximum"}
    rule = settings.pool or "mean"
    if rule not in offered:
        choices = " or ".join(f"`--pool {name}` for {meaning}" for name, meaning in offered.items())
        raise LayerprobeError(f"`--pool {rule}` does not apply to {model.name}. Use {choices}.")
    return rule


def _checked_length(model: MediaModel, file: MediaFile) -> int:
    if length := model.length(file):
        return length
    raise LayerprobeError(
        f"{file.path} lasts {1000 * file.seconds:.0f} ms, too short for one frame of {model.name}. Remove it."
    )


def _shortened(model: MediaModel, file: MediaFile, policy: str) -> int:
    assert isinstance(model, AudioModel) and model.max_tokens
    if policy == "refuse":
        raise LayerprobeError(
            f"{file.path} lasts {file.seconds:.1f} seconds, and {model.name} takes at most "
            f"{model.most_seconds:g}. Cut it into clips, or choose `--long truncate` or drop."
        )
    return model.max_tokens if policy == "truncate" else 0
