"""Long real texts whose label rests on one word."""

import numpy as np

import layerprobe as lp

WORDS = {
    "fruit": ("apple", "banana", "cherry", "grape", "lemon", "mango", "peach", "pear"),
    "tool": ("hammer", "wrench", "drill", "shovel", "axe", "ladder", "knife", "screw"),
}


def planted_texts(count, sentences=6, seed=0):
    """Rows of `text`, `label` and the planted `word`, which stands anywhere but first."""
    source = np.random.default_rng(seed)
    pool = [text.text for text in lp.sample().texts if 4 <= len(text.text.split()) <= 30]
    rows = []
    for number in range(count):
        words = " ".join(source.choice(pool, sentences, replace=False)).split()
        label = list(WORDS)[number % 2]
        word = str(source.choice(WORDS[label]))
        words.insert(source.integers(1, len(words)), word)
        rows.append({"text": " ".join(words), "label": label, "word": word})
    return rows
