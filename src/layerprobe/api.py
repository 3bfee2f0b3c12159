"""The functions that `import layerprobe` offers. Options are the command line's, spelt as keywords."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np

from layerprobe.activations.states import States
from layerprobe.data import reading
from layerprobe.data.corpus import Corpus
from layerprobe.errors import LayerprobeError
from layerprobe.evidence import controls
from layerprobe.results.outcome import Outcome
from layerprobe.results.provenance import Alignment
from layerprobe.run.run import Run, load
from layerprobe.settings.data import ReadSettings
from layerprobe.settings.reuse import EraseSettings, EvaluateSettings, SteerSettings
from layerprobe.settings.sweep import (
    AlignSettings,
    ArraySettings,
    StatesSettings,
    StructureSettings,
    SweepSettings,
)
from layerprobe.studies import evaluation, inspection
from layerprobe.studies.erase import erasure
from layerprobe.studies.steer import steering
from layerprobe.studies.sweep import array_origin
from layerprobe.studies.sweep import structure as structure_study
from layerprobe.studies.sweep import sweep as sweep_study

ModelSource = str | PathLike | tuple[Any, Any]
"""A Hugging Face name, a folder, or a loaded (model, tokenizer) pair."""


def read(data: Any, **options: Any) -> Corpus:
    """Read a file, a folder, `ud:NAME`, a data frame, a `datasets` object or a list."""
    return reading.read(data, ReadSettings.of(options))


def sample() -> Corpus:
    """The bundled English sample, with model-labelled UPOS and Number."""
    return reading.read("sample:")


def sweep(model: ModelSource, data: Any, **options: Any) -> Run:
    """Probe each layer for `label=`, beside controls and baselines. `data` is anything that `read` takes."""
    return _run(sweep_study.sweep(model, data, SweepSettings.of(options)), model, data)


def structure(model: ModelSource, data: Any, **options: Any) -> Run:
    """Fit Hewitt and Manning's distance and depth probes to a treebank at each layer."""
    return _run(structure_study.structure(model, data, StructureSettings.of(options)), model, data)


def align(model: ModelSource, data: Any, **options: Any) -> Alignment:
    """Some words beside their pieces, and counts of the split, shared, unknown and vanished ones."""
    return inspection.align(model, data, AlignSettings.of(options))


def extract(model: ModelSource, data: Any, **options: Any) -> States:
    """Hidden states: `states[layer]` has a row for each word, or for each text where there are no words."""
    return inspection.extract(model, data, StatesSettings.of(options))


def control_labels(
    keys: Sequence[Any], labels: Sequence[Any], *, seed: int = 0, uniform: bool = False
) -> np.ndarray:
    """A control label for each key: a pure function of the seed, the key and the distribution of `labels`.

    Pass the training labels, and the same ones for every split.
    """
    if not len(labels) or any(label is None for label in labels):
        raise LayerprobeError("control_labels needs training labels to draw from, with none missing.")
    names = np.array([str(key) for key in (keys.tolist() if hasattr(keys, "tolist") else keys)], dtype=object)
    return controls.control_labels(names, np.asarray(labels), seed, uniform=uniform)


def sweep_arrays(
    states: Mapping[Any, Any],
    labels: Any,
    *,
    groups: Any = None,
    keys: Any = None,
    split: Any = None,
    **options: Any,
) -> Run:
    """Probe any {layer: [rows, width]}. The other arguments have one entry for each row.

    Args:
        groups: Rows with equal values stay on one side of the split, and are resampled together.
        keys: What a probe could memorise, such as the word. Without them there is no control task.
        split: "train", "dev" or "test". By default a split is drawn.
    """
    settings = ArraySettings.of(options)
    columns = {"labels": labels, "groups": groups, "keys": keys, "split": split}
    return Run(
        sweep_study.sweep_arrays(states, columns, settings, array_origin.from_python(columns, settings))
    )


def erase(
    run: Run | str | PathLike,
    *,
    model: ModelSource | None = None,
    data: Any = None,
    metric: Callable[[Any, Any], Any] | None = None,
    **options: Any,
) -> Run:
    """Erase the run's property from the live model and measure the damage. Adds to the run and returns it.

    Args:
        model, data: The run's own, where it cannot load them again by name.
        metric: `metric(model, tokenizer)` returns a loss for each of its examples, so higher is worse.
            It is called with each edit live, in place of the model's own loss.
    """
    settings, run = EraseSettings.of(options), _opened(run)
    run.add(erasure.erase(run.outcome, settings, *run.inputs(model, data), metric))
    return run


def steer(
    run: Run | str | PathLike,
    *,
    prompts: Any = None,
    model: ModelSource | None = None,
    data: Any = None,
    **options: Any,
) -> Run:
    """Push the model from the class `source=` toward `target=`. Adds to the run and returns it.

    Args:
        prompts: A file, or a list of texts or conversations. By default, test examples of the source class.
        model, data: The run's own, where it cannot load them again by name.
    """
    settings, run = SteerSettings.of(options), _opened(run)
    run.add(steering.steer(run.outcome, settings, prompts, *run.inputs(model, data)))
    return run


def evaluate(
    run: Run | str | PathLike, data: Any, *, model: ModelSource | None = None, **options: Any
) -> Run:
    """Score the run's probes on another labelled set, without refitting. Adds to the run and returns it."""
    settings, run = EvaluateSettings.of(options), _opened(run)
    run.add(evaluation.evaluate(run.outcome, data, settings, run.inputs(model)[0]))
    return run


def _run(outcome: Outcome, model: Any, data: Any) -> Run:
    result = outcome.result
    return Run(
        outcome, model=None if result.model.reloadable else model, data=None if result.data.source else data
    )


def _opened(run: Run | str | PathLike) -> Run:
    opened = run if isinstance(run, Run) else load(run)
    opened.check_can_add()
    return opened
