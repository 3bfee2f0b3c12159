"""Tiny networks on texts, images and clips, for the confounds that a sweep tests unasked."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from scipy.special import expit
from scipy.stats import zscore

import layerprobe as lp
from benchmarks.calibration.language import arbitrary_language
from benchmarks.calibration.sampling import split_of, zipf
from benchmarks.calibration.world import BEYOND, DECODABLE, SELECTIVE, Study, World, read_study, with_signal

SPLIT = split_of(600, 100, 400)
FILES = split_of(150, 30, 120)
_TYPES = 100
_WEIGHT = 1.5  # of a standardised cause, in the label's log odds


class Speaker:
    """An untrained GPT-2 and its words, which are of two kinds.

    One feature of its block is a word's kind times the parity of its place, which no bag of words can know.
    """

    def __init__(self, source, seed: int) -> None:
        from tests import tiny  # imports transformers, which the worlds of arrays do without

        self.source = source
        self.pair = network, tokenizer = tiny.model(
            "gpt2", seed=seed, num_hidden_layers=1, hidden_size=48, initializer_range=0.02
        )
        whole = sorted(piece for piece in tokenizer.get_vocab() if piece[0] == "Ġ" and piece[1:].isalpha())
        self.pieces, self.kinds = source.choice(whole, _TYPES, replace=False), np.arange(_TYPES) % 2 * 2 - 1
        with torch.no_grad():
            ids = tokenizer.convert_tokens_to_ids(self.pieces.tolist())
            network.wte.weight *= 5
            network.h[0].attn.c_proj.weight *= 15  # so that the last token holds the others too
            network.wte.weight[ids, 0] = 0.5 * torch.tensor(self.kinds)
            network.wpe.weight[:, 1] = torch.arange(len(network.wpe.weight)) % 2 - 0.5
        network.h[0].mlp.register_forward_hook(_add_product)

    def texts(self, count: int) -> list[np.ndarray]:
        return [self.source.choice(_TYPES, n, p=zipf(_TYPES, 10)) for n in self.source.integers(4, 13, count)]

    def written(self, words: np.ndarray) -> str:
        return "So" + "".join(self.pieces[words]).replace("Ġ", " ")

    def order(self, texts: list[np.ndarray]) -> np.ndarray:
        return np.array([np.mean(self.kinds[words] * (-1) ** np.arange(len(words))) for words in texts])


def _add_product(module, inputs: tuple, output: torch.Tensor) -> torch.Tensor:
    product = inputs[0][..., :1] * inputs[0][..., 1:2]
    return output + 0.1 * product * (torch.arange(output.shape[-1]) == 2)


def _drawn(source, *causes: np.ndarray) -> list[str]:
    """A label that each cause makes likelier."""
    odds = _WEIGHT * sum(map(zscore, causes))
    return np.where(source.random(len(odds)) < expit(odds), "yes", "no").tolist()


def _sweep(model, data, seed: int, **options) -> Study:
    return read_study(lp.sweep(model, data, label="label", layers=[1], untrained=False, seed=seed, **options))


def bag_of_words(speaker: Speaker, texts: list[np.ndarray]) -> np.ndarray:
    weights = speaker.source.standard_normal(_TYPES)
    return np.array([weights[words].mean() for words in texts])


def length(speaker: Speaker, texts: list[np.ndarray]) -> np.ndarray:
    return np.abs(np.array(list(map(len, texts))) - 7)


def last_word(speaker: Speaker, texts: list[np.ndarray]) -> np.ndarray:
    return speaker.source.standard_normal(_TYPES)[[words[-1] for words in texts]]


def sentences(cause: Callable, pool: str, seed: int, folds: int | None = None) -> Study:
    source = np.random.default_rng(seed)
    speaker = Speaker(source, seed)
    texts = speaker.texts(600 if folds else len(SPLIT))
    cheap = cause(speaker, texts)
    columns = {"text": list(map(speaker.written, texts))} | ({} if folds else {"split": SPLIT.tolist()})

    def study(*causes: np.ndarray) -> Study:
        return _sweep(
            speaker.pair, columns | {"label": _drawn(source, *causes)}, seed, pool=pool, folds=folds
        )

    return with_signal(study(cheap), study(cheap, speaker.order(texts))) if pool == "mean" else study(cheap)


def topics(seed: int) -> Study:
    source = np.random.default_rng(seed)
    speaker = Speaker(source, seed)
    texts = speaker.texts(len(SPLIT))
    logits = zscore(np.column_stack([bag_of_words(speaker, texts) for _ in range(6)]))
    columns = {"text": list(map(speaker.written, texts)), "split": SPLIT.tolist()}

    def study(logits: np.ndarray) -> Study:
        labels = (_WEIGHT * logits + source.gumbel(size=logits.shape)).argmax(1)
        return _sweep(speaker.pair, columns | {"label": [f"topic {label}" for label in labels]}, seed)

    return with_signal(study(logits), study(logits + np.outer(zscore(speaker.order(texts)), [1, -1] * 3) / 2))


def pairs(seed: int) -> Study:
    """The second text keeps some of the first one's words, and the label goes with how many."""
    source = np.random.default_rng(seed)
    speaker = Speaker(source, seed)
    firsts, shares = speaker.texts(len(SPLIT)), source.uniform(0, 0.9, len(SPLIT))
    seconds = [
        source.permutation(np.where(source.random(len(w)) < share, w, source.integers(_TYPES, size=len(w))))
        for w, share in zip(firsts, shares, strict=True)
    ]
    overlap = np.array([np.isin(a, b).mean() for a, b in zip(firsts, seconds, strict=True)])
    columns = {"a": list(map(speaker.written, firsts)), "b": list(map(speaker.written, seconds))}

    def study(*causes: np.ndarray) -> Study:
        labelled = columns | {"split": SPLIT.tolist(), "label": _drawn(source, *causes)}
        return _sweep(speaker.pair, labelled, seed, text="a,b")

    return with_signal(study(overlap), study(overlap, np.abs(speaker.order(firsts) - speaker.order(seconds))))


def placed_words(seed: int) -> Study:
    """A word's tag is its usual one, or else says whether it comes early. The embeddings hold both."""
    from tests import tiny

    source, split = np.random.default_rng(seed), split_of(200, 40, 100)
    language = arbitrary_language(source, 400)
    words, tags = (column.reshape(-1, 10) for column in language.documents(source, len(split) // 2))
    tags = np.where(source.random(tags.shape) < 0.7, np.arange(10) < 5, tags)
    rows = [
        {"words": language.spellings[sentence].tolist(), "tags": [f"tag{tag}" for tag in own], "split": side}
        for sentence, own, side in zip(words, tags, split.tolist(), strict=True)
    ]
    pair = tiny.model("gpt2", seed=seed, num_hidden_layers=1, hidden_size=16)
    with torch.no_grad():
        pair[0].wpe.weight[:, 0] = torch.arange(len(pair[0].wpe.weight))
    return read_study(lp.sweep(pair, rows, label="tags", layers=[0], seed=seed))


def _paths(folder: str, labels: list[str], suffix: str) -> list[Path]:
    return [
        Path(folder, side, label, f"{n}.{suffix}")
        for n, (side, label) in enumerate(zip(FILES, labels, strict=True))
    ]


def images(seed: int) -> Study:
    from tests.media import files, networks

    source = np.random.default_rng(seed)
    redness = source.standard_normal(len(FILES))
    with TemporaryDirectory() as folder:
        for path, red in zip(_paths(folder, _drawn(source, redness), "png"), redness, strict=True):
            levels = source.normal([128 + 20 * red, *source.normal(128, 15, 2)], 30, (16, 16, 3))
            files.save_image(levels.clip(0, 255).astype(np.uint8), path)
        return _sweep(networks.network("vit"), folder, seed)


def clips(seed: int) -> Study:
    from tests.media import files, networks

    source = np.random.default_rng(seed)
    height, length = source.standard_normal(len(FILES)), source.uniform(0.1, 0.5, len(FILES))
    with TemporaryDirectory() as folder:
        paths = _paths(folder, _drawn(source, height, length), "wav")
        for path, pitch, seconds in zip(paths, 800 * 1.5**height, length, strict=True):
            samples = files.tone(pitch, seconds)
            files.save_sound(samples + source.normal(0, 0.05, len(samples)), path)
        return _sweep(networks.network("whisper"), folder, seed)


_FOUND = (f"{BEYOND} with a signal",)

WORLDS = (
    World(
        "wording",
        "A GPT-2 on texts whose label goes with their words, and for a signal with their order too",
        partial(sentences, bag_of_words, "mean"),
        (BEYOND,),
        _FOUND,
    ),
    World(
        "wording-last", "The same under `--pool last`", partial(sentences, bag_of_words, "last"), (BEYOND,)
    ),
    World(
        "wording-folds",
        "The same on 600 texts, in five folds",
        partial(sentences, bag_of_words, "mean", folds=5),
        (BEYOND,),
        _FOUND,
    ),
    World("wording-classes", "The same with six classes", topics, (BEYOND,), _FOUND),
    World("wording-pairs", "Pairs of texts, labelled by the words that they share", pairs, (BEYOND,), _FOUND),
    World(
        "text-length", "A label that goes with length", partial(sentences, length, "mean"), (BEYOND,), _FOUND
    ),
    World(
        "last-token",
        "With the last word, under `--pool last`",
        partial(sentences, last_word, "last"),
        (BEYOND,),
    ),
    World(
        "word-position",
        "Embeddings, where a word's tag goes with the word and its position",
        placed_words,
        (SELECTIVE,),
        (DECODABLE,),
    ),
    World("pixels", "An untrained ViT, on images labelled by their colour", images, (BEYOND,)),
    World("spectrum", "An untrained Whisper, on tones labelled by pitch and duration", clips, (BEYOND,)),
)
