"""What half precision does to time, disk, states and scores: the whole sweep on small EWT, cold each time."""

import numpy as np

import layerprobe as lp
from benchmarks.timing import L2, cold_store, print_processor, small_corpus, small_sweep
from layerprobe.errors import flag

VARIANTS = [{}, {"store_dtype": "float16"}, {"store_dtype": "bfloat16"}, {"dtype": "bfloat16"}]
LAYERS = (4, 8, 12)  # where the states are compared


def measure(options):
    """Seconds, stored bytes, states [layers, words, width], and accuracy and selectivity [13, 2]."""
    flags = [f"{flag(name)}={value}" for name, value in options.items()]
    with cold_store() as scratch:
        seconds, _, result = small_sweep(scratch, "--label", "upos", "--l2", L2, *flags)
        stored = sum(path.stat().st_size for path in scratch.rglob("*.bin"))
        corpus = small_corpus(scratch)
        states = np.stack(list(lp.extract("gpt2", corpus, layers=LAYERS, device="cpu", **options).values()))
    return seconds, stored, states, np.array([[x.score.value, x.selectivity.value] for x in result.layers])


def main():
    print_processor()
    exact = exact_scores = None
    for options in VARIANTS:
        seconds, stored, states, scores = measure(options)
        if not options:
            exact, exact_scores = states, scores
        error = np.median(np.linalg.norm(states - exact, axis=2) / np.linalg.norm(exact, axis=2))
        accuracy, selectivity = np.abs(scores - exact_scores).max(0)
        print(
            f"{options or 'float32'}: {seconds:.0f} s, {stored / 1e9:.2f} GB stored; median state error "
            f"{error:.2%}; accuracy moves by at most {accuracy:.4f}, selectivity by {selectivity:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
