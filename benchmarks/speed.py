"""layerprobe beside its peers on small EWT: gpt2, float32, 13 layers, a task and three controls."""

import argparse
from contextlib import suppress
from statistics import median

import numpy as np
import torch
import transformers
from joblib import Parallel, delayed

import layerprobe as lp
from benchmarks import peers
from benchmarks.timing import (
    L2,
    SMALL_TEST,
    SMALL_TRAIN,
    cold_store,
    command,
    print_ratio,
    require,
    small_sweep,
    timed,
)
from layerprobe.models.fast.packed_weights import MklLinear, OneDnnLinear
from layerprobe.probes.design import ArrayFeatures, Design
from layerprobe.probes.linear import fit_linear

PEAK_SHAPE = (1024, 3072, 768)


def loaded(name, loader=transformers.AutoModel):
    return loader.from_pretrained(name).eval(), transformers.AutoTokenizer.from_pretrained(name)


@torch.inference_mode()
def peak_gflops():
    """The fastest single product, by whichever library is best here."""
    rows, inputs, outputs = PEAK_SHAPE
    layers, states = [torch.nn.Linear(inputs, outputs)], torch.randn(rows, inputs)
    for kind in (MklLinear, OneDnnLinear):
        with suppress(RuntimeError, AttributeError):
            layers.append(kind(layers[0], rows))
    return 2 * rows * inputs * outputs / 1e9 / min(timed(f, states)[0] for _ in range(30) for f in layers)


def extraction_pair(name, corpus):
    """Seconds for us and for the peer, and the peer's states."""
    pair, causal = loaded(name), name == "gpt2"
    with cold_store():
        ours, found = timed(lp.extract, pair, corpus, device="cpu")
        peak = peak_gflops()
        theirs, expected = timed(peers.sorted_batches, *pair, corpus.texts, causal)
        errors = (
            np.linalg.norm(found[k] - expected[k], axis=1) / np.linalg.norm(expected[k], axis=1)
            for k in found
        )
        worst = max(error.max() for error in errors)
    require(worst < 1e-4, f"every {name} state is within {worst:.1e} of the peer's, relatively")
    block_weights = sum(
        w.numel() for key, w in pair[0].named_parameters() if w.ndim == 2 and key[:2] in ("h.", "en")
    )
    rate = 2 * block_weights * lp.align(pair, corpus).pieces / 1e9 / ours
    print(
        f"  {ours:.1f} s is {rate:.0f} GFLOP/s over all tokens: {rate / peak:.0%} of a peak of {peak:.0f}",
        flush=True,
    )
    return ours, theirs, expected


def our_fit(train, heads, test):
    probes = fit_linear(
        Design(ArrayFeatures(train), np.arange(len(train))), torch.from_numpy(heads), heads.max() + 1, L2
    )
    return probes, [probe(torch.from_numpy(test)).argmax(1) for probe in probes]


def fitting(layers, heads):
    """Each layer in turn, by us and by scikit-learn. Returns its seconds and its task predictions."""
    ours, theirs, gaps, predicted = [], [], [], []
    for train, test in layers:
        own, (probes, _) = timed(our_fit, train, heads, test)
        peer, (objectives, predictions) = timed(peers.logistic_regression, train, heads, test, L2)
        for probe, labels, expected in zip(probes, heads, objectives, strict=True):
            loss = torch.nn.functional.cross_entropy(probe(torch.from_numpy(train)), torch.from_numpy(labels))
            gaps.append(float(loss + L2 / 2 * probe.maps[0][0].square().sum()) / expected - 1)
        ours.append(own)
        theirs.append(peer)
        predicted.append(predictions[0])
    print_ratio("Fitting one layer, against scikit-learn", ours, theirs)
    require(
        np.abs(gaps).max() < 1e-3,
        f"our objectives differ from theirs by {min(gaps):+.3%} to {max(gaps):+.3%}",
    )
    jobs = [delayed(peers.logistic_regression)(train, heads, test, L2) for train, test in layers]
    print_ratio(
        "Fitting all layers, against scikit-learn on two processes",
        [sum(ours)],
        [timed(Parallel(2), jobs)[0]],
    )
    return sum(theirs), predicted


def tutorial(corpus, layers, heads, gold, share):
    """Its seconds. They are linear in sentences and in layers, so a `share` (a slice) of each will do."""
    texts = corpus.texts[share]
    extracting, _ = timed(peers.one_at_a_time, *loaded("gpt2", transformers.AutoModelForCausalLM), texts)
    fits = [timed(peers.adam, train, heads, test) for train, test in layers[share]]
    extracting *= len(corpus) / len(texts)
    training = sum(seconds for seconds, _ in fits) * len(layers) / len(fits)
    best = max((predictions[0] == gold).mean() for _, predictions in fits)
    print(f"  the tutorial: {extracting:.0f} s + {training:.0f} s; accuracy up to {best:.3f}", flush=True)
    return extracting + training


def warm_sweeps(scratch):
    """Seconds with a fixed penalty and with a chosen one. Also checks that a second label is nearly free."""
    fixed, auto = (small_sweep(scratch, "--label", "upos", "--l2", l2) for l2 in (L2, "auto"))
    print(f"  --l2 auto chose {auto[2].method.l2}")
    second, said, _ = small_sweep(scratch, "--label", "Number", "--where", "upos=NOUN", "--l2", L2)
    require("already in the store" in said, f"a second label runs no text through the model ({second:.1f} s)")
    return fixed[0], auto[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="repeats of everything but the fitting")
    parser.add_argument("--tutorial-stride", type=int, default=7, help="1 times the whole tutorial way")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"layerprobe --help: {median(command('--help')[0] for _ in range(9)):.2f} s", flush=True)

    corpus = lp.read(SMALL_TRAIN, test=SMALL_TEST)
    size = corpus.per_word("split").count("train")
    gold = np.unique(corpus.per_word("upos"), return_inverse=True)[1]
    controls = [
        lp.control_labels(corpus.per_word("form")[:size], gold[:size], seed=seed) for seed in range(3)
    ]
    heads = np.stack([gold[:size], *controls])
    rounds, stride = [], options.tutorial_stride
    for number in range(options.rounds):
        own, peer, states = extraction_pair("gpt2", corpus)
        layers = [(layer[:size], layer[size:]) for layer in states]
        with cold_store() as scratch:
            cold, _, result = small_sweep(scratch, "--label", "upos", "--l2", L2)
            slow = tutorial(
                corpus, layers, heads, gold[size:], slice(number % min(stride, len(layers)), None, stride)
            )
            rounds.append((own, peer, cold, slow, *warm_sweeps(scratch)))
    ours, theirs, sweeps, tutorials, fixed, auto = zip(*rounds, strict=True)
    print_ratio("Extraction with gpt2, against sorted batches", ours, theirs)
    peer_fitting, predicted = fitting(layers, heads)
    print_ratio("Whole sweep, against those two joined", sweeps, [peer + peer_fitting for peer in theirs])
    gap = max(
        abs(layer.score.value - (guess == gold[size:]).mean())
        for layer, guess in zip(result.layers, predicted, strict=True)
    )
    require(gap < 0.002, f"every layer's accuracy is within {gap:.4f} of the peers'")
    print_ratio("Whole sweep, against the tutorial way", sweeps, tutorials)
    print_ratio("--l2 auto (as the peer) over a fixed l2, on a warm store", fixed, auto)
    pairs = [extraction_pair("bert-base-cased", corpus)[:2] for _ in range(options.rounds)]
    print_ratio("Extraction with bert-base-cased, against sorted batches", *zip(*pairs, strict=True))


if __name__ == "__main__":
    main()
