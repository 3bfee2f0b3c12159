"""Running the same texts under many edits, each picking up from the layer that it changes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from layerprobe.errors import LayerprobeError
from layerprobe.models.batches import padded_batches
from layerprobe.models.fast.resuming import Resumable, can_skip_blocks
from layerprobe.models.heads import head_of, logits_at
from layerprobe.models.live import Shift, shifted
from layerprobe.models.model import Model
from layerprobe.models.runner import default_batch_tokens, pad_id
from layerprobe.models.sites import Visitor
from layerprobe.progress import progress
from layerprobe.seeds import stable_hash

Key = TypeVar("Key", bound=Hashable)
Edit = Mapping[int, Shift]
Measure = Callable[[Tensor, np.ndarray], Callable[[Tensor], Tensor]]
"""Given a batch's unedited logits [n, V] and which predictions they are, a function from logits to [n, k]."""

_MOST_LOGITS = 1 << 25


class Overflow(LayerprobeError):
    """The unedited model is sound, and an edit drove it out of range."""


@dataclass(frozen=True)
class Trial:
    ids: list[int]
    edited: list[int]  # positions
    scored: list[int]  # positions whose predictions are measured; a classifier has just one, whichever

    def until(self, last: int) -> "Trial":
        return Trial(self.ids[: last + 1], [place for place in self.edited if place <= last], self.scored)


def layer_groups(layers: tuple[int, ...], *, together: bool) -> list[tuple[int, ...]]:
    """The layers that each edit changes at once."""
    return [layers] if together else [(layer,) for layer in layers]


@torch.inference_mode()
def run_trials(
    model: Model,
    trials: Sequence[Trial],
    edits: Mapping[Key, Edit],
    measure: Measure,
    description: str,
    *,
    resume: bool = True,
) -> tuple[np.ndarray, dict[Key, np.ndarray]]:
    """The measures [predictions, k] with no edit, and under each. Predictions follow the trials' order."""
    is_classifier, skip = head_of(model) == "task", resume and can_skip_blocks(model)
    firsts = np.cumsum([0, *(len(trial.scored) for trial in trials)])
    budget = min(default_batch_tokens(model), _MOST_LOGITS // len(model.trunk.get_input_embeddings().weight))
    if is_classifier and model.sites.causal and model.network.config.pad_token_id is None:
        budget = 1  # it could not tell where a padded text ends
    order, unedited = [], []
    edited: dict[Key, list[Tensor]] = {key: [] for key in edits}
    if head_of(model) == "next_token":  # what follows the last prediction cannot affect it
        trials = [trial.until(max(trial.scored, default=0)) for trial in trials]
    sequences = [trial.ids for trial in trials]
    with progress(description, sum(map(len, sequences)) * len(edits)) as advance:
        for batch in padded_batches(sequences, list(range(len(trials))), budget, pad_id(model)):
            members = [
                (trials[member], place) for member, place in zip(batch.members, batch.places, strict=True)
            ]
            chosen = torch.zeros(batch.ids.numel(), dtype=torch.bool)
            chosen[np.concatenate([place[np.array(trial.edited, dtype=int)] for trial, place in members])] = (
                True
            )
            chosen = chosen.view_as(batch.ids)
            if model.sites.causal:
                chosen[:, 0] = False
            scored = torch.from_numpy(
                np.concatenate([place[np.array(trial.scored, dtype=int)] for trial, place in members])
            )
            logits = partial(
                logits_at,
                Resumable(model, batch.inputs(model.device, model.trunk.dtype), skip),
                None if is_classifier else scored,
            )
            states: dict[int, Tensor] = {}
            base = logits({min(edit): partial(_keep, states, min(edit)) for edit in edits.values()})
            order.append(np.concatenate([np.arange(firsts[m], firsts[m + 1]) for m in batch.members]))
            measured = measure(base, order[-1])
            unedited.append(measured(base).cpu())
            for key, edit in edits.items():
                visitors: dict[int, Visitor] = {
                    layer: partial(_edit, states.get(layer) if layer == min(edit) else None, chosen, shift)
                    for layer, shift in edit.items()
                }
                edited[key].append(measured(logits(visitors, min(edit))).cpu())
                advance(sum(len(trial.ids) for trial, _ in members))
    restore = np.argsort(np.concatenate(order))

    base_values = torch.cat(unedited).double().numpy()[restore]
    values = {key: torch.cat(parts).double().numpy()[restore] for key, parts in edited.items()}
    wider = "" if model.dtype == "float32" else "Sweep it with --dtype float32."
    if not np.isfinite(base_values).all():
        raise LayerprobeError(
            f"{model.name} gives non-finite predictions with no edit. {wider or 'Check its weights.'}"
        )
    if not all(np.isfinite(some).all() for some in values.values()):
        raise Overflow(f"An edit makes the predictions of {model.name} non-finite. {wider}".strip())
    return base_values, values


def prediction_quality(gold: np.ndarray | None) -> Measure:
    """Loss, top-1 accuracy and KL from the unedited model. Without `gold`, its own answers are the truth."""

    def for_batch(base: Tensor, which: np.ndarray) -> Callable[[Tensor], Tensor]:
        truth = base.argmax(1) if gold is None else torch.from_numpy(gold[which]).to(base.device)
        before = base.log_softmax(1)
        weights = before.exp()
        entropy = -torch.linalg.vecdot(weights, before)

        def quality(logits: Tensor) -> Tensor:
            after = torch.log_softmax(logits, 1, out=logits)  # fresh memory this large is slow to come by
            loss = -after.gather(1, truth[:, None])[:, 0]
            cross_entropy = -(weights[:, None] @ after[:, :, None]).flatten()
            return torch.stack([loss, -loss >= after.amax(1), (cross_entropy - entropy).clamp(min=0)], dim=1)

        return quality

    return for_batch


def _keep(kept: dict[int, Tensor], layer: int, states: Tensor) -> None:
    kept[layer] = states.clone()


def _edit(known: Tensor | None, chosen: Tensor, shift: Shift, states: Tensor) -> Tensor:
    return shifted(states if known is None else known, chosen, shift)


def group_name(layers: tuple[int, ...]) -> str:
    """For an id, which also names files and so must stay short."""
    name = "_".join(map(str, layers))
    return name if len(layers) <= 8 else f"{layers[0]}_to_{layers[-1]}_{stable_hash(name) % 16**6:06x}"
