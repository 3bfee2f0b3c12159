"""A finished run's probes on new text."""

import json

import numpy as np
import pytest

import layerprobe as lp
from layerprobe.report.methods import methods_paragraph
from tests import tiny, wired


@pytest.fixture(scope="module")
def questions():
    return [
        {"text": text.text, "label": "yes" if text.text.endswith("?") else "no"} for text in lp.sample().texts
    ]


@pytest.mark.parametrize(
    "options",
    [{}, {"align": "mean", "bos": False}, {"probe": "mlp", "hidden": 16}, {"store_dtype": "bfloat16"}],
)
def test_the_probe_reproduces_the_runs_test_score_exactly(tiny_gpt2, options):
    rows = [
        {
            "words": list(t.word_columns["form"]),
            "labels": list(t.word_columns["upos"]),
            "split": "test" if n % 4 else "train",
        }
        for n, t in enumerate(lp.sample().texts[:200])
    ]
    run = lp.sweep(tiny_gpt2, rows, layers="1,3", controls=1, **options)
    tested = [row for row in rows if row["split"] == "test"]
    said = run.probe(3).predict(tested)
    hits = [
        p.label == gold
        for p, gold in zip(said, (label for row in tested for label in row["labels"]), strict=True)
    ]
    assert np.mean(hits) == run.result.at(3).score.value
    assert sum(said[0].probabilities.values()) == pytest.approx(1)


def test_the_wrong_model_is_refused(tiny_gpt2, questions, tmp_path):
    run = lp.sweep(tiny.model(), questions, layers=1, untrained=False)
    with pytest.raises(lp.LayerprobeError, match="not the model that this run probed"):
        run.probe(model=tiny.model(seed=1)).predict("Is it?")
    with pytest.raises(lp.LayerprobeError, match="not the model that this run probed"):
        run.probe(model=tiny.model(activation_function="tanh")).predict("Is it?")
    with pytest.raises(lp.LayerprobeError, match="no layer 2"):
        run.probe(2)
    reopened = lp.load(run.save(tmp_path / "run"))
    with pytest.raises(lp.LayerprobeError, match="made with a loaded model"):
        reopened.probe().predict("Is it?")
    assert reopened.probe(model=tiny.model()).predict("Is it?") == run.probe().predict("Is it?")


def test_evaluation_refits_nothing_and_reports_overlap_and_inversion(questions):
    rows = [row | {"topic": f"t{n // 5}"} for n, row in enumerate(questions)]
    run = lp.sweep(tiny.model(), rows, layers="0,2", pool="last", group="topic", untrained=False)
    flipped = [row | {"label": {"yes": "no", "no": "yes"}[row["label"]]} for row in rows]
    same, opposite = lp.evaluate(
        lp.evaluate(run, rows, name="same"), flipped, name="flipped"
    ).result.evaluations
    for ours, theirs in zip(same.layers, opposite.layers, strict=True):
        assert ours.score.value + theirs.score.value == pytest.approx(1)
        assert ours.auroc.value + theirs.auroc.value == pytest.approx(1)
        assert theirs.inverted and not ours.inverted
    assert same.shared_texts == run.result.data.counts.train == 5 * same.shared_groups
    assert "inverted" in opposite.text
    with pytest.raises(lp.LayerprobeError, match=r"2.*'maybe'"):
        lp.evaluate(run, [rows[0], rows[1] | {"label": "maybe"}])


def test_a_label_stated_only_in_the_system_prompt_is_warned_of(questions):
    def run(system):
        rows = [{"s": system(n % 2), "u": row["text"], "label": n % 2} for n, row in enumerate(questions)]
        return lp.sweep(tiny.model(chat=True), rows, system="s", user="u", layers=0, untrained=False).result

    leaky, fair = run(lambda label: ("You lie.", "You tell truth.")[label]), run(lambda _: "You help.")
    assert any("prompt alone predicts" in warning for warning in leaky.warnings)
    assert not any("prompt alone" in warning for warning in fair.warnings)
    assert leaky.baselines["bag_of_words_conversation"].score.value == 1
    assert leaky.baselines["bag_of_words"].score.value < 0.65


def test_predict_and_evaluate_from_the_command_line(cli, tmp_path):
    model, data, folder = (
        tiny.saved(wired.network(), tmp_path / "model"),
        tmp_path / "data.jsonl",
        tmp_path / "run",
    )
    data.write_text("".join(json.dumps(row) + "\n" for row in wired.sentences(100)))
    lp.sweep(model, data, label="read", layers=1, l2=0.01).save(folder)
    assert [p["label"] for p in json.loads(cli("predict", folder, "w1 w2 w7", "--json")[1])] == [
        "hi",
        "lo",
        "hi",
    ]
    assert "hi" in cli("predict", folder, "w1")[1]
    (runs,) = json.loads(cli("predict", folder, "w1 w2 <b>", "--html", "--class", "hi", "--json")[1])["texts"]
    assert "".join(text for text, _ in runs) == "w1 w2 <b>" and runs[0][1] > 0.9 > 0.1 > runs[2][1]
    assert "&lt;b&gt;" in (folder / "tokens.html").read_text()
    assert cli("predict", folder, "missing.txt")[0] == cli("predict", folder, "missing.xlsx")[0] == 2
    status, printed, _ = cli("evaluate", folder, data, "--name", "again")
    assert status == 0 and "On again" in printed
    assert lp.load(folder).result.evaluations[0].layers[0].score.value == 1


def test_a_new_filter_adds_to_the_runs_and_unnamed_sets_are_all_kept(tiny_gpt2):
    run = lp.sweep(tiny_gpt2, lp.sample(), label="Number", where="upos=NOUN", layers=1, l2=0.1)
    for where in ("Number=Plur", "Number=Sing", "Number=Plur"):
        lp.evaluate(run, lp.sample(), where=where)
    nouns = [
        n for n, tag in zip(*map(lp.sample().per_word, ("Number", "upos")), strict=True) if tag == "NOUN"
    ]
    found = {evaluation.name: evaluation.rows for evaluation in run.result.evaluations}
    assert found == {"sample": nouns.count("Plur"), "sample (2)": nouns.count("Sing")}
    singular, plural = run.result.evaluations
    assert (plural.settings["label"], plural.settings["where"]) == ("Number", ["upos=NOUN", "Number=Plur"])
    assert (singular.majority_score, plural.majority_score) == (1, 0)


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("bpe", {}, True),
        ("bpe", {"bos": False}, False),
        ("bpe", {"bos": False, "chat": True}, True),  # the template has its own
        ("wordpiece", {}, True),  # and so has this tokenizer
        ("wordpiece", {"bos": False}, True),
    ],
)
def test_a_run_records_whether_the_model_saw_a_bos(questions, kind, options, expected):
    network, tokenizer = tiny.model()[0], tiny.tokenizer(kind)
    tokenizer.chat_template = tiny.CHAT_TEMPLATE
    result = lp.sweep((network, tokenizer), questions, layers=0, l2=0.1, untrained=False, **options).result
    assert result.method.bos == (result.alignment.samples[0].pieces[0] == "<s>") == expected
    assert ("no BOS" in methods_paragraph(result)) != expected
