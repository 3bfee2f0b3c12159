"""What steering does to the next tokens."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from layerprobe.interventions.steer.prompts import Prompt
from layerprobe.interventions.trials import Edit, Key, Trial, run_trials
from layerprobe.models.heads import greedy_generator
from layerprobe.models.live import editing
from layerprobe.models.model import Model
from layerprobe.models.places import Positions

_PLAUSIBLE = 2e-3  # rarer tokens swing wildly in log probability and mean nothing
_TOKENS_SHOWN = 8
_GENERATION_BATCH = 16

Measured = tuple[np.ndarray, dict[Key, np.ndarray]]


def readout_gaps(
    model: Model, prompts: list[Prompt], positions: str, edits: Mapping[Key, Edit]
) -> Measured[Key]:
    """[prompts] log p(target) - log p(source), unedited and under each edit."""
    trials: list[Trial] = []
    tokens: list[tuple[int, int]] = []  # for each prediction, the two ids to look up
    signs: list[tuple[int, int]] = []
    owners: list[int] = []
    for number, prompt in enumerate(prompts):
        assert prompt.readout
        source, target = prompt.readout
        shared = source[:-1] == target[:-1]  # then one pass scores both
        for first, second, sign in (
            [(source, target, (-1, 1))] if shared else [(source, source, (-1, 0)), (target, target, (0, 1))]
        ):
            ids = prompt.ids + first[:-1]
            trials.append(
                Trial(ids, prompt.edited(positions, len(ids)), list(range(len(prompt.ids) - 1, len(ids))))
            )
            tokens += zip(first, second, strict=True)
            signs += [sign] * len(first)
            owners += [number] * len(first)
    wanted = torch.tensor(tokens)

    def measure(base: Tensor, which: np.ndarray) -> Callable[[Tensor], Tensor]:
        return lambda logits: logits.log_softmax(1).gather(1, wanted[which].to(base.device))

    def by_prompt(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, (values * signs).sum(1))

    base, edited = run_trials(model, trials, edits, measure, "Steering")
    return by_prompt(base), {key: by_prompt(values) for key, values in edited.items()}


def contrast_gaps(
    model: Model, prompts: list[Prompt], positions: str, edits: Mapping[Key, Edit], contrast: Tensor
) -> Measured[Key]:
    """A readout over the whole vocabulary: next-token log probabilities weighted by `contrast` [vocabulary]."""

    def measure(base: Tensor, _: np.ndarray) -> Callable[[Tensor], Tensor]:
        return lambda logits: logits.log_softmax(1) @ contrast.to(base.device)[:, None]

    base, edited = run_trials(model, _next_token_trials(prompts, positions), edits, measure, "Steering")
    return base[:, 0], {key: values[:, 0] for key, values in edited.items()}


def next_token_summary(
    model: Model, prompts: list[Prompt], positions: str, edit: Edit | None = None
) -> Tensor:
    """[1 or 2, 2, vocabulary]: the mean probability and mean log probability, unedited and then edited."""
    sums: list[list[Tensor]] = []

    def measure(*_: object) -> Callable[[Tensor], Tensor]:
        sums.append([])

        def add(logits: Tensor) -> Tensor:
            log_probabilities = logits.log_softmax(1)
            sums[-1].append(torch.stack([log_probabilities.exp().sum(0), log_probabilities.sum(0)]).cpu())
            return logits[:, :0]

        return add

    run_trials(
        model, _next_token_trials(prompts, positions), {"": edit} if edit else {}, measure, "Reading tokens"
    )
    return torch.stack([torch.stack(batch) for batch in sums]).sum(0) / len(prompts)


def moved_tokens(model: Model, summary: Tensor) -> tuple[list[tuple[str, float]], list[tuple[str, float]]]:
    """The tokens that rise most and fall most, among those that are plausible before or after."""
    likeliest = summary[:, 0].amax(0)
    candidates = (
        likeliest >= min(_PLAUSIBLE, float(likeliest.topk(2 * _TOKENS_SHOWN).values[-1]))
    ).nonzero()[:, 0]
    changes = (summary[1, 1] - summary[0, 1])[candidates]
    ranked = [
        (model.tokenizer.decode(int(candidates[i])), float(changes[i]))
        for i in changes.argsort(descending=True)
    ]
    rising, falling = (
        [item for item in ranked if item[1] > 0],
        [item for item in reversed(ranked) if item[1] < 0],
    )
    return rising[:_TOKENS_SHOWN], falling[:_TOKENS_SHOWN]


def generations(
    model: Model, prompts: list[Prompt], positions: str, edit: Edit, new_tokens: int
) -> list[str]:
    """Greedy continuations under one edit."""
    texts = []
    for start in range(0, len(prompts), _GENERATION_BATCH):
        some = prompts[start : start + _GENERATION_BATCH]
        chosen = (
            Positions(positions) if positions != "turn" else Positions("prompt", only=[p.turn for p in some])
        )
        with editing(model.network, model.sites, edit, chosen):
            texts += greedy_generator(model, [prompt.ids for prompt in some], new_tokens)()
    return texts


def _next_token_trials(prompts: list[Prompt], positions: str) -> list[Trial]:
    return [Trial(p.ids, p.edited(positions, len(p.ids)), [len(p.ids) - 1]) for p in prompts]
