"""Erase part of speech just before BERT's vocabulary matrix, as Elazar et al. (2021) did.

`layerprobe erase` edits the layers of a model, and this place lies above them, inside the output head. So this
script reads the vectors itself, and gives them to layerprobe's erasers.
"""

import argparse
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import layerprobe as lp
from layerprobe.edits.trials import ACCURACY, KL, PredictionQuality
from layerprobe.evidence.bootstrap import Resampler, across_seeds
from layerprobe.questions.erase.erasers import EraserFitter

# The paper's treebank has 12 coarse tags, and Universal Dependencies has 17.
COARSER = {"PROPN": "NOUN", "AUX": "VERB", "SCONJ": "ADP", "SYM": "PUNCT", "INTJ": "X"}
L2, RANDOM_DRAWS, MASKED_SHARE = 0.01, 3, 0.15
SENTENCES_AT_ONCE, PREDICTIONS_AT_ONCE = 16, 256


@dataclass(frozen=True)
class Pieces:
    vectors: torch.Tensor  # [pieces, width] what the vocabulary matrix reads
    ids: np.ndarray  # [pieces] what it should answer
    tags: np.ndarray  # [pieces] of the word that each is part of
    sentences: np.ndarray  # [pieces]


def sampled(texts, tokenizer, pieces, source):
    """Random sentences that hold about this many pieces, shortest first so that batches need little padding."""
    shuffled = [texts[number] for number in source.permutation(len(texts))]
    lengths = np.array([len(tokenizer.tokenize(" ".join(text.word_columns["form"]))) for text in shuffled])
    count = np.searchsorted(lengths.cumsum(), pieces) + 1
    return [shuffled[number] for number in lengths[:count].argsort(kind="stable")]


def read_pieces(network, tokenizer, texts, masked, source):
    """Every piece of these texts, or only those that were masked."""
    vectors, ids, tags, sentences = [], [], [], []
    for start in range(0, len(texts), SENTENCES_AT_ONCE):
        some = texts[start : start + SENTENCES_AT_ONCE]
        words = [list(text.word_columns["form"]) for text in some]
        batch = tokenizer(words, is_split_into_words=True, padding=True, truncation=True, return_tensors="pt")
        true_ids = batch["input_ids"]
        chosen = torch.tensor(
            [[word is not None for word in batch.word_ids(row)] for row in range(len(some))]
        )
        if masked:
            chosen &= torch.from_numpy(source.random(chosen.shape) < MASKED_SHARE)
            batch["input_ids"] = true_ids.masked_fill(chosen, tokenizer.mask_token_id)
        vectors.append(network.cls.predictions.transform(network.bert(**batch).last_hidden_state[chosen]))
        ids += true_ids[chosen].tolist()
        for row, position in chosen.nonzero().tolist():
            tag = some[row].word_columns["upos"][batch.token_to_word(row, position)]
            tags.append(COARSER.get(tag, tag))
            sentences.append(start + row)
    return Pieces(torch.cat(vectors), np.array(ids), np.array(tags), np.array(sentences))


def fitted_erasers(train, source):
    """The draws of each edit, by its name."""
    fitter = EraserFitter(train.vectors, lp.Site(0), norm_limit=np.inf)  # the site is only a name here
    labels = torch.from_numpy(np.unique(train.tags, return_inverse=True)[1])
    inlp, scores = fitter.inlp(labels, held_back=train.sentences % 5 == 0, l2=L2)
    print(f"INLP took {len(scores) - 1} rounds, and a probe fell from {scores[0]:.3f} to {scores[-1]:.3f}.")
    random = [fitter.random_subspace(inlp.rank, source) for _ in range(RANDOM_DRAWS)]
    origin = torch.zeros_like(inlp.mean)  # the paper projects the vector itself, and so moves the mean too
    return {
        "INLP, as in the paper": [replace(inlp, mean=origin)],
        "Random, as in the paper": [replace(eraser, mean=origin) for eraser in random],
        "INLP, keeping the mean": [inlp],
        "Random, keeping the mean": random,
        "LEACE": [fitter.leace(labels)],
    }


def measured(decoder, test, edits):
    """For each draw of each edit, [pieces, the columns of PredictionQuality]."""
    quality = PredictionQuality(test.ids)
    parts = {name: [[] for _ in draws] for name, draws in edits.items()}
    for rows in torch.arange(len(test.ids)).split(PREDICTIONS_AT_ONCE):
        quality.begin_batch(decoder(test.vectors[rows]), rows.numpy())
        for name, draws in edits.items():
            for edit, batches in zip(draws, parts[name], strict=True):
                batches.append(quality(decoder(edit(test.vectors[rows]))))
    return {name: [torch.cat(batches).double().numpy() for batches in parts[name]] for name in edits}


def with_interval(draws, column, resampler):
    estimate = across_seeds([resampler.mean(values[:, column]) for values in draws]).estimate()
    bounds = "" if estimate.low is None else f" [{estimate.low:.3f}, {estimate.high:.3f}]"
    return f"{estimate.value:.3f}{bounds}"


def parsed_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="A CoNLL-U file to fit the erasers on.")
    parser.add_argument("test", help="Another, to measure on.")
    parser.add_argument("--model", default="bert-base-uncased", help="Any BertForMaskedLM.")
    parser.add_argument("--fit-pieces", type=int, default=15_000, help="The paper has 100,000.")
    parser.add_argument("--test-pieces", type=int, default=2_500)
    parser.add_argument("--masked", action="store_true", help="Predict masked pieces: seven times the work.")
    return parser.parse_args()


@torch.no_grad()
def main():
    options, source = parsed_options(), np.random.default_rng(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    network = AutoModelForMaskedLM.from_pretrained(options.model).eval()

    def pieces_of(path, count):
        share = MASKED_SHARE if options.masked else 1
        texts = sampled(lp.read(path).texts, tokenizer, count / share, source)
        return read_pieces(network, tokenizer, texts, options.masked, source)

    train, test = pieces_of(options.train, options.fit_pieces), pieces_of(options.test, options.test_pieces)
    print(f"Fitting on {len(train.ids):,} pieces, and measuring on {len(test.ids):,}.")
    erasers = fitted_erasers(train, source)
    values = measured(network.cls.predictions.decoder, test, {"None": [torch.nn.Identity()], **erasers})
    resampler = Resampler(test.sentences, 0)
    print(f"{'Edit':26}{'Rank':6}{'Top-1 accuracy':23}KL in nats")
    for name, draws in values.items():
        rank = erasers[name][0].rank if name in erasers else 0
        accuracy, divergence = (with_interval(draws, column, resampler) for column in (ACCURACY, KL))
        print(f"{name:26}{rank:<6}{accuracy:23}{divergence}")


if __name__ == "__main__":
    main()
