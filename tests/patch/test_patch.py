"""What `patch` finds in a model whose wiring is known, and what it says when it cannot."""

import csv
import json

import numpy as np
import pytest

import layerprobe as lp
from tests import tiny, wired_patching
from tests.internals import Effects, Folds, Judge, Measurements, Patch, owned_files, render_report, route

SUBJECT, LAST = 1, 3
PAIRS = wired_patching.pairs()


@pytest.fixture(scope="module")
def wired():
    return wired_patching.network()


@pytest.fixture(scope="module")
def run(wired):
    return lp.patch(wired, PAIRS, method="mean,probe")


def cells(result, method):
    return {(cell.layer, cell.position): cell for cell in result.patching if cell.method == method}


@pytest.mark.parametrize("method", ["whole", "mean", "probe"])
def test_a_planted_hand_over_is_found(run, method):
    gap, found = run.result.patch_summary.gap.value, cells(run.result, method)
    carrying = {(0, SUBJECT), (1, SUBJECT), (2, LAST), (3, LAST)}
    assert len(found) == 16 and gap > 5
    assert {place for place, cell in found.items() if abs(cell.effect.value) > gap / 10} == carrying
    for place in carrying:
        assert (
            found[place].reliable and found[place].effect.value > 0.7 * gap and not found[place].outdoes_whole
        )
        random = found[place].random_effect  # not zero: any long shift makes the model less sure
        assert random is None if method == "whole" else abs(random.value) < gap / 5


def test_the_result_says_where_it_starts_and_where_it_moves(run):
    result, summary = run.result, run.result.patch_summary
    assert [(stage.position, stage.layers) for stage in summary.route] == [(SUBJECT, [0, 1]), (LAST, [2, 3])]
    assert "starts at position 1 (“s0” / “s1”)" in result.findings["patching"]
    assert "moves to the last position (“end”)" in result.findings["patching"]
    assert (result.verdict.level, result.verdict.causal, result.layers) == ("untested", "used", [])
    assert summary.accuracy.value == 1 and summary.judged == "mean" and not result.warnings


@pytest.mark.parametrize(
    ("subject", "last", "stages"),
    [
        ([4, 2.0, 2.1, 2.0, 2.1], [0, 2.1, 2.0, 2.1, 2.0], [(SUBJECT, [0, 2, 4])]),
        ([4, 2.0, 2.1, 2.0, 0.0], [0, 2.1, 2.0, 2.1, 4.0], [(SUBJECT, [0, 2]), (LAST, [3, 4])]),
        ([4, 1.0, 4.0], [0, 3.0, 0.0], [(SUBJECT, [0]), (LAST, [1]), (SUBJECT, [2])]),
    ],
)
def test_a_near_tie_is_not_called_a_move(subject, last, stages):
    def cell(layer, position, effect):
        estimate = lp.Estimate(value=effect, low=effect - 0.5, high=effect + 0.5)
        return Patch(layer=layer, position=position, method="whole", pairs=20, effect=estimate, reliable=True)

    whole = [
        cell(layer, position, effect)
        for layer, effects in enumerate(zip(subject, last, strict=True))
        for position, effect in zip((SUBJECT, LAST), effects, strict=True)
    ]
    assert [(stage.position, stage.layers) for stage in route(whole)] == stages


def test_a_planted_head_is_found_and_its_idle_twin_is_not(wired):
    run = lp.patch(wired, PAIRS, site="heads")
    result = run.result
    acting = {(c.place, c.position, c.method) for c in result.patching if c.reliable and c.effect.value > 0.5}
    assert acting == {(lp.Site(2, "head", 2), LAST, method) for method in ("whole", "mean")}
    assert (result.verdict.place, result.verdict.causal) == (lp.Site(2, "head", 2), "used")
    assert "head 2 of layer 2 at the last position" in result.findings["patching"]
    assert "Every head" in run._repr_html_() and run.plot("heads").axes


def reverse(pair):
    sides = {"base": "source", "source": "base", "base_next": "source_next", "source_next": "base_next"}
    return pair | {name: pair[other] for name, other in sides.items()}


@pytest.mark.parametrize("verbs", [1, 3])
def test_pairs_in_both_directions_give_what_they_give_in_one(wired, verbs):
    ends = [wired_patching.VERBS[number // 2 % verbs] for number in range(len(PAIRS))]
    alike = [
        pair | {"base_next": f" {a}", "source_next": f" {b}"}
        for pair, (a, b) in zip(PAIRS, ends, strict=True)
    ]
    options = {"layers": 0, "positions": SUBJECT, "method": "mean,probe"}
    expected = lp.patch(wired, alike, **options).result
    assert (expected.patch_summary.turned, expected.verdict.causal) == (0, "used")
    for turned in (range(1, 20, 2), (2, 3, 8, 9, 14, 15)):  # the second are all the pairs of one verb
        mixed = [reverse(pair) if number in turned else pair for number, pair in enumerate(alike)]
        result = lp.patch(wired, mixed, **options).result
        assert (result.patch_summary.judged, result.verdict.causal) == ("mean", "used")
        assert f"two classes ({len(turned)} of 20 were written the other way round" in result.verdict.text
        for found, wanted in zip(result.patching, expected.patching, strict=True):
            assert found.effect.value == pytest.approx(wanted.effect.value, abs=1e-3)


def facts(subjects):
    return [
        {
            "base": f"f{n % 10} s{a}",
            "source": f"f{n % 10} s{b}",
            "base_next": f" s{a}",
            "source_next": f" s{b}",
        }
        | {"group": n}
        for n, (a, b) in enumerate(subjects)
    ]


@pytest.mark.parametrize(
    "subjects",
    [
        [(2 * n, 2 * n + 1) for n in range(20)],
        [(n, (n + step) % 16) for step in (1, 3) for n in range(16)],  # these could be coloured odd and even
        [(n % 3, (n + 1) % 3) for n in range(21)],
        [(2 * (n % 2), 2 * (n % 2) + 1) for n in range(20)],
    ],
    ids=["facts", "a ring of facts", "three classes", "two properties"],
)
def test_pairs_that_are_not_two_classes_are_judged_on_whole_states(subjects):
    result = lp.patch(wired_patching.lookup(), facts(subjects), layers=0).result
    summary = result.patch_summary
    assert (summary.two_classes, summary.judged, result.verdict.causal) == (False, "whole", "used")
    assert summary.judged_patch.effect.value == pytest.approx(summary.gap.value, rel=1e-3)
    assert "not two classes" in result.verdict.text and "judged on whole states" in result.verdict.text


def test_two_classes_that_share_no_direction_are_judged_on_whole_states():
    model, tokenizer = wired_patching.lookup()
    for parity, verb in enumerate(tokenizer.convert_tokens_to_ids(["is", "are"])):
        model.lm_head.weight.data[verb, parity : wired_patching.SUBJECTS : 2] = 1
    ends = {"base_next": " is", "source_next": " are"}
    pairs = [pair | ends for pair in facts([(2 * n, 2 * n + 1) for n in range(20)])]
    result = lp.patch((model, tokenizer), pairs, layers=0).result
    assert abs(cells(result, "mean")[0, 1].effect.value) < 1e-3 and result.verdict.causal == "used"
    assert "the mean difference does not reliably carry the effect" in result.verdict.text


def test_no_direction_is_fitted_on_a_text_that_it_is_tested_on():
    pairs = [
        {"base": "f0 s0", "source": f"f0 s{n}", "base_next": " s0", "source_next": f" s{n}", "group": n}
        for n in range(1, 21)
    ]
    result = lp.patch(wired_patching.lookup(), pairs, layers=0).result
    assert cells(result, "mean")[0, 1].effect.value == 0 < cells(result, "whole")[0, 1].effect.low


def test_where_nothing_acts_no_effect_is_found(wired):
    result = lp.patch(wired, PAIRS, layers="2-3", positions=SUBJECT).result
    assert result.verdict.causal == "no_effect_found" and not result.patch_summary.route


def test_das_finds_the_planted_direction_and_is_flagged_where_it_makes_a_path_of_its_own(wired):
    """At layer 1 the last word holds an idle copy, and DAS ties that to the feature that the output reads."""
    result = lp.patch(wired, PAIRS, method="das", layers=1, positions=[SUBJECT, LAST]).result
    (real, illusory), gap = cells(result, "das").values(), result.patch_summary.gap.value
    assert real.effect.value > 0.7 * gap and real.control_effect.value == 0 and real.selectivity.above_zero
    assert illusory.effect.low > gap / 10 > abs(cells(result, "whole")[1, LAST].effect.value)
    assert (real.outdoes_whole, illusory.outdoes_whole) == (False, True)
    assert "outdoes the whole state in 1 cell: layer 1 at position 3" in result.findings["outdoes_whole"]
    assert "<b>!</b>" in render_report(result)
    assert result.patch_summary.judged_patch.position == SUBJECT and result.verdict.causal == "used"


def test_a_direction_is_not_used_where_the_whole_state_does_nothing():
    groups = np.arange(20)
    nothing, strong = np.zeros((1, 20)), np.full((1, 20), 5.0)
    effects = {"whole": Effects(nothing), "das": Effects(strong, random=nothing, control=nothing)}
    measured = Measurements([(lp.Site(0), 0)], strong > 0, groups % 8, effects)
    chosen = Judge(Folds.of(list(map(str, groups)), 0), np.ones(40), [0], 0).chosen(measured, "das")
    assert chosen.outdoes_whole and not chosen.reliable


def test_five_groups_are_enough_for_a_verdict(wired):
    pairs = [pair | {"group": number % 5} for number, pair in enumerate(PAIRS)]
    result = lp.patch(wired, pairs, layers=0).result
    assert (result.verdict.causal, result.method.folds, result.warnings) == ("used", 4, [])


def test_das_moves_a_model_that_knows_nothing_and_its_control_shows_it():
    ends = {"base_next": " is", "source_next": " are"}
    pairs = [{"base": f"{number} the", "source": f"{number} a", **ends} for number in range(12)]
    options = {"method": "das", "layers": tiny.DEPTH, "positions": 1}
    result = lp.patch(tiny.model("gpt2", head="CausalLM"), pairs, **options).result
    cell = cells(result, "das")[tiny.DEPTH, 1]
    assert cell.effect.above_zero and cell.control_effect.above_zero
    assert cell.selectivity.value == pytest.approx(cell.effect.value - cell.control_effect.value)
    assert result.verdict.causal == "untested"


@pytest.mark.parametrize("groups", [4, 5, 6, 19])
def test_each_pair_is_tested_once_and_no_group_is_on_two_sides(groups):
    names = np.arange(3 * groups) % groups
    folds = Folds.of(list(map(str, names)), seed=0)
    splits = [folds.split(fold) for fold in range(folds.count)]
    assert (sum(test for _, _, test in splits) == 1).all()
    for parts in splits:
        own = [set(names[part]) for part in parts]
        assert all(own) and sum(map(len, own)) == groups


def test_the_best_of_many_cells_of_noise_is_not_an_effect():
    source, groups, count = np.random.default_rng(0), np.arange(60) // 3, 50
    judge = Judge(Folds.of(list(map(str, groups)), 0), np.ones(120), [0], 0)
    places, present = [(lp.Site(layer), 0) for layer in range(count)], np.ones((count, 60), dtype=bool)
    chosen = []
    for _ in range(100):
        noise = Effects(source.normal(size=(count, 20))[:, groups])  # a group's pairs are copies of one
        chosen.append(judge.chosen(Measurements(places, present, groups % 8, {"whole": noise}), "whole"))
    assert sum(cell.reliable for cell in chosen) <= 7
    assert abs(np.mean([cell.effect.value for cell in chosen])) < 0.1  # chosen on test, it would be 0.5


def test_a_model_that_cannot_do_the_task_is_not_judged(wired, caplog):
    backwards = [pair | {"base_next": " are", "source_next": " is"} for pair in PAIRS]
    result = lp.patch(wired, backwards, layers=0).result
    assert result.verdict.causal == "untested" and "cannot do this task unedited" in result.verdict.text
    assert "its accuracy is 0%" in result.warnings[0] and result.warnings[0] in caplog.text


def test_few_pairs_get_a_map_and_no_verdict(wired):
    result = lp.patch(wired, PAIRS[:3]).result
    assert result.verdict.causal == "untested" and "Intervals need 10 pairs in 5 groups" in result.warnings[0]
    assert len(result.patch_summary.route) == 2 and "these pairs alone" in result.findings["patching"]
    single = lp.patch(wired, PAIRS[:1]).result
    assert {cell.method for cell in single.patching} == {"whole"} and "only one group" in single.warnings[0]


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        (PAIRS[:1], {"method": "probe"}, "only one group"),
        (PAIRS, {"method": "pca"}, "choose from whole, mean, probe, das"),
        (PAIRS, {"positions": 4}, "regions 0 to 3"),
        (PAIRS, {"layers": 0, "site": "mlp"}, "Layer 0 has no MLP"),
        (
            [PAIRS[0] | {"base_next": " was", "source_next": " were"}],
            {},
            "same on both sides to .* tokenizer",
        ),
        ([PAIRS[0] | {"base": ["s0", ""], "source": ["", "s1"]}], {}, "do not align: each region"),
        ([PAIRS[0] | {"base": ["the " * 1024, "s0"], "source": ["the", "s1"]}], {}, "reads 1,024"),
    ],
)
def test_what_cannot_be_patched_is_refused(wired, pairs, options, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.patch(wired, pairs, **options)


def test_a_model_must_be_causal_and_have_its_head():
    with pytest.raises(lp.LayerprobeError, match="is not a causal model"):
        lp.patch(tiny.model("bert", head="MaskedLM"), PAIRS)
    with pytest.raises(lp.LayerprobeError, match="has no language-model head"):
        lp.patch(tiny.model("gpt2"), PAIRS)


@pytest.mark.parametrize(
    "use",
    [
        lp.erase,
        lambda run: lp.steer(run, source="base", target="source"),
        lambda run: lp.evaluate(run, "sample:"),
        lambda run: lp.compare({"one": run, "other": run}),
        lambda run: lp.export(run, "direction.gguf"),
        lp.Run.probe,
        lp.Run.eraser,
        lp.Run.direction,
        lambda run: run.result.at(0),
    ],
)
def test_what_needs_probes_refuses_the_run(run, use):
    with pytest.raises(lp.LayerprobeError, match="was made by patch"):
        use(run)


def test_the_command_makes_a_run_like_any_other(wired, cli, tmp_path):
    model, file, out = tiny.saved(wired, tmp_path / "wired"), tmp_path / "number.jsonl", tmp_path / "run"
    hostile = [pair | {side: ["=<img>", *pair[side][1:]] for side in ("base", "source")} for pair in PAIRS]
    file.write_text("\n".join(map(json.dumps, hostile)))
    status, printed, _ = cli("patch", model, file, "--out", out, "--layers", "1-2", "--json")
    stored = json.loads((out / "results.json").read_text())
    assert status == 0 and json.loads(printed) == stored and stored["method"]["study"] == "patch"
    assert {"layer", "position", "method", "effect", "random_effect", "site", "index"} <= set(
        stored["patching"][0]
    )
    with (out / "patching.csv").open() as table:
        rows = list(csv.DictReader(table))
    assert [float(row["effect"]) for row in rows] == [cell["effect"]["value"] for cell in stored["patching"]]
    page = (out / "report.html").read_text()
    assert (
        rows[0]["example_base"] == "'=<img>" and "<img>" not in page and "interchange interventions" in page
    )

    assert "already holds a run" in cli("patch", model, file, "--out", out)[2]
    assert "was made by patch" in cli("predict", out, "the s0")[2]
    ticks = lp.load(out).plot().axes[0].get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["=<img>", "s0 /\ns1", "f0 /\nf0 f0", "end"]
    status, printed, _ = cli("report", out, "--full")
    assert status == 0 and "the property starts at" in printed and "Mean difference: random" in printed

    written = {path.relative_to(out).as_posix() for path in out.rglob("*.*") if path.name[0] != "."}
    assert written - set(owned_files(out)) == {
        "results.json",
        "predictions.csv",
    }  # so --overwrite leaves none


@pytest.mark.checkpoint
def test_gpt2_hands_number_over_from_the_subject_to_the_last_word(real_data):
    suite = real_data / "syntaxgym/number_prep.json"
    result = lp.patch("gpt2", suite, layers="2,11", positions="1,4", limit=19, draws=3).result
    gap = result.patch_summary.gap.value
    for method in ("whole", "mean"):
        share = {place: cell.effect.value / gap for place, cell in cells(result, method).items()}
        assert share[2, 1] > 0.7 > 0.1 > share[2, 4] and share[11, 4] > 0.7 > 0.1 > share[11, 1]
    assert [stage.position for stage in result.patch_summary.route] == [1, 4]
    assert result.verdict.causal == "used"
