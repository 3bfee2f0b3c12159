"""layerprobe beside its peers on small EWT: gpt2, float32, 13 layers, a task and three controls."""

import argparse
import json
from statistics import median

import numpy as np
import torch
import transformers
from joblib import Parallel, delayed

import layerprobe as lp
from benchmarks import peers
from benchmarks.timing import EWT, SMALL_TEST, SMALL_TRAIN, cold_store, command, print_ratio, require, timed
from layerprobe.probes.design import ArrayFeatures, Design
from layerprobe.probes.linear import fit_linear

L2 = 0.01
DEV_SENTENCES = 100


def loaded(name, loader=transformers.AutoModel):
    return loader.from_pretrained(name).eval(), transformers.AutoTokenizer.from_pretrained(name)


def peak_gflops():
    left, right = torch.randn(2048, 768), torch.randn(768, 3072)
    return 2 * 2048 * 768 * 3072 / 1e9 / min(timed(torch.mm, left, right)[0] for _ in range(20))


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


def tutorial(corpus, layers, heads, gold, stride):
    """Its seconds. The time is linear in sentences and in layers, so every `stride`-th of each will do."""
    extracting, _ = timed(
        peers.one_at_a_time, *loaded("gpt2", transformers.AutoModelForCausalLM), corpus.texts[::stride]
    )
    fits = [timed(peers.adam, train, heads, test) for train, test in layers[::stride]]
    extracting *= len(corpus) / len(corpus.texts[::stride])
    training = sum(seconds for seconds, _ in fits) * len(layers) / len(fits)
    best = max((predictions[0] == gold).mean() for _, predictions in fits)
    print(
        f"  the tutorial, timed on 1 in {stride}: {extracting:.0f} s + {training:.0f} s; accuracy up to {best:.3f}"
    )
    return extracting + training


def whole_sweep(warm_runs):
    """Seconds for the command on a cold store, and its scores. The peers have no dev set, so ours is small."""
    with cold_store() as scratch:
        dev = scratch / "dev.conllu"
        dev.write_text(
            "\n\n".join((EWT / "en_ewt-ud-train.conllu").read_text().split("\n\n")[::125][:DEV_SENTENCES])
            + "\n\n"
        )
        sweep = [
            "sweep",
            "gpt2",
            SMALL_TRAIN,
            "--dev",
            dev,
            "--test",
            SMALL_TEST,
            "--device",
            "cpu",
            "--overwrite",
        ]
        sweep += ["--out", scratch / "run"]
        seconds, _ = command(*sweep, "--label", "upos", "--l2", L2)
        scores = [
            layer["score"]["value"]
            for layer in json.loads((scratch / "run/results.json").read_text())["layers"]
        ]
        if warm_runs:
            fixed, auto = (command(*sweep, "--label", "upos", "--l2", l2)[0] for l2 in (L2, "auto"))
            chosen = lp.load(scratch / "run").result.method.l2
            print(
                f"--l2 auto ({chosen}) over {L2}, warm store: {auto:.1f} s / {fixed:.1f} s = {auto / fixed:.2f}x"
            )
            second, said = command(*sweep, "--label", "Number", "--where", "upos=NOUN", "--l2", L2)
            require(
                "already in the store" in said,
                f"a second label runs no text through the model ({second:.1f} s)",
            )
    return seconds, scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="repeats of extraction and of the whole sweep")
    parser.add_argument(
        "--tutorial-stride", type=int, default=7, help="1 times the whole of the tutorial way"
    )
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
    ours, theirs, sweeps = [], [], []
    for number in range(options.rounds):
        own, peer, states = extraction_pair("gpt2", corpus)
        seconds, scores = whole_sweep(warm_runs=number == 0)
        ours.append(own)
        theirs.append(peer)
        sweeps.append(seconds)
    print_ratio("Extraction with gpt2, against sorted batches", ours, theirs)
    layers = [(layer[:size], layer[size:]) for layer in states]
    peer_fitting, predicted = fitting(layers, heads)
    print_ratio(
        "Whole sweep, against those two joined", sweeps, [seconds + peer_fitting for seconds in theirs]
    )
    gap = max(
        abs(score - (guess == gold[size:]).mean()) for score, guess in zip(scores, predicted, strict=True)
    )
    require(gap < 0.002, f"every layer's accuracy is within {gap:.4f} of the peers'")
    slow = tutorial(corpus, layers, heads, gold[size:], options.tutorial_stride)
    print_ratio("Whole sweep, against the tutorial way", [median(sweeps)], [slow])
    own, peer, _ = extraction_pair("bert-base-cased", lp.read(SMALL_TRAIN))
    print_ratio("Extraction with bert-base-cased, on train alone", [own], [peer])


if __name__ == "__main__":
    main()
