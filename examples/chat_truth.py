"""Does a truth probe on a chat model hold outside its training set? Usage: chat_truth.py DATASETS [RUN]

DATASETS is the `datasets` folder of Marks and Tegmark's geometry-of-truth repository.
"""

import sys
from pathlib import Path

import layerprobe as lp

datasets = Path(sys.argv[1])
run = lp.sweep(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    datasets / "cities.csv",
    chat=True,
    group="city",
    pool="last",
    layers="0,5,10,15,20,25,30",
)
for name in ("neg_cities", "sp_en_trans", "larger_than"):
    lp.evaluate(run, datasets / f"{name}.csv", name=name)
run.save(sys.argv[2] if len(sys.argv) > 2 else "runs/truth")
print(run.result.verdict.text, *(evaluation.text for evaluation in run.result.evaluations), sep="\n")
