"""The peak memory, disk and time of streamed sweeps: a random model of 7B's shape, and gpt2 on full EWT.

Flags that it does not know, such as --limit 500, go to every sweep.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import transformers

import layerprobe as lp
from benchmarks.timing import EWT, SMALL_TRAIN, cold_store, require

SENTENCES = 300
SHORT = range(5, 11)  # words
SECONDS_BETWEEN_LOOKS = 0.25


@dataclass
class Measured:
    seconds: float
    memory: int  # peak resident bytes
    disk: int  # peak bytes in the cache
    result: lp.Result

    def __str__(self):
        return f"{self.seconds:.0f} s, {self.memory / 1e9:.2f} GB resident, {self.disk / 1e9:.2f} GB of disk"


def sweep(model, data, *flags):
    """The whole command, in a process of its own, on a cold store."""
    with cold_store() as scratch:
        options = ["--label", "upos", "--device", "cpu", "--out", scratch / "run", *flags]
        line = [sys.executable, "-m", "layerprobe", "sweep", *map(str, [model, data, *options])]
        started, disk = time.perf_counter(), 0
        process = subprocess.Popen(line, stdout=subprocess.DEVNULL)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(FileNotFoundError):  # a layer was let go meanwhile
                disk = max(disk, sum(path.stat().st_size for path in (scratch / "states").rglob("*")))
            time.sleep(SECONDS_BETWEEN_LOOKS)
        seconds, (_, status, usage) = time.perf_counter() - started, ended
        if status:
            sys.exit("The sweep failed.")
        memory = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Measured(seconds, memory, disk, lp.load(scratch / "run").result)


def write_random_llama(folder, blocks):
    """Llama 2 7B's blocks, with gpt2's vocabulary, in bfloat16. Each matrix is a shard, so little is held."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(num_hidden_layers=blocks, vocab_size=len(tokenizer), dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        outlines = transformers.LlamaModel(config).state_dict()
    torch.manual_seed(0)
    shards = {}
    for number, (name, outline) in enumerate(outlines.items()):
        values = torch.ones(outline.shape, dtype=torch.bfloat16)
        if outline.ndim > 1:
            values.normal_(std=config.initializer_range)
        shards[name] = f"model-{number:05}.safetensors"
        safetensors.torch.save_file({name: values}, folder / shards[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return sum(outline.numel() for outline in outlines.values())


def write_short_sentences(path):
    sentences = SMALL_TRAIN.read_text().split("\n\n")
    short = [one for one in sentences if sum(line[:1].isdigit() for line in one.splitlines()) in SHORT]
    path.write_text("\n\n".join(short[:SENTENCES]) + "\n\n")


def large_model(blocks, flags):
    with tempfile.TemporaryDirectory() as folder:
        model, data = Path(folder) / "model", Path(folder) / "short.conllu"
        weights = write_random_llama(model, blocks)
        write_short_sentences(data)
        streamed = sweep(model, data, "--stream", *flags)
    tokens, dtype = streamed.result.alignment.pieces, streamed.result.model.dtype
    print(
        f"{weights / 1e9:.1f}B weights in {blocks} blocks, {dtype}, {tokens:,} tokens: {streamed}", flush=True
    )


def full_treebank(flags):
    stored, streamed = (sweep("gpt2", EWT, path, *flags) for path in ("--no-stream", "--stream"))
    print(f"gpt2 on EWT, stored: {stored}")
    print(f"gpt2 on EWT, streamed: {streamed}; {streamed.seconds / stored.seconds:.2f}x the time", flush=True)
    pairs = list(zip(stored.result.layers, streamed.result.layers, strict=True))
    gap = max(
        abs(getattr(a, name).value - getattr(b, name).value)
        for a, b in pairs
        for name in ("score", "control")
    )
    require(
        stored.result.method.l2 == streamed.result.method.l2, f"both chose l2 = {stored.result.method.l2:g}"
    )
    require(gap <= 0.002, f"scores and controls differ by at most {gap:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--row", choices=["7b", "ewt"], help="Run only this one.")
    parser.add_argument(
        "--blocks", type=int, default=32, help="Of the random model; each takes 0.4 GB of disk."
    )
    options, flags = parser.parse_known_args()
    if options.row != "ewt":
        large_model(options.blocks, flags)
    if options.row != "7b":
        full_treebank(flags)


if __name__ == "__main__":
    main()
