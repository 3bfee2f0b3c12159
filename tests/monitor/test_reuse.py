"""A finished run's probes on new text."""

import json

import numpy as np
import pytest

import layerprobe as lp
from tests import tiny, wired
from tests.internals import methods_paragraph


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
    run = lp.sweep(tiny_gpt2, rows, layers="1,3", controls=1, folds=1, **options)
    tested = [row for row in rows if row["split"] == "test"]
    said = run.probe(3).predict(tested)
    hits = [
        p.label == gold
        for p, gold in zip(said, (label for row in tested for label in row["labels"]), strict=True)
    ]
    assert np.mean(hits) == run.result.at(3).score.value
    assert sum(said[0].probabilities.values()) == pytest.approx(1)


def test_the_wrong_model_is_refused(tiny_gpt2, questions, tmp_path):
    run = lp.sweep(tiny.model(), questions, layers=1, untrained=False, folds=1)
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
    run = lp.sweep(tiny.model(), rows, layers="0,2", pool="last", group="topic", untrained=False, folds=1)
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
        return lp.sweep(
            tiny.model(chat=True), rows, system="s", user="u", layers=0, untrained=False, folds=1
        ).result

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
    lp.sweep(model, data, label="read", layers=1, l2=0.01, folds=1).save(folder)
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
    run = lp.sweep(tiny_gpt2, lp.sample(), label="Number", where="upos=NOUN", layers=1, l2=0.1, folds=1)
    for where in ("Number=Plur", "Number=Sing", "Number=Plur"):
        lp.evaluate(run, lp.sample(), where=where, keep_training_rows=True)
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
    result = lp.sweep(
        (network, tokenizer), questions, layers=0, l2=0.1, untrained=False, folds=1, **options
    ).result
    assert result.method.bos == (result.alignment.samples[0].pieces[0] == "<s>") == expected
    assert ("no BOS" in methods_paragraph(result)) != expected


@pytest.fixture(scope="module")
def reply_run(questions):
    rows = [{"text": "Say it.", "reply": row["text"], "label": row["label"]} for row in questions[:120]]
    return lp.sweep(tiny.model(), rows, text="reply", layers=1, l2=0.1, untrained=False, folds=1)


@pytest.mark.parametrize("empty", ["", "  ", None, float("nan")], ids=repr)
def test_an_empty_text_is_named_and_never_skipped(reply_run, empty):
    for data in (["The dog", empty, "The dogs"], {"reply": ["The dog", empty, "The dogs"]}):
        with pytest.raises(lp.LayerprobeError, match="row 2: the text is missing or empty"):
            reply_run.probe().predict(data)


def test_no_other_column_is_read_in_place_of_the_probes_own(reply_run):
    probe, rows = reply_run.probe(), [{"text": "Is it?", "label": "yes"}, {"text": "It is.", "label": "no"}]
    for attempt in (probe.predict, lambda data: lp.evaluate(reply_run, data)):
        with pytest.raises(lp.LayerprobeError, match=r"trained on those columns.*reply"):
            attempt(rows)
    expected = [said.probabilities for said in probe.predict(["Is it?", "It is."])]
    assert [said.probabilities for said in probe.predict(rows, text="text")] == expected
    both = ({"text": "Other.", "reply": row["text"]} for row in rows)
    assert [said.probabilities for said in probe.predict(both)] == expected


def test_a_probe_of_replies_does_not_silently_read_a_question(questions):
    rows = [{"q": "Say it.", "a": row["text"], "label": row["label"]} for row in questions[:120]]
    run = lp.sweep(
        tiny.model(chat=True), rows, user="q", assistant="a", layers=1, l2=0.1, untrained=False, folds=1
    )
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")]
    chat = [{"messages": [{"role": role, "content": content} for role, content in turns], "label": "no"}]
    for attempt in (run.probe().predict, lambda data: lp.evaluate(run, data)):
        with pytest.raises(lp.LayerprobeError, match=r"read assistant turns.*role"):
            attempt(chat)
    assert [run.probe().predict(chat, role=role)[0].text for role in ("assistant", "user")] == [
        "Hello",
        "Why?",
    ]


def test_a_path_is_never_scored_as_a_text(reply_run, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "b.csv").write_text("reply,note\nIs it so?,a\nIt is so.,b\nreply,note\nWho is?,c\n")
    probe = reply_run.probe()
    assert [said.text for said in probe.predict("d/b.csv")] == ["Is it so?", "It is so.", "Who is?"]
    assert "1 (repeated header rows)" in caplog.text
    for name in ("d/my data.csv", "d/gone", "cat.png", "d"):
        with pytest.raises(lp.LayerprobeError, match="If it is a text"):
            probe.predict(name)
        assert probe.predict(name, format="lines")[0].text == name
    assert probe.predict("yes and/or no.")[0].text == "yes and/or no."


def test_predict_and_evaluate_take_the_long_that_they_advise(reply_run):
    rows = [{"reply": "Is it so? " * 400, "label": "yes"}, {"reply": "It is.", "label": "no"}]
    with pytest.raises(lp.LayerprobeError, match="long"):
        reply_run.probe().predict(rows)
    assert all(said.label for said in reply_run.probe().predict(rows, long="window"))
    assert [bool(said.label) for said in reply_run.probe().predict(rows, long="drop")] == [False, True]
    assert lp.evaluate(reply_run.probe(), rows, long="truncate").result.evaluations[0].rows == 2


def test_training_texts_count_for_nothing_in_an_evaluation(questions):
    coins = np.random.default_rng(0).choice(["a", "b"], 90)
    rows = [
        {"text": f"{row['text']} {n}", "label": coin, "author": f"a{n // 3}"}
        for n, (row, coin) in enumerate(zip(questions, coins, strict=False))
    ]
    splits = {"train": rows[:30], "dev": rows[30:45], "test": rows[45:60]}
    probe = lp.sweep(
        tiny.model(), splits, group="author", layers=1, l2=1e-4, untrained=False, folds=1
    ).probe()
    copies = [row | {"author": "new", "text": f" {row['text']}".replace(" ", "  ")} for row in rows[:30]]
    relatives = [row | {"text": f"{row['text']}!"} for row in rows[:6]]
    leaky, clean = (
        lp.evaluate(probe, data).result.evaluations[0] for data in (copies + relatives + rows[60:], rows[60:])
    )
    assert (leaky.rows, leaky.shared_texts, leaky.shared_groups) == (30, 30, 2)
    assert leaky.layers[0].score.value == clean.layers[0].score.value and "leave those out" in leaky.text
    with pytest.raises(lp.LayerprobeError, match=r"nothing is left to score.*keep.training.rows"):
        lp.evaluate(probe, rows[:30])
    (kept,) = lp.evaluate(probe, rows[:30], keep_training_rows=True).result.evaluations
    assert kept.layers[0].score.value > 0.9 and "flatters" in kept.text


def test_training_states_count_for_nothing_in_an_evaluation(tmp_path):
    source = np.random.default_rng(0)
    states, coins = source.standard_normal((200, 128), dtype=np.float32), source.integers(2, size=200)
    layers, split = {0: states, 1: states[:, ::-1]}, np.repeat(["train", "dev", "test"], [60, 40, 100])
    run = lp.sweep_arrays(layers, coins, split=split, l2=1e-4)
    leaky = np.r_[:60, 100:200]
    for probes in (run, run.probe(1).save(tmp_path / "probe.safetensors")):
        given = {layer: own[leaky].astype(float) for layer, own in layers.items()}
        (evaluation,) = lp.evaluate(probes, given, labels=coins[leaky]).result.evaluations
        assert (evaluation.rows, evaluation.shared_texts) == (100, 60)
        assert evaluation.layers[-1].score.value == run.result.at(1).score.value < 0.65
    with pytest.raises(lp.LayerprobeError, match="nothing is left to score"):
        lp.evaluate(run, {layer: own[:60] for layer, own in layers.items()}, labels=coins[:60])
