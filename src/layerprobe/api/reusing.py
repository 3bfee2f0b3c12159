"""The functions that add to a finished run."""

from collections.abc import Callable
from typing import Any, Unpack

from layerprobe.run.run import Run, load
from layerprobe.settings.accepted import ConditionsLike, IntegersLike, ModelSource, NameLike, PathArgument
from layerprobe.settings.describing import lists_options
from layerprobe.settings.keywords import EraseOptions, EvaluateOptions, SteerOptions
from layerprobe.settings.reuse import EraseSettings, EvaluateSettings, SteerSettings
from layerprobe.studies.erase import erasure
from layerprobe.studies.evaluate import evaluation
from layerprobe.studies.steer import steering


@lists_options(EraseSettings)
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


@lists_options(SteerSettings)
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


@lists_options(EvaluateSettings)
def evaluate(
    run: Run | PathArgument,
    data: Any,
    *,
    name: NameLike | None = None,
    label: NameLike | None = None,
    group: NameLike | None = None,
    where: ConditionsLike = (),
    model: ModelSource | None = None,
    **options: Unpack[EvaluateOptions],
) -> Run:
    """Score the run's probes on another labelled set, without refitting. Adds to the run and returns it.

    Args:
        data: Anything that `read` takes. Its columns are by default those of the run.
        model: The run's own, where it cannot load it again by name.
    """
    settings = EvaluateSettings.of_call(options, name=name, label=label, group=group, where=where)
    run = _ready_for_addition(run)
    model, _ = run.inputs(model)
    run.add(evaluation.evaluate(run.outcome, data, settings, model))
    return run


def _ready_for_addition(run: Run | PathArgument) -> Run:
    opened = run if isinstance(run, Run) else load(run)
    opened.check_can_add()
    return opened
