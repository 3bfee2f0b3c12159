"""Running the same texts under many interventions, each picking up from the layer that it changes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from layerprobe.devices import total_memory
from layerprobe.errors import LayerprobeError
from layerprobe.interventions.measures import Measure
from layerprobe.models.batches import Batch
from layerprobe.models.edit import ChosenTokens, Intervention
from layerprobe.models.heads import head_of
from layerprobe.models.model import Model
from layerprobe.models.passes import Logits, resumed_from
from layerprobe.models.pretrained import Pretrained
from layerprobe.models.runner import default_batch_tokens
from layerprobe.progress import progress
from layerprobe.site import Site

Key = TypeVar("Key", bound=Hashable)

_MOST_LOGITS = 1 << 25  # in a batch on the CPU
_GPU_BYTES_PER_LOGIT = 128  # so that their four float32 copies take an eighth of its memory


class Overflow(LayerprobeError):
    """The unedited model is sound, and an edit drove it out of range."""


@dataclass(frozen=True)
class Trial:
    ids: list[int]
    edited: list[int]  # positions; a causal model's first token is spared even if it is among them
    scored: list[int]  # positions whose predictions are measured; a classifier has just one, whichever
    row: int | None = None  # what edits know this text by: its number among the trials by default

    def until(self, last: int) -> "Trial":
        return replace(self, ids=self.ids[: last + 1], edited=[at for at in self.edited if at <= last])


@dataclass(frozen=True, repr=False)
class Measured(Generic[Key]):
    """The same values with no edit, and under each intervention."""

    base: np.ndarray
    edited: dict[Key, np.ndarray]


@torch.inference_mode()
def run_trials(
    model: Pretrained,
    trials: Sequence[Trial],
    interventions: Mapping[Key, Intervention],
    measure: Measure,
    description: str,
    *,
    resume: bool = True,
) -> Measured[Key]:
    """Each array is [predictions, the measure's columns], with predictions in the trials' order."""
    if head_of(model) == "next_token":  # what follows the last prediction cannot affect it
        trials = [trial.until(max(trial.scored, default=0)) for trial in trials]
    firsts = np.cumsum([0, *(len(trial.scored) for trial in trials)])
    starts = {key: min(resumed_from(edit.site) for edit in edits) for key, edits in interventions.items()}
    if not (resume and starts and model.can_resume):
        starts = {}
    sequences = [trial.ids for trial in trials]
    order, base = [], []
    edited: dict[Key, list[Tensor]] = {key: [] for key in interventions}
    with progress(description, sum(map(len, sequences)) * len(interventions)) as advance:
        for batch in model.batches(sequences, list(range(len(trials))), _batch_tokens(model), packs=False):
            inputs, (chosen, wanted) = model.arguments(batch), _places(model, batch, trials)
            order.append(np.concatenate([np.arange(firsts[m], firsts[m + 1]) for m in batch.members]))
            unedited = model.run(inputs, read=map(Site, starts.values()), logits=wanted)
            measure.begin_batch(unedited.logits, order[-1])
            base.append(measure(unedited.logits))
            for key, edits in interventions.items():
                start = unedited.saved(starts[key]) if starts else None
                done = model.run(inputs, edits=chosen.editors(edits), start=start, logits=wanted)
                edited[key].append(measure(done.logits))
                advance(sum(len(sequences[member]) for member in batch.members))
    restore = np.argsort(np.concatenate(order))
    measured = Measured(
        torch.cat(base).cpu().double().numpy()[restore],
        {key: torch.cat(parts).cpu().double().numpy()[restore] for key, parts in edited.items()},
    )
    _require_finite(measured, model)
    return measured


def _places(model: Pretrained, batch: Batch, trials: Sequence[Trial]) -> tuple[ChosenTokens, Logits]:
    """The batch's tokens to edit, and the predictions to measure."""
    own = [trials[member] for member in batch.members]
    rows = [m if trial.row is None else trial.row for m, trial in zip(batch.members, own, strict=True)]
    chosen = ChosenTokens.of(batch, rows, [trial.edited for trial in own], spare_first=model.sites.causal)
    if head_of(model) == "task":
        return chosen, Logits()
    scored = [at[np.array(trial.scored, dtype=int)] for trial, at in zip(own, batch.places, strict=True)]
    return chosen, Logits(torch.from_numpy(np.concatenate(scored)))


def _batch_tokens(model: Pretrained) -> int:
    if not isinstance(model, Model):
        return default_batch_tokens(model)
    if head_of(model) == "task" and model.sites.causal and model.network.config.pad_token_id is None:
        return 1  # the classifier could not tell where a padded text ends
    logits = (
        _MOST_LOGITS if model.device.type == "cpu" else total_memory(model.device) // _GPU_BYTES_PER_LOGIT
    )
    return min(default_batch_tokens(model), logits // len(model.trunk.get_input_embeddings().weight))


def _require_finite(measured: Measured, model: Pretrained) -> None:
    wider = "" if model.dtype == "float32" else "Sweep it with --dtype float32."
    if not np.isfinite(measured.base).all():
        raise LayerprobeError(
            f"{model.name} gives non-finite predictions with no edit. {wider or 'Check its weights.'}"
        )
    if not all(np.isfinite(values).all() for values in measured.edited.values()):
        raise Overflow(f"An edit makes the predictions of {model.name} non-finite. {wider}".strip())
