"""What steering does to the next tokens."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from layerprobe.interventions.margins import Contest, continuing, margins
from layerprobe.interventions.measures import Measure, WeightedChances
from layerprobe.interventions.steer.prompts import Prompt
from layerprobe.interventions.trials import Key, Measured, Trial, run_trials
from layerprobe.models.edit import Intervention
from layerprobe.models.following import Habits
from layerprobe.models.heads import continue_greedily
from layerprobe.models.live import editing
from layerprobe.models.model import Model
from layerprobe.models.places import Positions

_PLAUSIBLE = 2e-3  # rarer tokens swing wildly in log probability and mean nothing
_TOKENS_SHOWN = 8
_GENERATION_BATCH = 16


def readout_gaps(
    model: Model, prompts: list[Prompt], positions: str, interventions: Mapping[Key, Intervention]
) -> Measured[Key]:
    """[prompts] log p(target) - log p(source)."""
    contests = []
    for prompt in prompts:
        assert prompt.readout
        source, target = (
            continuing(prompt.ids, ids, prompt.edited(positions, len(prompt.ids) + len(ids)))
            for ids in prompt.readout
        )
        contests.append(Contest([target], [source]))
    return margins(model, contests, interventions, "Steering")


def contrast_gaps(
    model: Model,
    prompts: list[Prompt],
    positions: str,
    interventions: Mapping[Key, Intervention],
    contrast: Tensor,
) -> Measured[Key]:
    """A readout over the whole vocabulary: next-token log probabilities weighted by `contrast` [vocabulary]."""
    trials = _next_token_trials(prompts, positions)
    gaps = run_trials(model, trials, interventions, WeightedChances(contrast), "Steering")
    return Measured(gaps.base[:, 0], {key: values[:, 0] for key, values in gaps.edited.items()})


class _VocabularySums(Measure):
    """Adds up over the predictions as they come, since a row for each would be the size of the vocabulary."""

    def __init__(self) -> None:
        self.batches: list[list[Tensor]] = []

    def begin_batch(self, unedited: Tensor, predictions: np.ndarray) -> None:
        self.batches.append([])

    def __call__(self, logits: Tensor) -> Tensor:
        logs = logits.log_softmax(1)
        self.batches[-1].append(torch.stack([logs.exp().sum(0), logs.sum(0)]).cpu())
        return logits[:, :0]


def next_token_summary(
    model: Model, prompts: list[Prompt], positions: str, intervention: Intervention = ()
) -> Tensor:
    """[1 or 2, 2, vocabulary]: the mean probability and mean log probability, unedited and then edited."""
    sums, interventions = _VocabularySums(), {"": intervention} if intervention else {}
    run_trials(model, _next_token_trials(prompts, positions), interventions, sums, "Reading tokens")
    return torch.stack([torch.stack(batch) for batch in sums.batches]).sum(0) / len(prompts)


def moved_tokens(model: Model, summary: Tensor) -> tuple[list[tuple[str, float]], list[tuple[str, float]]]:
    """The tokens that rise most and fall most, among those that are plausible before or after."""
    likeliest = summary[:, 0].amax(0)
    least = min(_PLAUSIBLE, float(likeliest.topk(2 * _TOKENS_SHOWN).values[-1]))
    candidates = (likeliest >= least).nonzero()[:, 0]
    changes = (summary[1, 1] - summary[0, 1])[candidates]
    ranked = [
        (model.tokenizer.decode(int(candidates[i])), float(changes[i]))
        for i in changes.argsort(descending=True)
    ]
    rising = [(token, change) for token, change in ranked if change > 0]
    falling = [(token, change) for token, change in reversed(ranked) if change < 0]
    return rising[:_TOKENS_SHOWN], falling[:_TOKENS_SHOWN]


def generation_batch(model: Model, prompts: list[Prompt]) -> int:
    """One at a time if a longer neighbour could change a prompt, by its padding or by LongRoPE's frequencies."""
    if len(prompts) < 2:
        return 1
    habits = Habits.of(model.network)
    return _GENERATION_BATCH if habits.ignores_left_padding and not habits.frequency_switches else 1


def generations(
    model: Model,
    prompts: list[Prompt],
    positions: str,
    intervention: Intervention,
    new_tokens: int,
    batch: int = 1,
) -> list[str]:
    """Greedy continuations under one intervention."""
    texts = []
    for start in range(0, len(prompts), batch):
        some = prompts[start : start + batch]
        if positions == "turn":
            chosen = Positions("prompt", only=[prompt.turn for prompt in some])
        else:
            chosen = Positions(positions)
        with editing(model.network, model.sites, intervention, chosen):
            texts += continue_greedily(model, [prompt.ids for prompt in some], new_tokens)
    return texts


def _next_token_trials(prompts: list[Prompt], positions: str) -> list[Trial]:
    return [Trial(p.ids, p.edited(positions, len(p.ids)), [len(p.ids) - 1]) for p in prompts]
