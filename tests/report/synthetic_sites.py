"""Made-up results with heads, positions, named arrays, sparse probes, slices and folds."""

import math

import layerprobe as lp
from tests.internals import Compared, Difference
from tests.report import synthetic
from tests.report.synthetic import estimate, revised

ARRAY_NAMES = ["vision.patch_embedding", "text", "fusion.gate", "audio", "pooled"]


def where(site):
    return {"layer": site.layer, "site": site.component, "index": site.index, "offset": site.offset} | {
        "name": site.name
    }


def over(places, best, **changes):
    """`best` leads on dev. The last site is the highest on test, so choosing on test would show."""

    def entry(site):
        score = 0.55 + 0.2 * math.sin(7 * site.layer + 3 * (site.index or 0)) - 0.04 * abs(site.offset)
        dev_score = score
        if site == best:
            score = dev_score = 0.9
        if site == places[-1]:
            score, dev_score = 0.95, 0.2
        measured = {"score": estimate(score), "dev_score": dev_score, "control": estimate(0.4)}
        measured |= {"selectivity": estimate(score - 0.4), "margin": estimate(score - 0.812), "slices": []}
        return synthetic.layer(site.layer, synthetic.TAGS) | measured | where(site)

    row = {
        "start": 0,
        "end": 4,
        "gold": "NOUN",
        "predicted": ["NOUN" if at == best else "DET" for at in places],
    }
    peak = where(best) | {"ties": [], "tied_sites": [places[0].key], "higher_sites": [places[-1].key]}
    return revised(
        synthetic.sweep(),
        layers=[entry(site) for site in places],
        peaks={"score": peak, "selectivity": peak},
        verdict=where(best) | {"text": f"A probe reads upos at {best.label}."},
        examples=[{"text": "Dogs bark.", "rows": [row]}],
        **changes,
    )


def heads(layers=12, count=12, offsets=(0,)):
    places = [
        lp.Site(layer, "head", head, offset)
        for layer in range(1, layers + 1)
        for head in range(count)
        for offset in offsets
    ]
    return over(places, lp.Site(min(layers, 3), "head", 2, offsets[0]))


def heads_and_positions():
    return heads(4, 4, (-1, 0, 1))


def positions():
    return over(
        [lp.Site(layer, offset=offset) for layer in range(13) for offset in range(-3, 2)],
        lp.Site(6, offset=-1),
    )


def mlp():
    return over([lp.Site(layer, "mlp") for layer in range(1, 13)], lp.Site(4, "mlp"))


def named(names=ARRAY_NAMES):
    places = [lp.Site(number, name=name) for number, name in enumerate(names)]
    return over(
        places,
        places[2],
        ordered=False,
        model={"name": "clip", "depth": None},
        method={"unit": "array", "rule": None, "bos": None, "l2_layer": 2},
        alignment=None,
    )


def sparse():
    def probes(entry):
        top = entry["score"]["value"]
        strongest = [
            {
                "value": 9.0 - at,
                "text": f"{'So it goes. ' * 9}The {word} bark.",
                "start": 112,
                "label": "NOUN",
            }
            | {"end": 112 + len(word)}
            for at, word in enumerate(["dogs", "<b>seals", "foxes"])
        ]
        return {
            "sparse": [
                {"k": k, "score": estimate(top * share, 0.02), "dev_score": top * share}
                | {"control": estimate(0.3 * share), "random": estimate(0.4 * share)}
                | {"features": list(range(700, 700 + k))}
                for k, share in [(1, 0.5), (4, 0.7), (16, 0.9)]
            ],
            "feature_examples": [{"feature": 700 + at, "strongest": strongest} for at in range(4)],
        }

    result = over([lp.Site(layer, "neurons") for layer in range(1, 13)], lp.Site(4, "neurons"))
    other = {"name": "tweets", "rows": 500, "source": None, "settings": {}, "majority_score": 0.2}
    other |= {"shared_texts": 0, "shared_groups": None, "text": "It holds."}
    other["layers"] = [
        where(entry.place)
        | {"score": estimate(0.8), "sparse": {k: estimate(0.3 + k / 50) for k in (1, 4, 16)}}
        for entry in result.layers
    ]
    return revised(result, probes, evaluations=[other])


def sliced(values=("news", "legal", "tweets", "poetry")):
    """The last value is the rarest, and below chance."""

    def parts(entry):
        usual = [
            {
                "value": value,
                "rows": 900 - at,
                "score": estimate(entry["score"]["value"] - 0.1 * (at % 4), 0.03),
            }
            for at, value in enumerate(values[:-1])
        ]
        odd = {"value": values[-1], "rows": 40, "score": estimate(0.05, 0.04), "below_chance": True}
        return {"slices": [part | {"column": "genre", "control": estimate(0.6)} for part in [*usual, odd]]}

    return revised(synthetic.sweep(), parts)


def folds():
    """The cross-validated score, 0.777, is that of no single layer."""
    result = synthetic.sweep()
    chosen = result.at(6).model_dump() | {"score": estimate(0.777, 0.05), "over_majority": estimate(0.613)}
    each = [
        {"layer": layer, "l2": 0.1, "train_rows": 84, "test_rows": 24, "score": 0.7 + at / 30}
        for at, layer in enumerate([6, 5, 6, 7, 6])
    ]
    validation = {"folds": each, "saved_fold": 2, "chosen": chosen | {"slices": []}}
    return revised(result, method={"folds": 5}, cross_validation=validation)


def compared(**results):
    first, second, *_ = results
    layers = {"first_layer": results[first].verdict.layer, "second_layer": results[second].verdict.layer}
    return lp.Comparison(
        runs=[Compared(name=name, result=result) for name, result in results.items()],
        differences=[Difference(first=first, second=second, score=estimate(0.02), **layers)],
    )


KINDS = [heads, heads_and_positions, positions, mlp, named, sparse, sliced, folds]
