"""Tiny GPT-2s that were never trained, for what needs a tokenizer or an untrained twin."""

from functools import partial

import numpy as np
import torch

import layerprobe as lp
from benchmarks.calibration.language import DOCUMENT, suffixing_language
from benchmarks.calibration.sampling import split_of
from benchmarks.calibration.world import CONTEXTUAL, SELECTIVE, TRAINING_ADDS, Study, World, read_study

_SENTENCE = 5  # words; an odd number, so that one kind always has the majority


def _untrained(seed: int):
    """Drawn just as its twin will be, so that neither is better but by luck."""
    from tests import tiny  # imports transformers, which the other worlds do without

    return tiny.model("gpt2", seed=seed, num_hidden_layers=1, hidden_size=16, initializer_range=0.02)


def suffixed_words(twin: bool, seed: int) -> Study:
    source, split = np.random.default_rng(seed), split_of(40, 10, 25)
    language = suffixing_language(source, 400)
    words, tags = (column.reshape(-1, DOCUMENT) for column in language.documents(source, len(split)))
    rows = [
        {
            "words": language.spellings[sentence].tolist(),
            "tags": [f"tag{tag}" for tag in own],
            "split": str(side),
        }
        for sentence, own, side in zip(words, tags, split, strict=True)
    ]
    return read_study(lp.sweep(_untrained(seed), rows, label="tags", untrained=twin, seed=seed))


def majority_of_words(types: int, learnt: bool, seed: int) -> Study:
    """Words are of two kinds, and a sentence's label is the kind that most of its words have.

    Random embeddings of width 16 keep, by luck, 65 ± 13% of that among 24 types, but only 16 ± 5% among 100.
    """
    source, split = np.random.default_rng(seed), split_of(200, 50, 250)
    network, tokenizer = _untrained(seed)
    whole_words = sorted(piece for piece in tokenizer.get_vocab() if piece[0] == "Ġ" and piece[1:].isalpha())
    pieces, kinds = source.choice(whole_words, types, replace=False), np.arange(types) % 2 * 2 - 1
    if learnt:
        ids = tokenizer.convert_tokens_to_ids(pieces.tolist())
        with torch.no_grad():
            network.wte.weight[ids, 0] = 0.2 * torch.tensor(kinds)
    rows = [
        {
            "text": "So" + "".join(pieces[words]).replace("Ġ", " "),
            "label": "first" if kinds[words].sum() > 0 else "second",
            "split": str(side),
        }
        for words, side in zip(source.integers(types, size=(len(split), _SENTENCE)), split, strict=True)
    ]
    return read_study(lp.sweep((network, tokenizer), rows, label="label", pool="mean", layers=[1], seed=seed))


WORLDS = (
    World(
        "untrained-words",
        "An untrained GPT-2, on words whose suffixes give the tag away",
        partial(suffixed_words, False),
        false=(SELECTIVE, CONTEXTUAL),
    ),
    World(
        "untrained-words-twin",
        "The same, with `--untrained`",
        partial(suffixed_words, True),
        false=(SELECTIVE, CONTEXTUAL, TRAINING_ADDS),
    ),
    World(
        "untrained-sentences",
        "An untrained GPT-2 on sentences, against its twin",
        partial(majority_of_words, 24, False),
        false=(TRAINING_ADDS,),
    ),
    World(
        "learnt-sentences",
        "The same, with the property written into its embeddings",
        partial(majority_of_words, 100, True),
        clear=(TRAINING_ADDS,),
    ),
)
