"""Whether the intervals and the verdict keep their promises, over 200 simulated studies."""

import logging
from collections import Counter

import numpy as np
import torch

import layerprobe as lp
from benchmarks.timing import require
from layerprobe.evidence.controls import control_labels
from layerprobe.probes.design import ArrayFeatures, Design
from layerprobe.probes.linear import fit_linear

STUDIES = 200
TYPES, CLASSES, WIDTH, DOCUMENT = 400, 5, 32, 20
DOCUMENTS = {"train": 120, "dev": 30, "test": 40}
TRUTH_DOCUMENTS, TRUTH_SEEDS = 1500, 30
L2 = 0.01


class Language:
    """Zipfian words with a usual tag. Documents differ in topic and difficulty, so their rows are correlated."""

    def __init__(self, seed):
        self.source = np.random.default_rng(seed)
        self.usual = self.source.integers(CLASSES, size=TYPES)
        self.vectors = self.source.standard_normal((TYPES, WIDTH))
        self.signals = self.source.standard_normal((CLASSES, WIDTH))

    def documents(self, count):
        """Keys, labels, identity-only states and contextual states."""
        source, rows = self.source, count * DOCUMENT
        frequency = 1 / np.arange(5, TYPES + 5)
        keys, topics = (source.choice(TYPES, size, p=frequency / frequency.sum()) for size in (rows, count))
        keys = np.where(source.random(rows) < 0.15, topics.repeat(DOCUMENT), keys)
        labels = np.where(source.random(rows) < 0.15, source.integers(CLASSES, size=rows), self.usual[keys])
        noise = (
            source.standard_normal((rows, WIDTH)) * source.uniform(0.3, 1.5, count).repeat(DOCUMENT)[:, None]
        )
        identity = self.vectors[keys].astype("f")
        return keys, labels, identity, (identity + 0.4 * self.signals[labels] + noise).astype("f")


def study(seed):
    language = Language(seed)
    split = np.repeat(list(DOCUMENTS), list(DOCUMENTS.values())).repeat(DOCUMENT)
    keys, labels, identity, contextual = language.documents(sum(DOCUMENTS.values()))
    options = {
        "keys": keys,
        "groups": np.arange(len(keys)) // DOCUMENT,
        "split": split,
        "l2": L2,
        "seed": seed,
    }
    (layer,) = lp.sweep_arrays({0: contextual}, labels, **options).result.layers
    verdict = lp.sweep_arrays({0: identity}, labels, **options).result.verdict

    # The truth, given this training set: the scores on many new documents, over many other control seeds.
    new_keys, new_labels, _, new_states = language.documents(TRUTH_DOCUMENTS)
    train = np.flatnonzero(split == "train")
    tables = [
        control_labels(np.arange(TYPES), labels[train], 10**6 + seed * 100 + n) for n in range(TRUTH_SEEDS)
    ]
    heads = np.stack([labels[train], *(table[keys[train]] for table in tables)])
    probes = fit_linear(Design(ArrayFeatures(contextual), train), torch.from_numpy(heads), CLASSES, L2)
    golds = [new_labels, *(table[new_keys] for table in tables)]
    score, *controls = (
        (p(torch.from_numpy(new_states)).argmax(1).numpy() == g).mean()
        for p, g in zip(probes, golds, strict=True)
    )
    truths = {"score": score, "control": np.mean(controls), "selectivity": score - np.mean(controls)}
    covered = {
        name: getattr(layer, name).low <= truth <= getattr(layer, name).high for name, truth in truths.items()
    }
    return Counter(
        name for name, holds in (covered | {"false alarm": verdict.level == "selective"}).items() if holds
    )


def main():
    logging.getLogger("layerprobe").setLevel(logging.ERROR)
    counts = sum(map(study, range(STUDIES)), Counter())
    for name in ("score", "control", "selectivity"):
        require(
            counts[name] >= 0.9 * STUDIES,
            f"the 95% interval of the {name} covers the truth in {counts[name]} of {STUDIES}",
        )
    alarms = counts["false alarm"]
    require(alarms <= 0.05 * STUDIES, f"identity-only states are called selective in {alarms} of {STUDIES}")


if __name__ == "__main__":
    main()
