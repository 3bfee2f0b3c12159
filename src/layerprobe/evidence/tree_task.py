"""The structural probe's task: fitting a layer to real and control trees, and scoring it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from layerprobe.devices import choose_device, free_memory
from layerprobe.evidence import trees
from layerprobe.evidence.bootstrap import FRACTION, Resampler, Statistic, across_seeds, ratio
from layerprobe.evidence.measures import Scored, estimate
from layerprobe.probes.design import Design, Features
from layerprobe.probes.probe import FittedProbe
from layerprobe.probes.structural import fit_structural, squared_distances
from layerprobe.results.record import Estimate
from layerprobe.seeds import stable_hash

_WORDS_AT_ONCE = 8192


@dataclass(frozen=True, repr=False)
class TreeTask:
    """Each array has one entry for each word; a sentence's words are consecutive."""

    sentences: dict[str, list[np.ndarray]]  # split -> for each length, the rows [sentences, words]
    parents: np.ndarray  # within the sentence, from 0; -1 for the root
    is_word: np.ndarray  # not punctuation
    control_points: list[np.ndarray]

    def distances(self, head: int, rows: np.ndarray) -> np.ndarray:
        """Head 0 is the real tree, and the others are the controls."""
        if head == 0:
            return trees.tree_geometry(self.parents[rows])[0]
        return trees.control_distances(self.control_points[head - 1][rows])

    def depths(self, rows: np.ndarray) -> np.ndarray:
        return trees.tree_geometry(self.parents[rows])[1]

    def batches(self, split: str) -> Iterator[np.ndarray]:
        for rows in self.sentences[split]:
            yield from np.array_split(rows, min(len(rows), -(-rows.size // _WORDS_AT_ONCE)))

    def first_rows(self, split: str) -> np.ndarray:
        """[sentences] in the order of every score."""
        return np.concatenate([rows[:, 0] for rows in self.sentences[split]])


@dataclass(frozen=True, repr=False)
class TreeFit:
    """Measures are [test sentences]."""

    dev_uuas: list[float]  # for each head
    attachments: list[np.ndarray]  # for each head, [2, test sentences]: edges found, and edges
    distance_spearman: np.ndarray
    root_found: np.ndarray
    depth_spearman: np.ndarray
    parents: list[np.ndarray]  # each test sentence's predicted tree
    probes: dict[str, FittedProbe] = field(default_factory=dict)


def by_length(first_rows: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    return [first_rows[lengths == length, None] + np.arange(length) for length in np.unique(lengths)]


def design_places(sentences: list[np.ndarray]) -> list[Tensor]:
    """Where each word stands in a design that holds these sentences one after another."""
    sizes = [rows.size for rows in sentences]
    places = torch.arange(sum(sizes)).split(sizes)
    return [flat.view(rows.shape) for flat, rows in zip(places, sentences, strict=True)]


def fit_trees(
    features: Features, task: TreeTask, rank: int, epochs: int, seed: int, device_name: str
) -> TreeFit:
    device, train = choose_device(device_name), task.sentences["train"]
    design = Design(
        features, np.concatenate([rows.flatten() for rows in train]), device, free_memory(device) // 2
    )
    places = design_places(train)

    def fit(gold: list[np.ndarray]) -> FittedProbe:
        truth = [torch.from_numpy(values) for values in gold]
        return fit_structural(design, places, truth, rank, epochs, stable_hash(seed, "structure"))

    heads = [
        fit([task.distances(head, rows) for rows in train]) for head in range(1 + len(task.control_points))
    ]
    depth = fit([task.depths(rows) for rows in train])

    def guess(rows: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        states = depth.standardise(features[rows.flatten()])
        *projected, deep = (probe.on_standardised(states).view(*rows.shape, -1) for probe in (*heads, depth))
        return [squared_distances(words).numpy() for words in projected], deep.square().sum(2).numpy()

    return _score(task, guess, {"distance": heads[0], "depth": depth})


def chain(task: TreeTask) -> TreeFit:
    """Each word hangs from the one before it."""

    def guess(rows: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        return [np.abs(rows[:, :, None] - rows[:, None, :])], rows - rows[:, :1]

    return _score(task, guess, {})


def _score(
    task: TreeTask,
    guess: Callable[[np.ndarray], tuple[list[np.ndarray], np.ndarray]],
    probes: dict[str, FittedProbe],
) -> TreeFit:
    def attachments(rows: np.ndarray, distances: Sequence[np.ndarray]) -> np.ndarray:
        """[heads, 2, sentences]"""
        return np.array(
            [
                trees.attachment(d, task.distances(head, rows), task.is_word[rows])
                for head, d in enumerate(distances)
            ]
        )

    dev = np.concatenate([attachments(rows, guess(rows)[0]) for rows in task.batches("dev")], axis=2).sum(2)
    attached, measures, parents = [], [], []
    for rows in task.batches("test"):
        distances, depths = guess(rows)
        attached.append(attachments(rows, distances))
        measures.append(
            [
                trees.spearman(distances[0], task.distances(0, rows)).mean(1),
                trees.root_found(depths, task.depths(rows), task.is_word[rows]),
                trees.spearman(depths, task.depths(rows)),
            ]
        )
        parents += list(trees.spanning_parents(distances[0], task.is_word[rows]))
    by_distance, root, by_depth = np.concatenate(measures, axis=1)
    dev_uuas = (dev[:, 0] / np.maximum(dev[:, 1], 1)).tolist()
    return TreeFit(
        dev_uuas, list(np.concatenate(attached, axis=2)), by_distance, root, by_depth, parents, probes
    )


def uuas(resampler: Resampler, found: np.ndarray, edges: np.ndarray) -> Statistic:
    return resampler.statistic(ratio(resampler.totals(found), resampler.totals(edges)), bounds=FRACTION)


def scored(fit: TreeFit, resampler: Resampler) -> Scored:
    real, *controls = (uuas(resampler, *head) for head in fit.attachments)
    dev_control = float(np.mean(fit.dev_uuas[1:])) if controls else 0.0
    return Scored(real, across_seeds(controls) if controls else None, fit.dev_uuas[0], dev_control)


def further_measures(fit: TreeFit, resampler: Resampler) -> dict[str, Estimate | None]:
    """DSpr and NSpr are averaged within each length from 5 to 50, then equally over those lengths."""
    lengths = np.array([len(parents) for parents in fit.parents])
    counted = np.isin(lengths, trees.SPEARMAN_LENGTHS)

    def over_lengths(values: np.ndarray) -> Estimate | None:
        sizes = resampler.totals_by(lengths, lengths.max() + 1, counted)
        means = ratio(resampler.totals_by(lengths, lengths.max() + 1, values * counted), sizes)
        return estimate(
            resampler.statistic(ratio(np.nansum(means, 1), (sizes > 0).sum(1)), counted, (-1.0, 1.0))
        )

    return {
        "dspr": over_lengths(fit.distance_spearman),
        "nspr": over_lengths(fit.depth_spearman),
        "root_accuracy": estimate(resampler.mean(fit.root_found, bounds=FRACTION)),
    }
