"""Whether trained models are selective for part of speech while their untrained twins are not."""

import logging

import torch
import transformers

import layerprobe as lp
from benchmarks.timing import DATA, require
from layerprobe.report.kit.wording import interval

LAYERS = [0, 1, 2, 4, 6]


def untrained(name):
    torch.manual_seed(0)
    network = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(name))
    return network, transformers.AutoTokenizer.from_pretrained(name)


def main(treebanks):
    logging.getLogger("layerprobe").setLevel(logging.ERROR)
    english = treebanks / "ud-english-ewt"
    corpora = {
        "gpt2": lp.read(english / "en_ewt-ud-dev.conllu", test=english / "en_ewt-ud-test.conllu"),
        "bert-base-multilingual-cased": lp.read(treebanks / "ud-finnish-tdt" / "fi_tdt-ud-dev.conllu"),
    }
    for name, corpus in corpora.items():
        for kind, model in (("trained", name), ("untrained", untrained(name))):
            result = lp.sweep(model, corpus, label="upos", layers=LAYERS).result
            best, verdict = result.judged, result.verdict
            require(
                (verdict.level == "selective") == (kind == "trained"),
                f"{kind} {name} is {verdict.level} at layer {verdict.layer}: accuracy {interval(best.score)}, "
                f"selectivity {interval(best.selectivity)}, over the floor {interval(best.over_floor)}, "
                f"over spelling {interval(best.measures['over_spelling'])}, contextual {verdict.contextual}",
            )


if __name__ == "__main__":
    main(DATA)
