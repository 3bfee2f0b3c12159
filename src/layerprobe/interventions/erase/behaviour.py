"""Measuring a model's held-out behaviour under edits: by its own head, or by the user's metric."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError
from layerprobe.interventions.samples import LabelledText, within
from layerprobe.interventions.trials import Edit, Trial, prediction_quality, run_trials
from layerprobe.models.heads import head_of
from layerprobe.models.live import editing
from layerprobe.models.model import Model
from layerprobe.models.places import Positions
from layerprobe.progress import progress

LOSS, ACCURACY, KL = range(3)


@dataclass(frozen=True, repr=False)
class Behaviour:
    """Each array has a line for each prediction, and the columns LOSS, ACCURACY, KL or just the first."""

    metric: str
    base: np.ndarray
    edited: dict[Any, np.ndarray]
    text_rows: np.ndarray | None = None  # [predictions] a row of the text that each was made in
    own_rows: np.ndarray | None = None  # [predictions] the labelled row at its position, or -1


def own_behaviour(
    model: Model,
    targets: Targets,
    texts: Iterator[LabelledText],
    tokens: int,
    edits: Mapping[Any, Edit],
    *,
    resume: bool = True,
) -> Behaviour:
    """Edits touch the labelled pieces only, as in the fit. Masked models need texts that are masked."""
    head = head_of(model)

    def predictions(text: LabelledText) -> list[tuple[int, int]]:
        """Each position that predicts, with the id that it should give."""
        if head == "next_token":
            return [(position - 1, text.ids[position]) for position in text.own if position]
        return list(text.hidden) if head == "masked_token" else [(text.own[0], -1)]

    sized = ((text, len(text.hidden or text.own)) for text in texts if predictions(text))
    chosen = within(tokens, sized)
    trials = [
        Trial(text.ids, [piece[0] for piece in text.pieces], [position for position, _ in predictions(text)])
        for text in chosen
    ]
    rows = np.array(
        [
            (text.row, row_at.get(position, -1), token)
            for text in chosen
            for row_at in [{position: row for position, row, _ in text.pieces}]
            for position, token in predictions(text)
        ]
    )
    gold = _task_labels(model, targets, trials, rows[:, 0]) if head == "task" else rows[:, 2]
    base, edited = run_trials(model, trials, edits, prediction_quality(gold), "Measuring", resume=resume)
    metric = f"{head}_loss" if gold is not None else "own_answer_loss"
    is_per_text = head == "task" and targets.unit != "sentence"
    return Behaviour(metric, base, edited, rows[:, 0], None if is_per_text else rows[:, 1])


def _task_labels(model: Model, targets: Targets, trials: list[Trial], rows: np.ndarray) -> np.ndarray | None:
    """The run's labels, if they are this classifier's task: it must name them and mostly get them right."""
    names = model.network.config.id2label
    numbers = {str(key).lower(): number for number, name in names.items() for key in (number, name)}
    if targets.unit != "sentence" or targets.is_regression:
        return None
    gold = np.array([numbers.get(label.lower(), -1) for label in targets.labels[rows]])
    if gold.min() < 0:
        return None
    base, _ = run_trials(model, trials, {}, prediction_quality(gold), "Checking the task")
    return gold if base[:, ACCURACY].mean() > (1 + np.bincount(gold).max() / len(gold)) / 2 else None


def user_behaviour(
    model: Model, metric: Callable[[Any, Any], Any], edits: Mapping[Any, Edit], spare_first: bool
) -> Behaviour:
    """The user's texts have no labels that we know of, so edits touch every token."""
    base = metric_values(model, metric)
    edited = {}
    with progress("Measuring", len(edits)) as advance:
        for key, edit in edits.items():
            with editing(model.network, model.sites, edit, Positions("all", spare_first)):
                edited[key] = metric_values(model, metric)
            if edited[key].shape != base.shape:
                raise LayerprobeError(
                    "metric must return the same examples, in the same order, on every call."
                )
            advance(1)
    return Behaviour(getattr(metric, "__name__", "metric").strip("<>"), base, edited)


def metric_values(model: Model, metric: Callable[[Any, Any], Any]) -> np.ndarray:
    with torch.no_grad():
        returned = metric(model.network, model.tokenizer)
    try:
        values = torch.as_tensor(returned).detach().cpu().double().reshape(-1, 1).numpy()
    except (TypeError, ValueError, RuntimeError):
        values = np.zeros((0, 1))
    if not len(values) or not np.isfinite(values).all():
        raise LayerprobeError("metric must return finite numbers: one loss for each of its examples.")
    return values
