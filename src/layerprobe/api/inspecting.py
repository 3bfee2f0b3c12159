"""The steps of a sweep, one at a time."""

from collections.abc import Collection
from typing import Any, Unpack

import numpy as np

from layerprobe.activations.states import States
from layerprobe.data import reading
from layerprobe.data.corpus import Corpus
from layerprobe.errors import LayerprobeError
from layerprobe.evidence import controls
from layerprobe.results.provenance import Alignment
from layerprobe.settings.accepted import IntegersLike, ModelSource
from layerprobe.settings.data import ReadSettings
from layerprobe.settings.describing import entry_point
from layerprobe.settings.keywords import AlignOptions, ExtractOptions, ReadOptions
from layerprobe.settings.sweep import AlignSettings, StatesSettings


@entry_point(ReadSettings)
def read(data: Any, *, limit: int | None = None, **options: Unpack[ReadOptions]) -> Corpus:
    """Read a file, a folder, `ud:NAME`, a data frame, a `datasets` object or a list."""
    return reading.read(data, ReadSettings.of_call(options, limit=limit))


def sample() -> Corpus:
    """The bundled English sample, with model-labelled UPOS and Number."""
    return reading.read("sample:")


@entry_point(AlignSettings)
def align(
    model: ModelSource, data: Any, *, show: int = 5, limit: int | None = None, **options: Unpack[AlignOptions]
) -> Alignment:
    """Some words beside their pieces, and counts of the split, shared, unknown and vanished ones."""
    from layerprobe.studies import inspection  # late, so that `read` needs no transformers

    return inspection.align(model, data, AlignSettings.of_call(options, show=show, limit=limit))


@entry_point(StatesSettings)
def extract(
    model: ModelSource,
    data: Any,
    *,
    layers: IntegersLike | None = None,
    site: str = "residual",
    limit: int | None = None,
    device: str = "auto",
    **options: Unpack[ExtractOptions],
) -> States:
    """Hidden states: `states[layer]` has a row for each word, or for each text where there are no words.

    The parts of a block go by their key, as in `states["layer_3.head_5"]` or `states["layer_3.neurons"]`.
    """
    from layerprobe.studies import inspection  # late, so that `read` needs no transformers

    settings = StatesSettings.of_call(options, layers=layers, site=site, limit=limit, device=device)
    return inspection.extract(model, data, settings)


def control_labels(
    keys: Collection[Any], labels: Collection[Any], *, seed: int = 0, uniform: bool = False
) -> np.ndarray:
    """A control label for each key: a pure function of the seed, the key and the distribution of `labels`.

    Pass the training labels, and the same ones for every split.
    """
    if not len(labels) or any(label is None for label in labels):
        raise LayerprobeError("control_labels needs training labels to draw from, with none missing.")
    names = np.array([str(key) for key in (keys.tolist() if hasattr(keys, "tolist") else keys)], dtype=object)
    return controls.control_labels(names, np.asarray(labels), seed, uniform=uniform)
