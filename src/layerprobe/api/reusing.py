"""The functions that add to a finished run."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from layerprobe.activations.states import States
from layerprobe.errors import LayerprobeError, marked
from layerprobe.run.run import Run, load
from layerprobe.settings.accepted import ConditionsLike, IntegersLike, ModelSource, NameLike, PathArgument
from layerprobe.settings.describing import entry_point
from layerprobe.settings.keywords import EraseOptions, EvaluateOptions, SteerOptions
from layerprobe.settings.reuse import EraseSettings, EvaluateSettings, SteerSettings
from layerprobe.studies.erase import erasure
from layerprobe.studies.evaluate import arrays, evaluation
from layerprobe.studies.monitor.probe_file import is_probe_file
from layerprobe.studies.prediction import Probe
from layerprobe.studies.steer import steering

_STATE_FILES = (".safetensors", ".npz")


@entry_point(EraseSettings)
def erase(
    run: Run | PathArgument,
    *,
    layers: IntegersLike | None = None,
    method: str = "leace",
    model: ModelSource | None = None,
    data: Any = None,
    metric: Callable[[Any, Any], Any] | None = None,
    **options: Unpack[EraseOptions],
) -> Run:
    """Erase the run's property from the live model and measure the damage. Adds to the run and returns it.

    Args:
        model, data: The run's own, where it cannot load them again by name.
        metric: `metric(model, tokenizer)` returns a loss for each of its examples, so higher is worse.
            It is called with each edit live, in place of the model's own loss.
    """
    settings = EraseSettings.of_call(options, layers=layers, method=method)
    run = _ready_for_addition(run)
    run.add(erasure.erase(run.outcome, settings, *run.inputs(model, data), metric))
    return run


@entry_point(SteerSettings)
def steer(
    run: Run | PathArgument,
    *,
    source: NameLike | None = None,
    target: NameLike | None = None,
    layers: IntegersLike | None = None,
    prompts: Any = None,
    model: ModelSource | None = None,
    data: Any = None,
    **options: Unpack[SteerOptions],
) -> Run:
    """Push the model from the class `source` toward `target`. Adds to the run and returns it.

    Args:
        prompts: A file, or a list of texts or conversations. By default, test examples of the source class.
        model, data: The run's own, where it cannot load them again by name.
    """
    settings = SteerSettings.of_call(options, source=source, target=target, layers=layers)
    run = _ready_for_addition(run)
    run.add(steering.steer(run.outcome, settings, prompts, *run.inputs(model, data)))
    return run


@entry_point(EvaluateSettings)
def evaluate(
    run: Run | Probe | PathArgument,
    data: Any,
    *,
    name: NameLike | None = None,
    label: NameLike | None = None,
    group: NameLike | None = None,
    where: ConditionsLike = (),
    model: ModelSource | None = None,
    allow_other_model: bool = False,
    labels: Any = None,
    groups: Any = None,
    table: PathArgument | None = None,
    **options: Unpack[EvaluateOptions],
) -> Run:
    """Score the run's probes on another labelled set, without refitting. Adds to the run and returns it.

    Rows that the probes were trained on are left out.

    Args:
        run: A run, or one probe or its file. Those stay as they are, and an unsaved run is returned.
        data: Anything that `read` takes, whose columns are by default those of the run. Or states, as
            {layer: [rows, width]} or in a .safetensors or .npz file, with an array for each of the run's sites.
        model: The run's own, where it cannot load it again by name.
        allow_other_model: Accept another model of the same shape, such as a fine-tuned copy.
        labels, groups: For states in a mapping, one entry for each row.
        table: For states in a file, a CSV or TSV file with one line for each row. `label` and `group` name
            its columns, or else arrays of the file.
    """
    settings = EvaluateSettings.of_call(options, name=name, label=label, group=group, where=where)
    if isinstance(run, str | PathLike) and is_probe_file(run):
        run = Probe.load(run)
    sites, alarm = [], None
    if isinstance(run, Probe):
        own_model, allow_other_model = run.inputs(model, allow_other_model)
        sites, alarm = [run.site], run.alarm
        run = Run(run.outcome, model=own_model)
    run = _ready_for_addition(run)
    if isinstance(data, str | PathLike) and Path(data).suffix.lower() in _STATE_FILES:
        _refuse_unused("a file of states, whose labels go by name", model=model, labels=labels, groups=groups)
        addition = arrays.evaluate_array_file(
            run.outcome, Path(data), Path(table) if table else None, settings, sites, alarm
        )
    elif _are_states(data, labels, run):
        _refuse_unused("states in a mapping", model=model, table=table)
        if labels is None:
            raise LayerprobeError("States need their labels. Give `--labels`, with one entry for each row.")
        addition = arrays.evaluate_arrays(run.outcome, data, labels, groups, settings, sites, alarm)
    else:
        _refuse_unused("texts", labels=labels, groups=groups, table=table)
        model, _ = run.inputs(model)
        addition = evaluation.evaluate(run.outcome, data, settings, model, allow_other_model, sites, alarm)
    run.add(addition)
    return run


def _are_states(data: Any, labels: Any, run: Run) -> bool:
    """A mapping may also be a table of texts, column by column."""
    if not isinstance(data, Mapping):
        return False
    return labels is not None or isinstance(data, States) or run.result.method.unit == "array"


def _refuse_unused(kind: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise LayerprobeError(f"{marked(name)} does not apply to {kind}. Leave it out.")


def _ready_for_addition(run: Run | PathArgument) -> Run:
    opened = run if isinstance(run, Run) else load(run)
    opened.check_can_add()
    return opened
