"""What can be scored without the model."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from layerprobe.data.targets.columns import numbered
from layerprobe.data.targets.targets import Targets
from layerprobe.data.words import UNSPACED
from layerprobe.evidence.measures import Answers
from layerprobe.evidence.predictions import Predictions
from layerprobe.evidence.task import Task
from layerprobe.media.decoders import raw_features
from layerprobe.passage import Passage
from layerprobe.probes.design import ArrayFeatures, Features, JoinedFeatures
from layerprobe.results.provenance import MEDIA
from layerprobe.seeds import generator

_INVERSE_PENALTIES = (0.3, 3.0, 30.0)


def answers_from(task: Task, predicted: np.ndarray) -> Answers:
    """`predicted` covers every row, under the real labelling alone or under all of them."""
    return Answers(task, Predictions(predicted[:, task.fold.dev]), Predictions(predicted[:, task.fold.test]))


def simple_baselines(targets: Targets, task: Task) -> dict[str, Answers]:
    """Every baseline that applies and needs no probe, the trivial one first."""
    constant = np.repeat(task.majority[:, None], len(targets), axis=1)
    found = {"mean" if task.is_regression else "majority": answers_from(task, constant)}
    if task.keys is not None:
        found["lookup"] = answers_from(task, _lookup(task.keys, task, constant))
    if targets.unit in ("sentence", "text_pair"):
        owners = targets.span_owners()[targets.spans, 0]
        columns = [[targets.passages[owner] for owner in column] for column in owners.T]
        texts = [[passage.text for passage in column] for column in columns]
        found["bag_of_words"] = _best_on_dev(_bag_of_words(texts, task), task)
        found["length"] = _best_on_dev(_lengths(texts, task), task)
        found |= _conversation_baselines(columns[0], task)
    if targets.unit in MEDIA:
        found |= _file_baselines(targets, task)
    return found


def random_vectors(targets: Targets, width: int, seed: int, offset: int = 0) -> Features:
    """A layer that knows only which word (or other key) each row is."""
    columns = [np.asarray(targets.keys_at(offset))]
    if targets.unit == "pair":  # a real layer sees two words, not one unit
        columns = list(targets.span_texts()[targets.spans].T)
    parts = []
    for keys in columns:
        distinct = dict.fromkeys(keys)
        table = np.empty((len(distinct), width // len(columns)), dtype=np.float32)
        for vector, key in zip(table, distinct, strict=True):
            generator(seed, "vector", str(key)).standard_normal(dtype=np.float32, out=vector)
        parts.append(ArrayFeatures(table, numbered(keys)))
    return parts[0] if len(parts) == 1 else JoinedFeatures(tuple(parts))


def _conversation_baselines(passages: Sequence[Passage], task: Task) -> dict[str, Answers]:
    if all(len(passage.messages) <= 1 for passage in passages):
        return {}
    whole = ["\n".join(message.whole_text for message in passage.messages) for passage in passages]
    rest = [
        "\n".join(message.whole_text for turn, message in enumerate(passage.messages) if turn != passage.turn)
        for passage in passages
    ]
    return {
        "bag_of_words_conversation": _best_on_dev(_bag_of_words([whole], task), task),
        "bag_of_words_prompt": _best_on_dev(_bag_of_words([rest], task), task),
    }


def _file_baselines(targets: Targets, task: Task) -> dict[str, Answers]:
    files = [file for span in targets.spans[:, 0] if (file := targets.passages[span].file)]
    raw = _best_on_dev(_of_unit_length(raw_features(files), task), task)
    if targets.unit == "image":
        return {"pixels": raw}
    seconds = np.array([[file.seconds] for file in files])
    return {"log_mel": raw, "duration": _best_on_dev(_with_bins(np.log(seconds), task), task)}


def _of_unit_length(features: np.ndarray, task: Task) -> np.ndarray:
    """Standardised, and then about as long as a bag of words, which the penalties were chosen for."""
    train = features[task.fold.train]
    spread = train.std(0)
    # A pixel that hardly varies in train would otherwise outweigh all the others wherever it does.
    return (features - train.mean(0)) / ((spread + 0.1 * spread.mean() + 1e-6) * len(spread) ** 0.5)


def _lookup(keys: np.ndarray, task: Task, fallback: np.ndarray) -> np.ndarray:
    """Each key's commonest training label, or its mean value. On a control, this is its ceiling."""
    key = numbered(keys)
    counts = np.bincount(key[task.fold.train], minlength=key.max() + 1)
    predicted = fallback.copy()
    seen = counts[key] > 0
    for labelling, gold in enumerate(task.labellings[:, task.fold.train]):
        if task.is_regression:
            table = np.zeros((len(counts), gold.shape[1]))
            np.add.at(table, key[task.fold.train], gold / counts[key[task.fold.train], None])
        else:  # a tie goes to the commoner class
            frequency = np.bincount(gold)[gold] / len(gold)
            votes = 1 / frequency if task.balance else 1 + frequency / len(gold)
            table = sparse.csr_array(
                (votes, (key[task.fold.train], gold)), (len(counts), gold.max() + 1)
            ).argmax(axis=1)
        predicted[labelling, seen] = table[key[seen]]
    return predicted


def _bag_of_words(columns: Sequence[list[str]], task: Task) -> sparse.csr_array:
    from sklearn.feature_extraction.text import TfidfVectorizer  # a second to import, and word tasks skip it

    # Punctuation counts, since a question mark is the classic shortcut.
    pattern = rf"[{UNSPACED}]|[^\W{UNSPACED}]+|[^\w\s]"
    # The extra document keeps the vocabulary from being empty.
    training = [texts[row] for texts in columns for row in task.fold.train] + ["."]
    tfidf = TfidfVectorizer(token_pattern=pattern).fit(training)
    bags = [sparse.csr_array(tfidf.transform(texts)) for texts in columns]
    if len(bags) == 1:
        return bags[0]
    shared = bags[0] * bags[1]
    return sparse.hstack(
        [shared, abs(bags[0] - bags[1]), sparse.csr_array(shared.sum(1)[:, None])], format="csr"
    )


def _lengths(columns: Sequence[list[str]], task: Task) -> np.ndarray:
    """Counts of words and characters."""
    counts = np.array([[(len(text.split()), len(text)) for text in texts] for texts in columns], dtype=float)
    counts = np.log1p(np.hstack([*counts, *([abs(counts[0] - counts[1])] if len(counts) == 2 else [])]))
    return _with_bins(counts, task)


def _with_bins(counts: np.ndarray, task: Task) -> np.ndarray:
    """Each column standardised, and also in bins so that the relation need not be a line."""
    train = counts[task.fold.train]
    steps = counts[:, :, None] > np.quantile(train, np.linspace(0.05, 0.95, 19), axis=0).T
    return np.hstack([(counts - train.mean(0)) / (train.std(0) + 1e-6), steps.reshape(len(counts), -1)])


def _best_on_dev(features: np.ndarray | sparse.csr_array, task: Task) -> Answers:
    fit = _fit_values if task.is_regression else _fit_classes
    candidates = [answers_from(task, fit(features, task, inverse)[None]) for inverse in _INVERSE_PENALTIES]
    return max(candidates, key=lambda answers: answers.dev_scores[0])


def _fit_classes(features: np.ndarray | sparse.csr_array, task: Task, inverse_penalty: float) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression

    gold = task.gold[task.fold.train]
    if len(np.unique(gold)) == 1:  # a fold may have lost a rare class to dev and test
        return np.full(len(task.gold), gold[0])
    model = LogisticRegression(
        C=inverse_penalty, class_weight="balanced" if task.balance else None, max_iter=2000
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")
        return model.fit(features[task.fold.train], gold).predict(features)


def _fit_values(features: np.ndarray | sparse.csr_array, task: Task, inverse_penalty: float) -> np.ndarray:
    from sklearn.linear_model import Ridge

    model = Ridge(1 / inverse_penalty, max_iter=2000).fit(
        features[task.fold.train], task.gold[task.fold.train]
    )
    return model.predict(features).reshape(task.gold.shape)
