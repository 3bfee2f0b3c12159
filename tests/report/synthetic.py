"""Made-up results of every kind, with numbers near those of GPT-2."""

import html
import re

import numpy as np

import layerprobe as lp
from tests.internals import Compared, Difference, Outcome

HOSTILE = "<img src=x onerror=window.ran=1></script>$\\frac{$ [/bold] \x1b[31m 名词 {{7*7}}"
TAGS = ["NOUN", "VERB", "DET", "ADJ", "PUNCT"]


def run(result):
    return lp.Run(Outcome(result, (["text"], [])))


def plot(result, name="overview", statistic=None):
    return run(result).plot(name, statistic=statistic)


def page(result):
    """The report, as a notebook gets it."""
    return html.unescape(re.search(r'srcdoc="([^"]*)"', run(result)._repr_html_())[1])


def estimate(value, spread=0.008):
    return {"value": value, "low": value - spread, "high": value + spread}


def layer(number, classes):
    score = float(np.interp(number, [0, 1, 3, 6, 9, 12], [0.882, 0.913, 0.928, 0.936, 0.932, 0.910]))
    control, count = 0.721 - 0.0167 * number, len(classes)
    return {
        "layer": number,
        "score": estimate(score),
        "dev_score": score,
        "control": estimate(control, 0.015),
        "selectivity": estimate(score - control, 0.018),
        "margin": estimate(score - 0.812),
        "over_majority": estimate(score - 0.164),
        "over_floor": estimate(score - control + 0.03),
        "macro_f1": estimate(score - 0.08),
        "seen": estimate(score + 0.02),
        "unseen": estimate(score - 0.12),
        "converged": True,
        "per_class": [
            {"name": name, "support": 100 + number, "precision": 0.9, "recall": 0.9, "f1": 0.5 + number / 100}
            for name in classes
        ],
        "confusions": [(index, index, 90) for index in range(count)]
        + [(index, (index + 1) % count, 10 + number) for index in range(count)],
        "slices": [
            {"column": "pieces", "value": value, "rows": 900, "score": estimate(score - drop)}
            for value, drop in [("1", 0), ("2+", 0.1)]
        ],
    }


def example(text, layers, gold, wrong):
    """The second word is wrong at the first layer only."""
    rows, start = [], 0
    for index, word in enumerate(text.split()):
        predicted = [wrong if index == 1 and at == 0 else gold for at in range(len(layers))]
        rows.append({"start": start, "end": start + len(word), "gold": gold, "predicted": predicted})
        start += len(word) + 1
    return {"text": text, "rows": rows}


def sweep(layers=range(13), classes=TAGS, name="gpt2", label="upos", **changes):
    peak = min(layers, key=lambda number: abs(number - 6))
    ties = [number for number in layers if abs(number - peak) == 1]
    texts = ["😀 dogs bark at the moon .", "القطة تجلس على السجادة", f"a {name}"]
    fields = {
        "metric": "accuracy",
        "model": {"name": name, "depth": max(layers), "width": 768, "causal": True, "dtype": "float32"},
        "method": {
            **{"study": "sweep", "label": label, "unit": "word", "probe": "linear", "l2": 0.01, "steps": 41},
            **{"l2_search": [(0.1, 0.4), (0.01, 0.3)], "l2_layer": peak, "rule": "last", "bos": True},
            **{"seed": 7, "control_seeds": [7, 8, 9], "control_key": "word", "resamples": 2000},
            **{"resample_unit": "document", "resample_count": 316, "settings": {"label": label}},
            "probe_description": "The probe was a softmax regression.",
            "versions": {"layerprobe": "0.1.0", "torch": "2.13.0"},
            "command": f"layerprobe sweep {name} ewt --label {label}",
        },
        "data": {
            **{"name": "ewt", "source": None, "fingerprint": "ab12", "test_fingerprint": "cd34"},
            **{"counts": {"train": 25147, "dev": 2500, "test": 25094}, "overlap": 3, "seen_share": 0.821},
            **{"split_unit": "given", "split_text": "The data's own splits were kept.", "classes": classes},
            **{"dropped": 4, "dropped_reasons": {"no label": 4}},
        },
        "baselines": {
            "majority": {"score": estimate(0.164)},
            "lookup": {"score": estimate(0.812)},
            "ceiling": {"score": estimate(0.84)},
            "random_vectors": {
                "score": estimate(0.72),
                "control": estimate(0.75),
                "selectivity": estimate(-0.03),
            },
        },
        "best_baseline": "lookup",
        "layers": [layer(number, classes) for number in layers],
        "peaks": {
            "score": {"layer": peak, "ties": ties, "tied_sites": [f"layer_{number}" for number in ties]},
            "selectivity": {"layer": max(layers), "ties": []},
        },
        "verdict": {
            **{"level": "selective", "layer": peak, "contextual": True},
            "text": f"Layer {peak} of {name} encodes {label}: 0.936 [0.928, 0.944]. It beats layer 0.",
        },
        "alignment": {
            **{"rule": "last", "texts": 4078, "words": 50241, "pieces": 58112, "split": 5120, "shared": 12},
            **{"unknown": 0, "vanished": 1, "long_texts": 0, "cut": 0},
            "samples": [
                {
                    **{
                        "origin": "train.conllu:1",
                        "pieces": ["<s>", "Un", "happy", " dogs"],
                        "pooled": [2, 3],
                    },
                    **{"words": ["Unhappy", "dogs", "\xad"], "word_pieces": [[1, 2], [3], []]},
                }
            ],
        },
        "examples": [example(text, layers, classes[0], classes[1]) for text in texts],
        "notes": ["Read as CoNLL-U."],
        "warnings": ["3 test texts are also in train."],
    }
    return lp.Result.model_validate(fields | changes)


def revised(result, each_layer=lambda entry: {}, **changes):
    """A copy with fields replaced; dictionaries under model, method, data and verdict are merged."""
    fields = result.model_dump()
    fields["layers"] = [entry | each_layer(entry) for entry in fields["layers"]]
    for part in ("model", "method", "data", "verdict"):
        fields[part] |= changes.pop(part, {})
    return lp.Result.model_validate(fields | changes)


def erasure(layers, method="leace"):
    harm = 0.4 - 0.01 * layers[0]
    damage = {
        "rows": 200,
        "random_increase": 0.05,
        "control_increase": 0.1,
        "accuracy_change": -0.04,
        "kl": 0.3,
    }
    return {
        **{"id": f"{method}-{layers}", "settings": {"method": method}, "layers": layers, "method": method},
        **{
            "scrub": len(layers) > 1,
            "rank": 16,
            "rounds": [0.93, 0.7, 0.4, 0.17] if method == "inlp" else [],
        },
        **{"probe_before": 0.92, "probe_after": 0.24, "probe_chance": 0.164, "surviving_share": 0.1},
        **{"metric": "next_token_loss", "base": 4.5, "increase": estimate(harm, 0.04), "p_value": 0.002},
        **{"random_increase": estimate(0.06, 0.02), "control_increase": estimate(0.16, 0.03)},
        **{
            "over_random": estimate(harm - 0.06),
            "over_control": estimate(harm - 0.16),
            "beats_controls": True,
        },
        **{"base_accuracy": 0.27, "accuracy_change": estimate(-0.03), "kl": estimate(0.3), "edit_size": 20.4},
        **{"fitted_rows": 25000, "measured_rows": 2500, "outliers": 140, "text": "Erasing raises the loss."},
        "by_class": [
            {"name": name, "increase": estimate(0.1 * at), **damage} for at, name in enumerate(TAGS)
        ],
    }


def steering(layers, direction, source="Sing"):
    slope = 8 if direction == "mean_difference" else 4
    return {
        **{
            "id": f"{direction}-{layers}",
            "settings": {},
            "layers": layers,
            "source": source,
            "target": "Plur",
        },
        **{"direction": direction, "positions": "last", "measure": "log p(' are') - log p(' is')"},
        **{"base": -6.1, "prompts": 12, "beats_random": True, "text": "The push beats random directions."},
        **{"rising": [(" are", 4.2), (" were", 3.9)], "falling": [(" is", -3.1), ("\n", -2.0)]},
        "doses": [
            {
                **{"dose": dose, "effect": estimate(slope * dose, 0.9), "random_effect": estimate(0.02, 0.3)},
                **{"wrong_way": 0.25, "loss_increase": estimate(0.05 * dose**2)},
            }
            for dose in (-1, 0, 1, 2)
        ],
        "generations": [
            {"prompt": "The dog", "dose": dose, "text": f" {verb} barking at the door of the old house"}
            for dose, verb in [(0, "is"), (1, "are"), (2, "were")]
        ],
    }


def everything(**options):
    """A word sweep with every further study."""

    def further(entry):
        number = entry["layer"]
        points = [
            {"rows": 25 * 4**step, "score": 0.4 + step / 10, "control": 0.2 + step / 12} for step in range(6)
        ]
        code = {"bits": 14000, "uniform_bits": 102000, "prior_bits": 90000, "prior_compression": 1.13}
        code |= {"saving_over_prior": estimate(3), "compression": estimate(6 + number / 9, 0.2)}
        code |= {"control_bits": 60000, "control_compression": estimate(1.7), "learning_curve": points}
        return {
            **{"untrained": estimate(0.7 - number / 60), "untrained_control": estimate(0.68 - number / 60)},
            **{
                "over_untrained": estimate(0.2 + number / 60),
                "conditional_bits": estimate(min(number / 20, 0.23)),
            },
            **{"code_length": code, "compression": 6 + number / 9, "without_overlap": entry["score"]},
        }

    result = sweep(**options)
    points = [
        {
            "name": name,
            "parameters": 800 * 4**at,
            "score": estimate(min(0.7 + at / 9, 0.94)),
            "converged": True,
        }
        | {"control": estimate(0.3 + at / 9), "selectivity": estimate(0.4 - at / 20)}
        for at, name in enumerate(["rank 2", "rank 4", "rank 8", "linear", "MLP 100", "MLP 1000"])
    ]
    sites = [([2], "Sing"), ([4, 5, 6], result.data.classes[0])]
    return revised(
        result,
        further,
        verdict={"causal": "used"},
        capacity={"layer": 6, "points": points, "text": "Larger probes are less selective."},
        erasure=[*(erasure([at]) for at in (2, 6, 10)), erasure([6], "inlp"), erasure(list(range(13)))],
        steering=[
            steering(at, kind, source) for at, source in sites for kind in ("probe", "mean_difference")
        ],
        findings={
            key: f"A sentence on {key}." for key in ("untrained", "code_length", "conditional", "erasure")
        },
    )


def sentences(classes=("false", "true")):
    """Two classes, no control, and further sets."""
    detection = {
        **{"positive": classes[1], "recall_at_1_fpr": estimate(0.6), "false_positive_rate": estimate(0.012)},
        "calibration_error": estimate(0.03),
        "calibration": [(at / 10, estimate(at / 11, 0.06), 50) for at in range(1, 10, 2)],
        "histograms": {classes[0]: [400 // at for at in range(1, 21)], classes[1]: list(range(0, 200, 10))},
    }
    others = [
        {
            "name": name,
            "rows": 1496,
            "source": None,
            "settings": {},
            "majority_score": 0.5,
            "shared_texts": 0,
            "shared_groups": 12,
            "text": "It moves.",
        }
        | {
            "layers": [
                {"layer": at, "score": estimate(0.5 + slope * at, 0.03), "auroc": estimate(0.5 + slope * at)}
                | {"inverted": slope < 0 < at, "detection": detection, "balanced_accuracy": estimate(0.5)}
                for at in range(13)
            ]
        }
        for name, slope in [("neg_cities", -0.03), ("_larger_than", 0.02)]
    ]
    no_control = dict.fromkeys(["control", "selectivity", "over_floor", "seen", "unseen"])
    row = {"start": 0, "end": 19, "gold": classes[1], "predicted": [classes[0], *[classes[1]] * 12]}
    result = sweep(classes=list(classes), label="truth")
    sample = {"origin": "chats.jsonl:1", "pieces": ["<user>", "Paris", " is", "\n"], "words": ["Paris is"]}
    return revised(
        result,
        lambda entry: no_control | {"auroc": entry["score"], "detection": detection},
        method={"unit": "sentence", "rule": "mean", "control_key": None, "control_seeds": []},
        data={"seen_share": None},
        verdict={"level": "decodable"},
        peaks={"score": result.peaks.score.model_dump(), "selectivity": None},
        baselines={key: {"score": estimate(at)} for key, at in [("majority", 0.5), ("bag_of_words", 0.812)]},
        best_baseline="bag_of_words",
        no_selectivity_reason="Sentences have no word type to memorise.",
        evaluations=others,
        examples=[{"text": "Paris is in France.", "rows": [row]}],
        alignment=result.alignment.model_dump()
        | {"samples": [sample | {"word_pieces": [[1, 2]], "pooled": [1, 2]}]},
    )


def regression():
    bare = {"per_class": [], "confusions": [], "macro_f1": None, "auroc": None, "detection": None}
    return revised(
        sentences(),
        lambda entry: bare | {"spearman": entry["score"]},
        metric="r2",
        method={"probe": "ridge", "label": "latitude"},
        data={"classes": [], "outputs": ["latitude"]},
        baselines={"mean": {"score": estimate(-0.001)}},
        best_baseline="mean",
        evaluations=[],
        examples=[
            {"text": "Paris", "rows": [{"start": 0, "end": 5, "gold": "48.9", "predicted": ["45.1"] * 13}]}
        ],
    )


def arrays():
    return revised(
        sweep(layers=range(5), name="resnet"),
        lambda entry: {"name": f"encoder.stages.{entry['layer']}"},
        model={"depth": None},
        data={"overlap": None},
        method={"unit": "array", "rule": None, "bos": None},
        alignment=None,
        examples=[],
    )


def structure():
    gold, chain = [(0, 2), (1, 2), (2, 3), (3, 6), (4, 6), (5, 6)], [(at, at + 1) for at in range(6)]
    words = ["The", "old", "dog", "sleeps", "on", "the", "porch", "."]
    measures = {"dspr": estimate(0.82), "root_accuracy": estimate(0.85), "nspr": estimate(0.86)}
    return revised(
        sweep(),
        lambda entry: measures | {"uuas": entry["score"], "per_class": [], "confusions": [], "slices": []},
        metric="uuas",
        method={"study": "structure", "probe": "structural", "l2": None, "settings": {"rank": 128}},
        data={"classes": []},
        baselines={"chain": {"score": estimate(0.431), "dspr": estimate(0.55)}},
        best_baseline="chain",
        examples=[],
        trees=[{"words": words, "gold": gold, "predicted": [chain, *[gold] * 12]}],
    )


def tiny():
    """One layer, and too few test rows for intervals."""

    def unbounded(value):
        if isinstance(value, dict):
            return {key: None if key in ("low", "high") else unbounded(item) for key, item in value.items()}
        return [unbounded(item) for item in value] if isinstance(value, list) else value

    result = lp.Result.model_validate(unbounded(sweep(layers=[3]).model_dump()))
    return revised(result, verdict={"level": "inconclusive", "contextual": None})


def hostile():
    result = everything(name=HOSTILE, label=HOSTILE, classes=[HOSTILE, "=1+1", "فعل"])
    return revised(result, warnings=[HOSTILE], notes=[HOSTILE], data={"name": HOSTILE})


def comparison(odd_name="bert_base & 50% $x$"):
    runs = {"gpt2 upos": sweep(), odd_name: sweep(layers=range(7), name="bert"), "gpt2 truth": sentences()}
    pair = {"first": "gpt2 upos", "second": odd_name, "first_layer": 6, "second_layer": 5}
    return lp.Comparison(
        runs=[
            Compared(name=name, result=result, link=f"run #{at}/report.html")
            for at, (name, result) in enumerate(runs.items())
        ],
        differences=[Difference(**pair, score=estimate(0.021))],
        warnings=["A causal model meets a bidirectional one."],
        failures={"t5 upos": "The model could not be loaded."},
    )


KINDS = [sweep, everything, sentences, regression, arrays, structure, tiny, hostile]
