"""Labelled texts and quick probes for the tests of monitors."""

from functools import cache

import numpy as np
import torch

import layerprobe as lp
from tests import tiny

QUICK = {"untrained": False, "l2": 0.1}


def questions(count=120):
    rows = [{"text": t.text, "label": "ask" if "?" in t.text else "tell"} for t in lp.sample().texts]
    asked = [row for row in rows if row["label"] == "ask"][: count // 2]
    return asked + [row for row in rows if row["label"] == "tell"][: count - len(asked)]


def marked_texts(count, seed=0, words=("you", "not")):
    """Random common words, of which one decides the label."""
    source, fillers = np.random.default_rng(seed), "the of and to in is it for on that with as at".split()  # noqa: SIM905
    rows = []
    for number in range(count):
        text = list(source.choice(fillers, source.integers(8, 40)))
        text.insert(source.integers(1, len(text)), words[number % 2])
        rows.append({"text": " ".join(text), "label": ("fine", "wrong")[number % 2]})
    return rows


@cache
def pair(architecture="gpt2", chat=False):
    network, tokenizer = tiny.model(architecture, head="CausalLM", chat=chat)
    tokenizer.padding_side = "left"
    return network, tokenizer


@cache
def question_run(architecture="gpt2", layers=2, **options):
    return lp.sweep(pair(architecture), questions(), layers=layers, folds=1, **QUICK | options)


def prompts(*texts):
    return pair()[1]([f"<s>{text}" for text in texts], return_tensors="pt", padding=True)


def states_of(network, ids, layer=2):
    """[1, tokens, width] from a pass of transformers' own."""
    with torch.no_grad():
        return network(torch.as_tensor(ids)[None], output_hidden_states=True).hidden_states[layer]
