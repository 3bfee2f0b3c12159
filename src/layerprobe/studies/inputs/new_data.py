"""Reading further data the way that a run read its own."""

import os
from typing import Any

from layerprobe.data.corpus import Corpus
from layerprobe.data.reading import read
from layerprobe.errors import LayerprobeError
from layerprobe.results.result import Result
from layerprobe.settings.base import Settings
from layerprobe.settings.data import ReadSettings
from layerprobe.settings.sweep import SweepSettings

_COLUMN_OPTIONS = {"text", "contrast", "system", "user", "assistant"}


def read_like_run(data: Any, given: Settings, trained: SweepSettings, result: Result) -> Corpus:
    """The run's columns are used where the data has them and the user names none."""
    own = given.part(ReadSettings).model_dump(exclude_defaults=True)
    medium = result.method.medium
    if medium and isinstance(data, list | tuple) and all(isinstance(one, str | os.PathLike) for one in data):
        data = [{"file_name": os.fspath(path)} for path in data]

    def read_with(options: dict[str, Any]) -> Corpus:
        return read(data, ReadSettings.of(options), as_files=medium is not None)

    if isinstance(data, Corpus):
        corpus = read_with(own)
    else:
        own = {"chat": trained.chat} | own
        inherited = {} if _COLUMN_OPTIONS & set(own) else trained.model_dump(include=_COLUMN_OPTIONS)
        try:
            corpus = read_with(inherited | own)
        except LayerprobeError:
            if not any(inherited.values()):
                raise
            corpus = read_with(own)
    if corpus.medium != medium:
        raise LayerprobeError(
            f"This run's probes were trained on {medium or 'text'}s, but {corpus.name} holds "
            f"{corpus.medium or 'text'}s. Give data of the same kind."
        )
    for text in corpus.texts:
        if bool(text.messages) != result.data.conversations:
            kinds = ("plain texts", "a conversation") if text.messages else ("conversations", "a plain text")
            raise LayerprobeError(
                f"This run's probes were trained on {kinds[0]}, but {text.origin} is {kinds[1]}. "
                "Give data of the same kind (--chat wraps a plain text as a user turn)."
            )
    return corpus
