"""The structural probe's task: real and control trees, and scoring guesses at them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layerprobe.data.splits.folds import Fold
from layerprobe.evidence import trees
from layerprobe.evidence.bootstrap import FRACTION, Resampler, Statistic, across_seeds, ratio
from layerprobe.evidence.comparisons import Scored, estimate
from layerprobe.probes.probe import AffineProbe
from layerprobe.results.record import Estimate

_WORDS_AT_ONCE = 8192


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
            return trees.tree_geometry(self.parents[rows])[0]
        return trees.control_distances(self.control_points[labelling - 1][rows])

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
                trees.attachment(d, task.distances(labelling, rows), task.is_word[rows])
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
                trees.spearman(distances[0], task.distances(0, rows)).mean(1),
                trees.root_found(depths, task.depths(rows), task.is_word[rows]),
                trees.spearman(depths, task.depths(rows)),
            ]
        )
        parents += list(trees.spanning_parents(distances[0], task.is_word[rows]))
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
