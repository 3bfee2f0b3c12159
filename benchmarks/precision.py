"""What half precision does to time, states and scores: gpt2 and part of speech on the bundled sample."""

import numpy as np

import layerprobe as lp
from benchmarks.timing import cold_store, timed

VARIANTS = [{}, {"store_dtype": "float16"}, {"store_dtype": "bfloat16"}, {"dtype": "bfloat16"}]
LAYERS = (0, 4, 8, 12)


def measure(options):
    seconds, states = timed(lp.extract, "gpt2", lp.sample(), layers=LAYERS, **options)
    layers = lp.sweep("gpt2", lp.sample(), label="upos", l2=0.01, layers=LAYERS, **options).result.layers
    return (
        seconds,
        np.stack(list(states.values())),
        np.array([[x.score.value, x.selectivity.value] for x in layers]),
    )


def main():
    with cold_store():
        measured = [measure(options) for options in VARIANTS]
    _, exact, exact_scores = measured[0]
    for options, (seconds, states, scores) in zip(VARIANTS, measured, strict=True):
        error = np.median(np.linalg.norm(states - exact, axis=2) / np.linalg.norm(exact, axis=2))
        accuracy, selectivity = np.abs(scores - exact_scores).max(0)
        print(
            f"{options or 'float32'}: extraction {seconds:.1f} s; median state error {error:.2%}; "
            f"accuracy moves by at most {accuracy:.4f}, selectivity by {selectivity:.4f}"
        )


if __name__ == "__main__":
    main()
