"""Finding the blocks, and the layers between them."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from layerprobe.models.discovery.parts import find_parts
from layerprobe.models.discovery.watching import Call, TrialInputs, same_values, watch
from layerprobe.models.layout import Layout

_PAD_LONG_TEXTS = ("big_bird", "bigbird_pegasus", "reformer")  # which a short trial does not show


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
