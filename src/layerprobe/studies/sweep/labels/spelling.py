"""The baseline that knows all that a tokenizer does: a word's identity, pieces, letters and frequency."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from layerprobe.data.targets.columns import numbered
from layerprobe.evidence.measures import Answers
from layerprobe.evidence.task import Task
from layerprobe.studies.sweep.labels.baselines import answers_from

Pieces = Mapping[str, Sequence[int]]
"""Each word's token ids."""

_LONGEST_AFFIX = 4
_LONGEST_SPELLING = 40  # of a longer key, only the two ends are read
_MOST_WEIGHTS = 200_000
_LEAST_FEATURES = 300
# How many rows of a word's own it takes to outweigh its spelling. Dev chooses.
_TRUSTS = (0.5, 2.0, 8.0, 1e6)


class Spelling:
    """A regression from spelling over word types, corrected by each word's own training labels."""

    def __init__(self, keys: np.ndarray, pieces: Pieces, outputs: int) -> None:
        self._types = numbered(keys)
        counts = np.bincount(self._types)
        described = [
            _clues(str(word), pieces.get(word, ()), count)
            for word, count in zip(dict.fromkeys(keys), counts.tolist(), strict=True)
        ]
        clues = _clue_matrix(described, max(_LEAST_FEATURES, _MOST_WEIGHTS // max(1, outputs)))
        frequency = np.log(counts) - np.log(counts).mean()
        self._features = sparse.hstack([clues, sparse.csr_array(frequency[:, None])], format="csr")

    def answers(self, task: Task) -> Answers:
        """For the real labelling alone."""
        types, gold = self._types[task.fold.train], task.gold[task.fold.train]
        counts = np.bincount(types, minlength=self._features.shape[0])[:, None]
        if task.is_regression:
            totals = np.zeros((len(counts), gold.shape[1]))
            np.add.at(totals, types, gold)
            expected = self._expected_values(totals, counts)
        else:
            shape = (len(counts), task.trained_classes)
            totals = sparse.coo_array((np.ones(len(gold)), (types, gold)), shape).toarray()
            expected = self._expected_shares(totals, counts)
        candidates = []
        for trust in _TRUSTS:
            table = (totals + trust * expected) / (counts + trust)
            if not task.is_regression:
                table = (table / np.maximum(totals.sum(0), 1) if task.balance else table).argmax(1)
            candidates.append(answers_from(task, table[self._types][None]))
        return max(candidates, key=lambda answers: answers.dev_scores[0])

    def _expected_shares(self, totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """[types, classes]. Every type weighs the same, since the words that need this guess are the rare ones."""
        from sklearn.linear_model import LogisticRegression  # slow to import

        types, labels = totals.nonzero()
        expected = np.zeros_like(totals)
        if len(set(labels)) == 1:
            expected[:, labels[0]] = 1
            return expected
        # Its dense products are of single vectors, which threads only slow down.
        with warnings.catch_warnings(), threadpool_limits(1, "blas"):
            warnings.filterwarnings("ignore", "The number of unique classes")
            model = LogisticRegression(solver="newton-cg", tol=1e-3, max_iter=300)
            model.fit(
                self._features[types], labels, sample_weight=(totals / np.maximum(counts, 1))[types, labels]
            )
        expected[:, model.classes_] = model.predict_proba(self._features)
        return expected

    def _expected_values(self, totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
        from sklearn.linear_model import Ridge

        seen = np.flatnonzero(counts)
        means = totals[seen] / counts[seen]
        centre, spread = means.mean(0), np.where(means.std(0) > 0, means.std(0), 1)
        model = Ridge(alpha=3.0).fit(self._features[seen], (means - centre) / spread)
        return model.predict(self._features).reshape(totals.shape) * spread + centre


def _clues(word: str, pieces: Sequence[int], count: int) -> list[str]:
    if len(word) > _LONGEST_SPELLING:
        word = word[: _LONGEST_SPELLING // 2] + word[-_LONGEST_SPELLING // 2 :]
    lower = word.lower()
    clues = [f"word {lower}", f"count {count.bit_length()}", f"length {len(word)}"]
    clues += [f"shape {word.istitle()} {word.isupper()} {word.isalpha()} {any(map(str.isdigit, word))}"]
    for length in range(1, _LONGEST_AFFIX + 1):
        clues += [f"starts {lower[:length]}", f"ends {lower[-length:]}"]
    clues += [f"holds {lower[start : start + 3]}" for start in range(len(lower) - 2)]
    if pieces:
        clues += [f"first {pieces[0]}", f"last {pieces[-1]}", f"pieces {len(pieces)}"]
        clues += [f"piece {piece}" for piece in pieces]
    return list(dict.fromkeys(clues))


def _clue_matrix(described: Sequence[list[str]], most: int) -> sparse.csr_array:
    """[types, clues] for the commonest clues that several types share."""
    commonest = Counter(clue for clues in described for clue in clues).most_common(most)
    columns = {clue: column for column, (clue, count) in enumerate(commonest) if count > 1}
    cells = [(row, columns[clue]) for row, clues in enumerate(described) for clue in clues if clue in columns]
    places = np.array(cells, dtype=np.int32).reshape(-1, 2).T
    return sparse.csr_array((np.ones(len(cells)), tuple(places)), (len(described), len(columns)))
