"""Finding a transformers model's trunk and its layers, by watching a forward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerprobe.network.clone import share_weights
from layerprobe.network.layout import Layout
from layerprobe.network.parts import find_parts
from layerprobe.network.recording import Call, TrialInputs, same_values, searching_for, watch

_PAD_LONG_TEXTS = ("big_bird", "bigbird_pegasus", "reformer")  # which a short trial does not show


def base_of(model: Any) -> Any:
    """The network without its head, or whatever peft has put around it."""
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    base = model.base_model
    if base is not model or _has_decoder(model) or model.get_output_embeddings() is None:
        return base
    # Llama 4 takes itself for its base, head and all.
    holders = [child for child in model.children() if model.get_input_embeddings() in child.modules()]
    return base_of(holders[0]) if holders and hasattr(holders[0], "base_model") else model


def trunk_of(model: Any) -> Any:
    """The part that turns token ids into hidden states, without any head."""
    return model.get_encoder() if _has_decoder(model) else base_of(model)


def _has_decoder(model: Any) -> bool:
    return getattr(model.config, "is_encoder_decoder", False)


def find_sites(model: Any) -> Layout:
    """Locate the layers, and confirm them against what transformers itself calls `hidden_states`."""
    trunk = share_weights(trunk_of(model), keep_hooks=False)
    remedy = "Name its layers with layerprobe.Network and give it token ids, or record them with layerprobe.capture."
    with searching_for(f"the layers of {type(model).__name__}", remedy):
        return find_layers(trunk, TrialInputs.of_ids(trial_ids(trunk)))


def trial_ids(trunk: Any, length: int = 7) -> Tensor:
    """[2, length] token ids that differ only at the last position."""
    embeddings = trunk.get_input_embeddings().weight
    ids = torch.arange(length).repeat(2, 1) + min(1000, len(embeddings) // 2)
    ids[1, -1] += 1
    return (ids % len(embeddings)).to(embeddings.device)


def find_layers(trunk: Any, trial: TrialInputs) -> Layout:
    """Raises ValueError with the reason if it cannot."""
    recording = watch(trunk, trial, output_hidden_states=True)
    calls, last = recording.calls, recording.output.last_hidden_state
    owner, blocks = _block_calls(trunk, calls)
    reported = recording.output.get("hidden_states") or ()
    pads = _has_padding(blocks[0].input, reported, trial.grid[1])

    def unpadded(state: Any) -> Any:
        return state[:, : trial.grid[1]] if pads and isinstance(state, Tensor) and state.ndim == 3 else state

    states = [unpadded(block.input) for block in blocks] + [last]
    if not all(isinstance(state, Tensor) and state.shape[:-1] == trial.grid for state in states):
        raise ValueError("its blocks do not hold one vector for each token.")
    _check_against_report(states, reported)
    later = (call for call in calls if call.end >= blocks[-1].end)
    final = next((call for call in later if same_values(unpadded(call.output), last)), None)
    if final is None:
        raise ValueError("no module yields its last hidden state.")
    names = tuple(block.name for block in blocks)
    change = (last[0] - last[1]).float().norm(dim=-1)
    return Layout(
        owner=owner,
        blocks=names,
        final=final.name,
        widths=tuple(state.shape[-1] for state in states),
        unused=_only_after(final, calls),
        causal=trial.shows_causality and bool(change[:-1].max() <= 1e-4 * change[-1]),
        find_parts=partial(find_parts, trunk, trial, names),
        pads_inside=pads or trunk.config.model_type in _PAD_LONG_TEXTS,
    )


def _has_padding(first_input: Any, reported: tuple, tokens: int) -> bool:
    """Whether the blocks get further positions after the tokens', which the model leaves out of its report."""
    is_longer = isinstance(first_input, Tensor) and first_input.ndim == 3 and first_input.shape[1] > tokens
    return is_longer and bool(reported) and same_values(first_input[:, :tokens], reported[0])


def _block_calls(trunk: Any, calls: list[Call]) -> tuple[str, list[Call]]:
    """The outermost module list whose members run as many times as the model has layers, and its owner."""
    depth = trunk.config.get_text_config().num_hidden_layers
    for name, module in trunk.named_modules():
        if isinstance(module, nn.ModuleList):
            members = [call for call in calls if call.name.rpartition(".")[0] == name]
            if len(members) == depth > 0:
                return name.rpartition(".")[0], members
    raise ValueError(f"it has no list of blocks that runs {depth} times.")


def _check_against_report(states: list[Tensor], reported: tuple) -> None:
    """Compare with what transformers itself calls `hidden_states`."""
    if len(reported) > len(states) and not any(same_values(state, reported[0]) for state in states[:2]):
        raise ValueError("it has other blocks before the only ones that can be read.")  # as Funnel has
    if len(reported) != len(states):
        return
    from_embeddings = all(map(same_values, states[:-1], reported))
    from_first_block = all(map(same_values, states[1:-1], reported))  # as Mamba reports them
    if not (from_embeddings or from_first_block):
        raise ValueError("its blocks' inputs are not the hidden states that it reports.")


def _only_after(final: Call, calls: list[Call]) -> tuple[str, ...]:
    """The modules of which no part ran before the last layer was known."""
    earlier = {call.name for call in calls if call.end <= final.end}
    later = [call.name for call in calls if call.end > final.end and call.name]
    return tuple(name for name in later if not any(f"{ran}.".startswith(f"{name}.") for ran in earlier))
