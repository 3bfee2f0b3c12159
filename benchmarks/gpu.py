"""A sweep on a GPU, beside a bare forward pass, a careful peer and the CPU. It downloads nothing.

The weights are random, so only the times and the agreement mean anything.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
import traceback
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import layerprobe as lp
from benchmarks import peers
from benchmarks.timing import EWT, L2, cold_store, print_processor, print_ratio, require, timed

ROOT = Path(__file__).parents[1]
DEVICE_TESTS = ("tests/network/test_gpu.py",)
EWT_SENTENCES = {"train": 12_544, "dev": 2_001, "test": 2_077}
EWT_WORDS, EWT_TYPES, EWT_TAGS, EWT_LONGEST = 254_820, 23_000, 17, 159
VOCABULARY = 12_000  # which gives about as many tokens as a real tokenizer does
BATCH_TOKENS = 8192
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCABULARY}
SHAPES = {  # the large model, and the one that the CPU runs too
    "8b": (LLAMA_8B, {}),
    "tiny": (TINY | {"intermediate_size": 48}, TINY),
}


def main():
    options = read_options()
    transformers.logging.set_verbosity_error()
    device, (large, small) = torch.device(options.device), SHAPES[options.shape]
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"{sys.executable} has no torch that sees a GPU. Name another: make bench-gpu GPU_PYTHON=..."
        )
    print_processor()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"Device: {name}; transformers {transformers.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        stand_in_for_installing(scratch)
        parts = {
            "tests": lambda: subprocess.run(
                [sys.executable, "-m", "pytest", "-q", *DEVICE_TESTS], cwd=ROOT, check=True
            ),
            "speed": lambda: speed(
                large, treebank(scratch / "all", options.share), device, options.peer_stride
            ),
            "scores": lambda: scores(small, treebank(scratch / "some", options.scores_share), device),
        }
        failed = [part for part in options.parts if not succeeds(parts[part])]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ("tests", "speed", "scores")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--share", type=float, default=1, help="of EWT's sentences, for the speed")
    parser.add_argument("--scores-share", type=float, default=0.15, help="and for the CPU's scores")
    parser.add_argument("--peer-stride", type=int, default=4, help="1 times the peer's fits at every layer")
    return parser.parse_args()


def stand_in_for_installing(scratch):
    """A run records layerprobe's version, and a machine without a network may have only its source."""
    if "layerprobe" not in packages_distributions():
        version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
        record = scratch / f"layerprobe-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: layerprobe\nVersion: {version}\n")
        sys.path.append(str(scratch))
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)


def succeeds(part):
    """Time on a GPU is dear, so a part that fails stops no other."""
    try:
        part()
    except (Exception, SystemExit):
        traceback.print_exc()
        return False
    return True


def speed(shape, corpus, device, stride):
    tokenizer = tokenizer_for(corpus)
    network = random_network("llama", shape, torch.bfloat16, device)
    tokens = sum(len(ids) + 1 for ids in tokenizer([text.text for text in corpus.texts]).input_ids)
    print(
        f"{network.num_parameters() / 1e9:.2f} billion weights; {len(corpus):,} sentences, "
        f"{len(corpus.per_word('upos')):,} words and {tokens:,} tokens",
        flush=True,
    )
    peers.bare_pass(network, tokenizer, corpus.texts[:500], BATCH_TOKENS)  # which wakes the device
    bare = peers.bare_pass(network, tokenizer, corpus.texts, BATCH_TOKENS)
    ours, layers = timed(our_sweep, (network, tokenizer), corpus, device)
    print(
        f"Sweep over a bare bfloat16 pass: {ours / bare:.2f}x its time (ours {ours:.3g} s, bare {bare:.3g} s)"
    )
    chosen = range(min(stride // 2, len(layers) - 1), len(layers), stride)
    theirs, accuracies = careful_peer(network, tokenizer, corpus, chosen)
    print_ratio(f"Sweep against the careful peer (its fits timed at {len(chosen)} layers)", [ours], [theirs])
    gap = max(abs(layers[layer].score.value - accuracy) for layer, accuracy in accuracies.items())
    require(gap < 0.01, f"accuracies are within {gap:.4f} of the peer's, both in bfloat16")


def careful_peer(network, tokenizer, corpus, chosen):
    """Its seconds for every layer, and its accuracy at each chosen one."""
    extracting, states = timed(peers.states_on_host, network, tokenizer, corpus.texts, BATCH_TOKENS, chosen)
    train, test = torch.from_numpy(np.array(corpus.per_word("split")) == "train"), peers.new_test_rows(corpus)
    gold = np.unique(corpus.per_word("upos"), return_inverse=True)[1]
    controls = [lp.control_labels(corpus.per_word("form"), gold[train], seed=seed) for seed in range(3)]
    labellings = torch.from_numpy(np.stack([gold, *controls]))
    fitting, accuracies = 0, {}
    for layer in chosen:
        seconds, predicted = timed(peers.lbfgs, states.pop(layer), labellings, train, L2, network.device)
        fitting += seconds * (network.config.num_hidden_layers + 1) / len(chosen)
        accuracies[layer] = (predicted[0].numpy() == gold)[test].mean()
    print(f"  the peer: {extracting:.3g} s for the states, and {fitting:.3g} s for the fits", flush=True)
    return extracting + fitting, accuracies


def scores(shape, corpus, device):
    pair = random_network("gpt2", shape, torch.float32, torch.device("cpu")), tokenizer_for(corpus)
    on_cpu, on_device = (our_sweep(pair, corpus, where) for where in ("cpu", device))
    gap = max(
        abs(getattr(own, name).value - getattr(other, name).value)
        for own, other in zip(on_cpu, on_device, strict=True)
        for name in ("score", "control")
    )
    require(gap <= 0.002, f"gpt2's shape in float32 scores within {gap:.4f} of the CPU, at every layer")


def our_sweep(pair, corpus, device):
    """From a loaded model to the verdict: so with fingerprinting, baselines and intervals, which no peer does."""
    with cold_store():
        run = lp.sweep(pair, corpus, label="upos", controls=3, l2=L2, untrained=False, device=str(device))
    return run.result.layers


def random_network(architecture, shape, dtype, device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, bos_token_id=0, eos_token_id=0, **shape)
    with device:
        return transformers.AutoModel.from_config(config, dtype=dtype).eval()


def tokenizer_for(corpus):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text.text for text in corpus.texts], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def treebank(folder, share):
    """This share of each of EWT's splits if it is there, or else of a made-up corpus of its size and shape."""
    print(f"Corpus: {share:.0%} of {'EWT' if EWT.is_dir() else 'a made-up one like EWT'}", flush=True)
    folder.mkdir()
    for seed, (split, size) in enumerate(EWT_SENTENCES.items()):
        count = round(share * size)
        if EWT.is_dir():
            sentences = (EWT / f"en_ewt-ud-{split}.conllu").read_text(encoding="utf-8").split("\n\n")[:count]
        else:
            sentences = made_up_sentences(count, seed)
        (folder / f"{split}.conllu").write_text("\n\n".join(sentences) + "\n\n", encoding="utf-8")
    return lp.read(folder / "train.conllu", dev=folder / "dev.conllu", test=folder / "test.conllu")


def made_up_sentences(count, seed):
    """Words follow Zipf's law. Each has a usual tag, and one in ten takes that of the word before it instead."""
    lexicon, draws = np.random.default_rng(0), np.random.default_rng([1, seed])
    letters = lexicon.integers(ord("a"), ord("z") + 1, (EWT_TYPES, 8), dtype=np.uint8)
    forms = [row[: 2 + len(str(rank))].tobytes().decode() for rank, row in enumerate(letters)]
    usual_tags = lexicon.integers(EWT_TAGS, size=EWT_TYPES)
    frequencies = 1 / np.arange(1, EWT_TYPES + 1)
    mean_length = EWT_WORDS / sum(EWT_SENTENCES.values())
    lengths = draws.gamma(1.6, mean_length / 1.6, count).round().clip(1, EWT_LONGEST).astype(int)
    words = draws.choice(EWT_TYPES, lengths.sum(), p=frequencies / frequencies.sum())
    tags = usual_tags[np.where(draws.random(len(words)) < 0.1, np.roll(words, 1), words)]
    return [
        "\n".join(
            f"{number}\t{forms[words[place]]}\t_\tT{tags[place]}\t_\t_\t{number - 1}\tdep\t_\t_"
            for number, place in enumerate(places, 1)
        )
        for places in np.split(np.arange(len(words)), lengths.cumsum()[:-1])
    ]


if __name__ == "__main__":
    main()
