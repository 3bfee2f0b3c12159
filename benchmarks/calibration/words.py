"""Words with keys: states that hold only what a tokenizer knows, and states that hold more."""

from functools import partial

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import layerprobe as lp
from benchmarks.calibration.language import (
    DOCUMENT,
    TAGS,
    Language,
    arbitrary_language,
    stems,
    suffixing_language,
)
from benchmarks.calibration.sampling import noise, split_of, zipf
from benchmarks.calibration.world import CONTEXTUAL, DECODABLE, SELECTIVE, Study, World, read_study

WIDTH = 32
SPLIT = split_of(60, 15, 30).repeat(DOCUMENT)
DOCUMENTS = len(SPLIT) // DOCUMENT

_FRESH_DOCUMENTS, _FRESH_CONTROLS, _ROWS_FOR_A_CONTROL = 1000, 20, 4000


def _sweep(language: Language, words: np.ndarray, labels: np.ndarray, layers: list, seed: int) -> lp.Run:
    columns = {"keys": language.spellings[words], "groups": np.arange(len(words)) // DOCUMENT, "split": SPLIT}
    return lp.sweep_arrays(dict(enumerate(layers)), labels, **columns, seed=seed)


def _accuracy(run: lp.Run, states: np.ndarray, tags: np.ndarray) -> float:
    probe = run.probe()
    return np.mean(np.array(probe.classes, dtype=int)[probe(states).argmax(1)] == tags)


def _word_vectors(language: Language, tables: list[np.ndarray], source, seed: int) -> Study:
    """Each layer is a table [types, width], looked up by the word alone."""
    words, tags = language.documents(source, DOCUMENTS)
    run = _sweep(language, words, tags, [table[words] for table in tables], seed)
    new_words, new_tags = language.documents(source, _FRESH_DOCUMENTS)
    return read_study(run, {"score": _accuracy(run, tables[run.result.verdict.layer][new_words], new_tags)})


def identity(seed: int) -> Study:
    source = np.random.default_rng(seed)
    return _word_vectors(arbitrary_language(source, 400), [noise(source, 400, WIDTH)], source, seed)


def identity_and_numbers(seed: int) -> Study:
    source = np.random.default_rng(seed)
    language = arbitrary_language(source, 400)
    words, _ = language.documents(source, DOCUMENTS)
    values = source.standard_normal(400)[words] + 0.5 * source.standard_normal(len(words))
    return read_study(_sweep(language, words, values, [noise(source, 400, WIDTH)[words]], seed))


def letter_ngrams(seed: int) -> Study:
    source = np.random.default_rng(seed)
    language = suffixing_language(source, 800)
    ngrams = CountVectorizer(analyzer="char_wb", ngram_range=(2, 4)).fit_transform(language.spellings)
    return _word_vectors(language, [ngrams @ noise(source, ngrams.shape[1], 2 * WIDTH)], source, seed)


def frequency(seed: int) -> Study:
    """Common words have other tags than rare ones, as function words do.

    The states know each word's count in these very rows, and no more, so new rows could not give a true score.
    """
    source, types = np.random.default_rng(seed), 800
    rarity = np.cumsum(zipf(types, 5)) + source.normal(0, 0.1, types)
    language = Language(stems(source, types), np.clip(TAGS * rarity, 0, TAGS - 1).astype(int))
    words, tags = language.documents(source, DOCUMENTS)
    log_counts = np.log(np.bincount(words)[words])
    states = noise(source, types, WIDTH)[words] + log_counts[:, None] * noise(source, 1, WIDTH)
    return read_study(_sweep(language, words, tags, [states], seed))


def relu_of_embeddings(seed: int) -> Study:
    """The tag is a curved function of a word's embedding, so layer 1 reads it better, even on new words."""
    source, types, rank = np.random.default_rng(seed), 400, 4
    meanings = noise(source, types, rank)
    tags = 2 * (meanings[:, 0] * meanings[:, 1] > 0) + (meanings[:, 2] > 0)
    embeddings = meanings @ noise(source, rank, 2 * WIDTH)
    return _word_vectors(Language(stems(source, types), tags), [embeddings, embeddings.clip(0)], source, seed)


def position_removed(seed: int) -> Study:
    source = np.random.default_rng(seed)
    language = arbitrary_language(source, 150)
    words, tags = language.documents(source, DOCUMENTS)
    vectors = noise(source, 150, WIDTH)[words]
    positions = 2 * noise(source, DOCUMENT, WIDTH)[np.arange(len(words)) % DOCUMENT]
    return read_study(_sweep(language, words, tags, [vectors + positions, vectors], seed))


def few_types(signal: float, seed: int) -> Study:
    """The states are wider than the vocabulary, so a probe can memorise any control.

    With a signal, every held-out type is classed rightly: for 20 types, a chance of under one in a million.
    """
    source = np.random.default_rng(seed)
    types = source.choice([20, 40, 80, 150])
    tags, width = source.permutation(types) % 3, types + 10
    vectors = noise(source, types, width) + 2 * signal * noise(source, 3, width)[tags]
    words = source.integers(types, size=max(700, 10 * types))
    columns = {"keys": stems(source, types)[words], "groups": np.arange(len(words)) // 5}
    return read_study(lp.sweep_arrays({0: vectors[words]}, tags[words], **columns, folds=1, seed=seed))


def context(seed: int) -> Study:
    """Layer 1 adds each token's own tag, under noise that differs between documents.

    Some 65 test tokens depart from their word's usual tag, and each departure moves the state by two deviations.
    """
    source = np.random.default_rng(seed)
    language = arbitrary_language(source, 400)
    vectors, signals = noise(source, 400, WIDTH), 0.4 * noise(source, TAGS, WIDTH)

    def draw(documents: int) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        words, tags = language.documents(source, documents)
        difficulty = source.uniform(0.3, 1.5, (documents, 1)).repeat(DOCUMENT, axis=0)
        blurred_tags = signals[tags] + difficulty * noise(source, len(words), WIDTH)
        return words, tags, [vectors[words], vectors[words] + blurred_tags]

    words, tags, layers = draw(DOCUMENTS)
    run = _sweep(language, words, tags, layers, seed)
    new_words, new_tags, new_layers = draw(_FRESH_DOCUMENTS)
    layer, train = run.result.verdict.layer, SPLIT == "train"
    score = _accuracy(run, new_layers[layer], new_tags)

    # The true control: scikit-learn's probe under the run's penalty, over many other tables of control labels.
    scale = StandardScaler().fit(layers[layer][train]).transform
    states, new_states = scale(layers[layer][train]), scale(new_layers[layer])
    probe, controls = LogisticRegression(C=1 / (run.result.method.l2 * train.sum()), tol=1e-3), []
    for table in source.choice(tags[train], (_FRESH_CONTROLS, len(vectors))):
        rows = source.integers(len(new_words), size=_ROWS_FOR_A_CONTROL)
        predicted = probe.fit(states, table[words[train]]).predict(new_states[rows])
        controls.append(np.mean(predicted == table[new_words[rows]]))
    control = np.mean(controls)
    return read_study(run, {"score": score, "control": control, "selectivity": score - control})


WORLDS = (
    World("context", "Layer 1 holds each token's own tag", context, clear=(SELECTIVE, CONTEXTUAL)),
    World("identity", "A random vector for each word", identity, false=(SELECTIVE,)),
    World("identity-numbers", "The same, probed for a number", identity_and_numbers, false=(SELECTIVE,)),
    World(
        "letter-ngrams",
        "Random vectors of letter n-grams, where suffixes give the tag away",
        letter_ngrams,
        false=(SELECTIVE,),
        clear=(DECODABLE,),
    ),
    World(
        "frequency",
        "Identity and a frequency direction, where tags go with frequency",
        frequency,
        false=(SELECTIVE,),
        clear=(DECODABLE,),
    ),
    World(
        "relu-of-embeddings",
        "Layer 1 is a ReLU of low-rank embeddings that hold the tag",
        relu_of_embeddings,
        false=(CONTEXTUAL,),
        clear=(SELECTIVE,),
    ),
    World(
        "position-removed",
        "Layer 0 is identity and position, and layer 1 identity alone",
        position_removed,
        false=(SELECTIVE, CONTEXTUAL),
    ),
    World(
        "few-types-null",
        "Identity alone, over 20 to 150 word types",
        partial(few_types, 0),
        (SELECTIVE,),
        (DECODABLE,),
    ),
    World("few-types", "A perfect encoding over as few", partial(few_types, 1), clear=(SELECTIVE,)),
)
