"""The structural probe's task: real and control trees, and scoring guesses at them.

Every array holds sentences of one length: [sentences, words] or [sentences, words, words].
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layerprobe.data.splits.folds import Fold
from layerprobe.evidence.bootstrap import FRACTION, Resampler, Statistic, across_seeds, ratio
from layerprobe.evidence.comparisons import Scored, estimate
from layerprobe.evidence.task import key_draws
from layerprobe.probes.probe import AffineProbe
from layerprobe.results.record import Estimate

_WORDS_AT_ONCE = 8192
_SPEARMAN_LENGTHS = range(5, 51)
_CONTROL_DIMENSIONS = 3


@dataclass(frozen=True, repr=False)
class TreeTask:
    """Each array has one entry for each word; a sentence's words are consecutive."""

    sentences: dict[str, list[np.ndarray]]  # split -> for each length, the rows [sentences, words]
    parents: np.ndarray  # within the sentence, from 0; -1 for the root
    is_word: np.ndarray  # not punctuation
    control_points: list[np.ndarray]

    def within(self, fold: Fold) -> "TreeTask":
        """With only the sentences that the fold has."""
        sentences = {}
        for split, by_length in self.sentences.items():
            kept = (rows[np.isin(rows[:, 0], getattr(fold, split))] for rows in by_length)
            sentences[split] = [rows for rows in kept if len(rows)]
        return replace(self, sentences=sentences)

    def distances(self, labelling: int, rows: np.ndarray) -> np.ndarray:
        """Labelling 0 is the real tree, and the others are the controls."""
        if labelling == 0:
            return tree_geometry(self.parents[rows])[0]
        return control_distances(self.control_points[labelling - 1][rows])

    def depths(self, rows: np.ndarray) -> np.ndarray:
        return tree_geometry(self.parents[rows])[1]

    def batches(self, split: str) -> Iterator[np.ndarray]:
        for rows in self.sentences[split]:
            yield from np.array_split(rows, min(len(rows), -(-rows.size // _WORDS_AT_ONCE)))

    def first_rows(self, split: str) -> np.ndarray:
        """[sentences] in the order of every score."""
        return np.concatenate([rows[:, 0] for rows in self.sentences[split]])


@dataclass(frozen=True, repr=False)
class TreeFit:
    """Measures are [test sentences]."""

    dev_scores: list[float]  # for each labelling
    attachments: list[np.ndarray]  # for each labelling, [2, test sentences]: edges found, and edges
    distance_spearman: np.ndarray
    root_found: np.ndarray
    depth_spearman: np.ndarray
    parents: list[np.ndarray]  # each test sentence's predicted tree
    probes: dict[str, AffineProbe] = field(default_factory=dict)


def by_length(first_rows: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    return [first_rows[lengths == length, None] + np.arange(length) for length in np.unique(lengths)]


def chain(task: TreeTask) -> TreeFit:
    """Each word hangs from the one before it."""

    def guess(rows: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        return [np.abs(rows[:, :, None] - rows[:, None, :])], rows - rows[:, :1]

    return score_guesses(task, guess, {})


def score_guesses(
    task: TreeTask,
    guess: Callable[[np.ndarray], tuple[list[np.ndarray], np.ndarray]],
    probes: dict[str, AffineProbe],
) -> TreeFit:
    def attachments(rows: np.ndarray, distances: Sequence[np.ndarray]) -> np.ndarray:
        """[labellings, 2, sentences]"""
        return np.array(
            [
                _attachment(d, task.distances(labelling, rows), task.is_word[rows])
                for labelling, d in enumerate(distances)
            ]
        )

    dev = np.concatenate([attachments(rows, guess(rows)[0]) for rows in task.batches("dev")], axis=2).sum(2)
    attached, measures, parents = [], [], []
    for rows in task.batches("test"):
        distances, depths = guess(rows)
        attached.append(attachments(rows, distances))
        measures.append(
            [
                spearman(distances[0], task.distances(0, rows)).mean(1),
                root_found(depths, task.depths(rows), task.is_word[rows]),
                spearman(depths, task.depths(rows)),
            ]
        )
        parents += list(spanning_parents(distances[0], task.is_word[rows]))
    by_distance, root, by_depth = np.concatenate(measures, axis=1)
    dev_scores = (dev[:, 0] / np.maximum(dev[:, 1], 1)).tolist()
    return TreeFit(
        dev_scores, list(np.concatenate(attached, axis=2)), by_distance, root, by_depth, parents, probes
    )


def uuas(resampler: Resampler, found: np.ndarray, edges: np.ndarray) -> Statistic:
    return resampler.statistic(ratio(resampler.totals(found), resampler.totals(edges)), bounds=FRACTION)


def scored(fit: TreeFit, resampler: Resampler) -> Scored:
    real, *controls = (uuas(resampler, *labelling) for labelling in fit.attachments)
    dev_control = float(np.mean(fit.dev_scores[1:])) if controls else 0.0
    return Scored(real, across_seeds(controls) if controls else None, fit.dev_scores[0], dev_control)


def further_measures(fit: TreeFit, resampler: Resampler) -> dict[str, Estimate | None]:
    """DSpr and NSpr are averaged within each length from 5 to 50, then equally over those lengths."""
    lengths = np.array([len(parents) for parents in fit.parents])
    counted = np.isin(lengths, _SPEARMAN_LENGTHS)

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


def tree_geometry(parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Distances and depths, from each word's parent (-1 for the root)."""
    sentences, words = np.meshgrid(*map(np.arange, parents.shape), indexing="ij")
    above = np.zeros((*parents.shape, parents.shape[1]), dtype=np.float32)  # each word, and its ancestors
    current = words
    while (climbing := current >= 0).any():
        above[sentences[climbing], words[climbing], current[climbing]] = 1
        current = np.where(climbing, parents[sentences, current], -1)
    heights = above.sum(2)
    return heights[:, :, None] + heights[:, None, :] - 2 * above @ above.transpose(0, 2, 1), heights - 1


def spanning_parents(distances: np.ndarray, included: np.ndarray) -> np.ndarray:
    """Prim's minimum spanning tree over the included words: each one's parent, or -1."""
    sentences = np.arange(len(distances))
    parents = np.full(included.shape, -1)
    nearest = np.full(included.shape, np.inf)
    waiting, latest = included.copy(), included.argmax(1)
    for _ in range(included.shape[1] - 1):
        waiting[sentences, latest] = False
        reach = distances[sentences, latest]
        closer = waiting & (reach < nearest)
        nearest, parents = np.where(closer, reach, nearest), np.where(closer, latest[:, None], parents)
        latest = np.where(waiting, nearest, np.inf).argmin(1)
    return parents


def control_points(keys: np.ndarray, seed: int) -> np.ndarray:
    """[rows, 3]: a random point for each word type."""
    axes = range(_CONTROL_DIMENSIONS * seed, _CONTROL_DIMENSIONS * (seed + 1))
    return np.stack([key_draws(keys, axis) for axis in axes], axis=1)


def control_distances(points: np.ndarray) -> np.ndarray:
    """Distances in the minimum spanning tree of each sentence's points, which its word types alone decide."""
    gaps = np.linalg.norm(points[:, :, None] - points[:, None, :], axis=3)
    return tree_geometry(spanning_parents(gaps, np.ones(points.shape[:2], dtype=bool)))[0]


def _attachment(
    predicted: np.ndarray, gold: np.ndarray, included: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Undirected gold edges found, and their number. Punctuation is left out of both trees."""
    found, truth = spanning_parents(predicted, included), spanning_parents(gold, included)
    reverse = np.take_along_axis(found, np.maximum(truth, 0), axis=1) == np.arange(truth.shape[1])
    return ((truth >= 0) & ((found == truth) | reverse)).sum(1), (truth >= 0).sum(1)


def root_found(predicted_depths: np.ndarray, depths: np.ndarray, included: np.ndarray) -> np.ndarray:
    """Whether the shallowest word that is not punctuation is the root."""
    return np.where(included, predicted_depths, np.inf).argmin(1) == depths.argmin(1)


def spearman(predicted: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """Along the last axis; 0 where either side is constant."""
    from scipy import stats  # slow to import, and a sweep never needs it

    x, y = (stats.rankdata(values, axis=-1) - (values.shape[-1] + 1) / 2 for values in (predicted, gold))
    return np.nan_to_num(ratio((x * y).sum(-1), np.sqrt((x * x).sum(-1) * (y * y).sum(-1))))


def edges_of(parents: np.ndarray) -> list[tuple[int, int]]:
    """One sentence's tree as (left, right) pairs."""
    return sorted(
        (min(word, parent), max(word, parent)) for word, parent in enumerate(parents.tolist()) if parent >= 0
    )
