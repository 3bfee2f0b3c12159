"""Measuring a model's behaviour under edits: by its own head, on minimal pairs, or by the user's metric."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from layerprobe.data.readers.minimal_pairs import MinimalPair
from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError
from layerprobe.interventions.margins import Contest, margins
from layerprobe.interventions.measures import ACCURACY, PredictionQuality
from layerprobe.interventions.samples import LabelledText, within
from layerprobe.interventions.trials import Measured, Trial, run_trials
from layerprobe.models.edit import Intervention
from layerprobe.models.heads import Head, head_of
from layerprobe.models.live import editing
from layerprobe.models.model import Model
from layerprobe.models.places import Positions
from layerprobe.models.pretrained import Pretrained
from layerprobe.progress import progress
from layerprobe.results.interventions import PAIR_METRIC
from layerprobe.results.provenance import WHOLE_INPUTS

Metric = Callable[[Any, Any], Any]


@dataclass(frozen=True, repr=False)
class Behaviour:
    """Each array has a line for each prediction. An empty string in a label array leaves its line out."""

    metric: str
    values: Measured[Any]  # the columns LOSS, ACCURACY and KL, or as many of them as can be measured
    groups: np.ndarray  # what is resampled
    classes: np.ndarray | None = None  # the run's label at the predicting position
    slices: Mapping[str, np.ndarray] = field(default_factory=dict)  # by --by column


def own_behaviour(
    model: Pretrained,
    targets: Targets,
    texts: Iterator[LabelledText],
    interventions: Mapping[Any, Intervention],
    *,
    tokens: int,
    positions: str,
    by: Sequence[str] = (),
) -> Behaviour:
    """The model's own loss on about `tokens` tokens. A masked model needs texts that are masked."""
    head = head_of(model)
    chosen = within(tokens, ((text, text.measured_tokens) for text in texts if _predictions(text, head)))
    trials, text_rows, own_rows = [], [], []
    next_tokens: list[int] = []
    for text in chosen:
        row_at = {piece.position: piece.row for piece in text.pieces}
        scored, wanted = zip(*_predictions(text, head), strict=True)
        edited = row_at.keys() | text.own if positions == "all" else row_at.keys()
        trials.append(Trial(text.ids, sorted(edited), list(scored)))
        text_rows += [text.row] * len(scored)
        own_rows += [row_at.get(position, -1) for position in scored]
        next_tokens += wanted
    rows = np.array(text_rows)
    gold = _task_labels(model, targets, trials, rows) if head == "task" else np.array(next_tokens)
    is_per_text = head == "task" and targets.unit not in WHOLE_INPUTS
    labelled = np.full(len(rows), -1) if is_per_text else np.array(own_rows)

    def at_predictions(column: np.ndarray) -> np.ndarray:
        return np.where(labelled >= 0, column[labelled], "")

    return Behaviour(
        metric="own_answer_loss" if gold is None else f"{head}_loss",
        values=run_trials(model, trials, interventions, PredictionQuality(gold), "Measuring"),
        groups=targets.groups[rows],
        classes=None if targets.is_regression else at_predictions(targets.labels),
        slices={name: at_predictions(column) for name, column in targets.breakdowns.items() if by},
    )


def _predictions(text: LabelledText, head: Head) -> list[tuple[int, int]]:
    """Each position that predicts, with the id that it should give."""
    if head == "next_token":
        return [(position - 1, text.ids[position]) for position in text.own if position]
    return list(text.hidden) if head == "masked_token" else [(text.own[0], -1)]


def _task_labels(
    model: Pretrained, targets: Targets, trials: list[Trial], rows: np.ndarray
) -> np.ndarray | None:
    """The run's labels, if they are this classifier's task: it must name them and mostly get them right."""
    names = model.network.config.id2label
    # A class's name outranks another's number, since classes may be called 1 to 5.
    numbers = {str(number): number for number in names}
    numbers |= {str(name).lower(): number for number, name in names.items()}
    if targets.unit not in WHOLE_INPUTS or targets.is_regression:
        return None
    gold = np.array([numbers.get(label.lower(), -1) for label in targets.labels[rows]])
    if gold.min() < 0:
        return None
    accuracy = run_trials(model, trials, {}, PredictionQuality(gold), "Checking the task").base[:, ACCURACY]
    return gold if accuracy.mean() > (1 + np.bincount(gold).max() / len(gold)) / 2 else None


def pair_behaviour(
    model: Model,
    pairs: Sequence[MinimalPair],
    contests: Sequence[Contest],
    interventions: Mapping[Any, Intervention],
) -> Behaviour:
    """The loss is the margin's negative, so that here too an increase is damage."""
    measured = margins(model, contests, interventions, "Measuring")

    def columns(margin: np.ndarray) -> np.ndarray:
        return np.stack([-margin, margin > 0], axis=1)

    return Behaviour(
        metric=PAIR_METRIC,
        values=Measured(columns(measured.base), {key: columns(v) for key, v in measured.edited.items()}),
        groups=np.unique([pair.group for pair in pairs], return_inverse=True)[1],
        slices={name: np.array([pair.slices[name] for pair in pairs]) for name in pairs[0].slices},
    )


def user_behaviour(
    model: Model, metric: Metric, interventions: Mapping[Any, Intervention], positions: Positions
) -> Behaviour:
    base = metric_values(model, metric)
    edited = {}
    with progress("Measuring", len(interventions)) as advance:
        for key, intervention in interventions.items():
            with editing(model.network, model.sites, intervention, positions):
                edited[key] = metric_values(model, metric)
            if edited[key].shape != base.shape:
                raise LayerprobeError(
                    "metric must return the same examples, in the same order, on every call."
                )
            advance(1)
    name, examples = getattr(metric, "__name__", "metric").strip("<>"), np.arange(len(base))
    return Behaviour(name, Measured(base, edited), examples)


def metric_values(model: Model, metric: Metric) -> np.ndarray:
    with torch.no_grad():
        returned = metric(model.network, model.tokenizer)
    try:
        values = torch.as_tensor(returned).detach().cpu().double().reshape(-1, 1).numpy()
    except (TypeError, ValueError, RuntimeError):
        values = np.zeros((0, 1))
    if not len(values) or not np.isfinite(values).all():
        raise LayerprobeError("metric must return finite numbers: one loss for each of its examples.")
    return values
