"""Slow, plain ways to the same answers, sharing no code with the package."""

import copy

import numpy as np
import torch


def word_states(network, tokenizer, corpus, rule, bos):
    """{layer: [words, width]} from one unbatched transformers pass for each sentence."""
    network = copy.deepcopy(network)  # output_hidden_states leaves hooks behind
    trunk = network.get_encoder() if network.config.is_encoder_decoder else network
    rows = []
    for text in corpus.texts:
        encoded = tokenizer(text.text, return_offsets_mapping=True)
        ids, offsets = (
            [tokenizer.bos_token_id] * bos + encoded.input_ids,
            [(0, 0)] * bos + encoded.offset_mapping,
        )
        with torch.no_grad():
            layers = trunk(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states
        names = tokenizer.convert_ids_to_tokens(ids)
        for start, end in text.words:
            own = [
                i for i, (a, b) in enumerate(offsets) if max(a, start) < min(b, end) and names[i] not in "▁Ġ"
            ]
            chosen = {"first": own[:1], "last": own[-1:], "mean": own}[rule]
            rows.append([layer[0, chosen].mean(0).numpy() for layer in layers])
    return {layer: np.stack([row[layer] for row in rows]) for layer in range(len(rows[0]))}


def relative_error(found, expected):
    """The worst row's."""
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def hooked_pass(network, ids, module, side, edit=None, call=0):
    """A plain hook on one named module's "input" or "output", at its call number `call` in an unbatched pass.

    Returns what passed there, [tokens, width], and the last hidden state after `edit` has changed it.
    """
    seen = []

    def visit(states):
        seen.append(states.reshape(len(ids), -1).clone())
        return edit(seen[-1]).view_as(states) if edit and len(seen) == call + 1 else states

    def on_output(_, __, output):
        return (visit(output[0]), *output[1:]) if isinstance(output, tuple) else visit(output)

    target = network.get_submodule(module)
    if side == "input":
        hook = target.register_forward_pre_hook(lambda _, args: (visit(args[0]), *args[1:]))
    else:
        hook = target.register_forward_hook(on_output)
    with hook, torch.no_grad():
        last = network(input_ids=torch.tensor([ids])).last_hidden_state[0]
    return seen[call], last
