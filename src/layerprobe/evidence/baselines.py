"""What can be scored without the model."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from layerprobe.data.targets.targets import Targets
from layerprobe.evidence.fitting import dev_scores
from layerprobe.evidence.task import Task
from layerprobe.probes.design import ArrayFeatures, Features, JoinedFeatures
from layerprobe.seeds import generator

_INVERSE_PENALTIES = (0.3, 3.0, 30.0)
_UNSPACED_SCRIPTS = r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"


@dataclass(frozen=True, repr=False)
class Guesses:
    """Predictions as in `Predictions.predicted`, for the task alone or for every head."""

    dev: np.ndarray
    test: np.ndarray

    @classmethod
    def from_all_rows(cls, task: Task, predicted: np.ndarray) -> "Guesses":
        return cls(predicted[:, task.dev], predicted[:, task.test])


def simple_baselines(targets: Targets, task: Task) -> dict[str, Guesses]:
    """Every baseline that applies and needs no probe."""
    constant = np.repeat(task.majority[:, None], task.heads.shape[1], axis=1)
    found = {"mean" if task.is_regression else "majority": Guesses.from_all_rows(task, constant)}
    if targets.keys is not None:
        found["lookup"] = Guesses.from_all_rows(task, _lookup(targets.keys, task, constant))
    if targets.unit in ("sentence", "text_pair"):
        passages = np.array([None, *targets.passages], dtype=object)[1:][
            targets.span_owners()[targets.spans, 0]
        ]
        texts = [[passage.text for passage in column] for column in passages.T]
        found["bag_of_words"] = _best_on_dev(_bag_of_words(texts, task), task)
        found["length"] = _best_on_dev(_lengths(texts, task), task)
        conversations = passages[:, 0]
        if any(len(passage.messages) > 1 for passage in conversations):
            whole = ["\n".join(m.content for m in p.messages) for p in conversations]
            rest = [
                "\n".join(m.content for i, m in enumerate(p.messages) if i != p.turn) for p in conversations
            ]
            found["bag_of_words_conversation"] = _best_on_dev(_bag_of_words([whole], task), task)
            found["bag_of_words_prompt"] = _best_on_dev(_bag_of_words([rest], task), task)
    return found


def random_vectors(targets: Targets, width: int, seed: int) -> Features:
    """A layer that knows only which word (or other key) each row is."""
    columns: list = [targets.keys]
    if targets.unit == "pair":  # a real layer sees two words, not one unit
        words = np.array(
            [p.text[start:end] for p in targets.passages for start, end in p.spans], dtype=object
        )
        columns = list(words[targets.spans].T)
    parts = []
    for keys in columns:
        numbers: dict[str, int] = {}
        lookup = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        table = np.empty((len(numbers), width // len(columns)), dtype=np.float32)
        for key, number in numbers.items():
            generator(seed, "vector", str(key)).standard_normal(dtype=np.float32, out=table[number])
        parts.append(ArrayFeatures(table, lookup))
    return parts[0] if len(parts) == 1 else JoinedFeatures(tuple(parts))


def _lookup(keys: np.ndarray, task: Task, fallback: np.ndarray) -> np.ndarray:
    """Each key's commonest training label, or its mean value. On a control, this is its ceiling."""
    numbers: dict[str, int] = {}
    key = np.array([numbers.setdefault(name, len(numbers)) for name in keys])
    counts = np.bincount(key[task.train], minlength=len(numbers))
    predicted = fallback.copy()
    seen = counts[key] > 0
    for head, gold in enumerate(task.heads[:, task.train]):
        if task.is_regression:
            table = np.zeros((len(numbers), gold.shape[1]))
            np.add.at(table, key[task.train], gold / counts[key[task.train], None])
        else:  # a tie goes to the commoner class
            frequency = np.bincount(gold)[gold] / len(gold)
            votes = 1 / frequency if task.balance else 1 + frequency / len(gold)
            table = sparse.csr_array((votes, (key[task.train], gold)), (len(numbers), gold.max() + 1)).argmax(
                axis=1
            )
        predicted[head, seen] = table[key[seen]]
    return predicted


def _bag_of_words(columns: Sequence[list[str]], task: Task) -> sparse.csr_array:
    from sklearn.feature_extraction.text import TfidfVectorizer  # a second to import, and word tasks skip it

    # Punctuation counts, since a question mark is the classic shortcut.
    pattern = rf"{_UNSPACED_SCRIPTS}|(?:(?!{_UNSPACED_SCRIPTS})\w)+|[^\w\s]"
    # The extra document keeps the vocabulary from being empty.
    training = [texts[row] for texts in columns for row in task.train] + ["."]
    tfidf = TfidfVectorizer(token_pattern=pattern).fit(training)
    bags = [sparse.csr_array(tfidf.transform(texts)) for texts in columns]
    if len(bags) == 1:
        return bags[0]
    shared = bags[0] * bags[1]
    return sparse.hstack(
        [shared, abs(bags[0] - bags[1]), sparse.csr_array(shared.sum(1)[:, None])], format="csr"
    )


def _lengths(columns: Sequence[list[str]], task: Task) -> np.ndarray:
    """Counts of words and characters, each also in bins so that the relation need not be a line."""
    counts = np.array([[(len(text.split()), len(text)) for text in texts] for texts in columns], dtype=float)
    counts = np.log1p(np.hstack([*counts, *([abs(counts[0] - counts[1])] if len(counts) == 2 else [])]))
    train = counts[task.train]
    steps = counts[:, :, None] > np.quantile(train, np.linspace(0.05, 0.95, 19), axis=0).T
    return np.hstack([(counts - train.mean(0)) / (train.std(0) + 1e-6), steps.reshape(len(counts), -1)])


def _best_on_dev(features: np.ndarray | sparse.csr_array, task: Task) -> Guesses:
    from sklearn.linear_model import LogisticRegression, Ridge

    candidates = []
    for inverse in _INVERSE_PENALTIES:
        weighting = "balanced" if task.balance else None
        model = (
            Ridge(1 / inverse)
            if task.is_regression
            else LogisticRegression(C=inverse, class_weight=weighting)
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            model.set_params(max_iter=2000).fit(features[task.train], task.heads[0, task.train])
        predicted = model.predict(features).reshape(task.heads[:1].shape)
        candidates.append(Guesses.from_all_rows(task, predicted))
    return max(candidates, key=lambda guesses: dev_scores(task, guesses.dev)[0])
