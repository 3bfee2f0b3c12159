import json

import numpy as np
import pytest
import torch

import layerprobe as lp
from tests import tiny, wired
from tests.internals import erasure as erasure_findings
from tests.internals import write_report


def swept(label):
    return lp.sweep(wired.network(), wired.sentences(), label=label, l2=0.01, folds=1)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("method", ["leace", "mean", "inlp"])
def test_of_two_decodable_properties_only_the_one_that_is_read_is_used(method):
    read, idle = (lp.erase(swept(label), method=method).result for label in ("read", "idle"))
    assert read.at(1).score.value == idle.at(1).score.value == 1
    assert (read.verdict.causal, idle.verdict.causal) == ("used", "no_effect_found")
    assert "unused" not in idle.findings["erasure"]
    assert [entry.layers for entry in read.erasure] == [[0], [1], [2]]
    for entry in read.erasure:
        assert entry.beats_controls and entry.probe_before == 1 and entry.kl.low > 0.3
        # Without the property, the model no longer knows which half comes next: one bit.
        assert method != "leace" or entry.increase.value == pytest.approx(0.9 * np.log(2), abs=0.15)
        assert bool(entry.rounds) == (method == "inlp")


def test_layers_tried_one_by_one_are_still_corrected_together():
    run = swept("read")
    alone = lp.erase(run, layers=0).result.erasure[0]
    both = lp.erase(run, layers=1).result.erasure
    assert alone.p_value == alone.uncorrected_p
    assert min(entry.p_value for entry in both) == pytest.approx(
        2 * min(entry.uncorrected_p for entry in both)
    )
    assert len(lp.erase(run, layers=1).result.erasure) == 2


def test_a_scrub_fits_each_eraser_on_states_already_scrubbed():
    run = lp.erase(lp.erase(swept("read"), layers=1), layers="0,1", scrub=True)
    assert run.result.erasure[-1].layers == [0, 1] and run.result.erasure[-1].beats_controls
    network, _ = wired.network()
    states = network.transformer.wte.weight.detach()[: wired.WORDS]
    scrubbed = run.eraser(0, scrub=True)(states)
    assert run.eraser(1).shift(states)[:, 0].abs().mean() > 0.9
    assert run.eraser(1, scrub=True).shift(scrubbed)[:, 0].abs().mean() < 0.2


def test_the_check_uses_rows_that_the_eraser_never_saw():
    """With too few rows to fit on, erasure is perfect on those rows and poor on new ones."""
    (entry,) = lp.erase(swept("read"), layers=0, method="mean", fit_words=600).result.erasure
    assert entry.fitted_rows == 600 and entry.probe_after > entry.probe_chance + 0.05
    assert entry.surviving_share == pytest.approx(
        (entry.probe_after - entry.probe_chance) / (1 - entry.probe_chance)
    )


def test_the_base_loss_is_the_models_own():
    network, tokenizer = wired.network()
    run = lp.erase(swept("read"), layers=2, measure_tokens=10**6)
    rows, (header, predictions) = wired.sentences(), run.outcome.predictions
    tested = np.array([row[header.index("text")] for row in predictions]).reshape(-1, len(rows[0]["words"]))
    ids = torch.tensor([[wired.WORDS, *tokenizer.convert_tokens_to_ids(list(words))] for words in tested])
    assert run.result.erasure[0].base == pytest.approx(network(ids, labels=ids).loss.item(), abs=1e-4)


def test_a_users_metric():
    def upper_half_loss(model, tokenizer):
        ids = torch.tensor([[wired.WORDS, word] for word in range(1, 120, 2)])
        return -model(ids).logits[:, -1].softmax(1)[:, wired.WORDS // 2 :].sum(1).log()

    (entry,) = lp.erase(swept("read"), layers=1, metric=upper_half_loss).result.erasure
    assert (entry.metric, entry.measured_rows, entry.beats_controls, entry.kl) == (
        "upper_half_loss",
        60,
        True,
        None,
    )
    assert lp.erase(swept("read"), layers=1, metric=lambda *_: 1.0).result.verdict.causal == "untested"
    with pytest.raises(lp.LayerprobeError, match="metric must return"):
        lp.erase(swept("read"), metric=lambda *_: "fine")


def test_a_masked_model_is_measured_on_masked_tokens():
    run = lp.sweep(tiny.model("bert", head="MaskedLM"), lp.sample(), label="upos", layers=2, l2=0.1, folds=1)
    (entry,) = lp.erase(run, measure_tokens=100).result.erasure
    assert entry.metric == "masked_token_loss" and 90 < entry.measured_rows <= 100
    assert entry.rank == len(run.result.data.classes) - 1
    assert sum(damage.rows for damage in entry.by_class) == entry.measured_rows


@pytest.mark.parametrize("first_class", [0, 1])
def test_a_classifier_is_measured_on_its_own_task(first_class):
    network, tokenizer = pair = tiny.model("bert", head="SequenceClassification")
    if first_class:
        network.config.id2label = {0: "1", 1: "2"}
    texts = [text.text for text in lp.sample().texts]
    with torch.no_grad():
        logits = network(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        network.classifier.bias[1] -= (logits[:, 1] - logits[:, 0]).median()
        answers = network(**tokenizer(texts, padding=True, return_tensors="pt")).logits.argmax(1)
    answers = (answers + first_class).tolist()
    for labels, metric in ((answers, "task_loss"), ([len(text) % 2 for text in texts], "own_answer_loss")):
        run = lp.sweep(
            pair,
            list(zip(texts, labels, strict=True)),
            layers=tiny.DEPTH,
            pool="first",
            untrained=False,
            folds=1,
        )
        (entry,) = lp.erase(run).result.erasure
        assert entry.metric == metric and entry.base_accuracy > 0.97 and entry.kl.value > 0


def test_leace_erases_a_number():
    rows = [{"text": text.text, "size": len(text.text) + 0.5} for text in lp.sample().texts]
    run = lp.sweep(tiny.model(head="CausalLM"), rows, label="size", layers=1, untrained=False, folds=1)
    with pytest.raises(lp.LayerprobeError, match='only `method="leace"`'):
        lp.erase(run, method="inlp")
    (entry,) = lp.erase(run).result.erasure
    assert entry.rank == 1 and entry.probe_after < entry.probe_before


@pytest.mark.figures
def test_changes_and_failures_are_named_and_leave_the_run_as_it_was(
    tmp_path, cli, monkeypatch, quick_reports
):
    model, data, folder = (
        tiny.saved(wired.network(), tmp_path / "model"),
        tmp_path / "data.jsonl",
        tmp_path / "run",
    )
    data.write_text("".join(json.dumps(row) + "\n" for row in wired.sentences()))
    lp.sweep(model, data, label="read", layers=1, l2=0.01, folds=1).save(folder)
    before = snapshot(folder)

    def refused(message, *arguments):
        status, _, errors = cli(*arguments)
        assert status == 2 and message in errors and snapshot(folder) == before

    refused("no class 'high'. Did you mean 'hi'?", "steer", folder, "--source", "lo", "--target", "high")
    refused("no layer 9", "erase", folder, "--layers", "9")
    moved = data.rename(tmp_path / "moved.jsonl")
    refused("if it moved, give --data", "erase", folder)
    data.write_text(moved.read_text().replace('"hi"', '"lo"', 1))
    refused("has changed since this run", "erase", folder)
    network, tokenizer = wired.network()
    headless = tiny.saved((network.transformer, tokenizer), tmp_path / "headless")
    refused("without a head", "erase", folder, "--data", moved, "--model", headless)
    network.transformer.ln_f.bias.data += 1
    other = tiny.saved((network, tokenizer), tmp_path / "other")
    refused("is not the model that this run probed", "erase", folder, "--data", moved, "--model", other)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(erasure_findings, "_finding", lambda *_: 1 / 0)
        lp.erase(folder, data=moved)
    assert snapshot(folder) == before

    other_process = lp.load(folder)
    status, printed, _ = cli("erase", folder, "--data", moved)
    assert status == 0 and "The model uses read" in printed
    lp.steer(other_process, source="lo", target="hi", data=moved, generations=1)
    result = lp.load(folder).result
    assert result.verdict.causal == "used" and result.erasure and result.steering
    assert result.verdict.text in (folder / "report.html").read_text()
    write_report(result, tmp_path)  # the real one
    assert (tmp_path / "figures" / "erasure.png").exists()
    assert "Steering" in (tmp_path / "report.html").read_text()
    generations = [
        json.loads(line) for line in (folder / "generations" / f"{result.steering[0].id}.jsonl").open()
    ]
    assert [line["dose"] for line in generations] == [-2, -1, 0, 1, 2]


def test_a_model_without_a_head_is_refused():
    run = lp.sweep(tiny.model("t5"), lp.sample(), label="upos", layers=1, l2=0.1, folds=1)
    with pytest.raises(lp.LayerprobeError, match="no head to measure"):
        lp.erase(run)


def test_each_entry_keeps_its_own_erasers():
    quick = {"draws": 2, "measure_tokens": 50, "fit_words": 600}
    run = lp.erase(swept("read"), layers="0,1", scrub=True, **quick)
    upper = run.eraser(1, scrub=True).to_bytes()
    lp.erase(run, layers="1,2", scrub=True, **quick)
    with pytest.raises(lp.LayerprobeError, match=r"several erasers.*leace-scrub-0_1, leace-scrub-1_2"):
        run.eraser(1, scrub=True)
    assert run.eraser(1, id="leace-scrub-0_1").to_bytes() == upper
    first = lp.erase(run, layers=2, **quick).eraser(2).to_bytes()
    lp.erase(run, layers=2, seed=1, **quick)
    assert run.eraser(id="leace-layer2").to_bytes() == first != run.eraser(id="leace-layer2-seed1").to_bytes()
    with pytest.raises(lp.LayerprobeError, match="no eraser at layer 2 with method 'inlp'"):
        run.eraser(2, method="inlp")


def test_a_request_gets_the_only_edit_that_fits_it():
    quick = {"draws": 2, "fit_words": 600}
    run = lp.erase(swept("read"), layers=2, method="mean", measure_tokens=50, **quick)
    assert run.result.verdict.layer != 2 and run.eraser(2).method == run.eraser().method == "mean"
    with pytest.raises(lp.LayerprobeError, match="no eraser at layer 2 with method 'leace'"):
        run.eraser(2, method="leace")
    lp.erase(run, layers="1,2", scrub=True, measure_tokens=50, **quick)
    assert (run.eraser(1).method, run.eraser(2).method) == ("leace", "mean")
    with pytest.raises(lp.LayerprobeError, match=r"several erasers\. Choose with layer=: 1, 2"):
        run.eraser()
    assert lp.erase(run, layers=2, measure_tokens=50, **quick).eraser(2).method == "leace"
    lp.steer(run, source="lo", target="hi", layers=2, doses=1, generations=0, **quick)
    assert run.direction().layer == 2


def sample_rows(kind):
    """Texts, words or conversations, with a label that the states hold."""
    rows = []
    for number, text in enumerate(lp.sample().texts[:120]):
        words = [*text.text.split()[:8], ("indeed", "unbelievably")[number % 2]]
        said, label = " ".join(words), ("short", "long")[number % 2]
        turns = [{"role": "user", "content": said}, {"role": "assistant", "content": "I see"}]
        by_word = {"words": words, "label": [("short", "long")[len(word) > 4] for word in words]}
        rows.append(
            {"label": label} | {"text": {"text": said}, "chat": {"messages": turns}, "word": by_word}[kind]
        )
    return rows


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(("text", {"pool": pool}) for pool in ("last", "mean", "max")),
        *(("word", {"align": align}) for align in ("last", "first", "mean")),
        ("chat", {"pool": "last", "role": "user"}),
    ],
)
def test_edits_are_fitted_on_the_rows_that_the_probe_read(kind, options):
    pair, rows = tiny.model(head="CausalLM", chat=True), sample_rows(kind)
    splits = {"train": rows[:80], "dev": rows[80:90], "test": rows[90:]}
    run = lp.sweep(pair, splits, layers=1, l2=0.1, untrained=False, folds=1, **options)
    (entry,) = lp.erase(run, draws=2, measure_tokens=20).result.erasure
    lp.steer(run, source="short", target="long", doses=1, draws=2, generations=0)
    unit = "word" if kind == "word" else "sentence"
    states = torch.as_tensor(np.asarray(lp.extract(pair, rows[:80], layers=[1], unit=unit, **options)[1]))
    is_long = np.hstack([row["label"] for row in rows[:80]]) == "long"
    gap, left = (some[is_long].mean(0) - some[~is_long].mean(0) for some in (states, run.eraser()(states)))
    assert entry.fitted_rows == len(states) and left.norm() < 1e-3 * gap.norm()
    torch.testing.assert_close(run.direction().vector, gap, atol=1e-3, rtol=1e-3)


def test_a_property_of_the_last_word_is_erased_there():
    """The earlier words tell the label too, by `idle`, and would drown the last word in a fit on all tokens."""
    source, rows = np.random.default_rng(0), []
    for label in source.integers(2, size=600):
        earlier = 4 * source.integers(50, size=7) + 2 * label + source.integers(2, size=7)
        last = 2 * source.integers(100) + label
        rows.append({"text": " ".join(f"w{n}" for n in (*earlier, last)), "label": ("lo", "hi")[label]})
    run = lp.sweep(wired.network(), rows, layers=1, pool="last", l2=0.01, untrained=False, folds=1)
    (entry,) = lp.erase(run, on=wired.pairs(), positions="last", draws=4).result.erasure
    assert entry.beats_controls and entry.probe_before == 1 and entry.surviving_share < 0.4
    assert entry.increase.value == pytest.approx(entry.base_margin.value, rel=0.2)


def test_rows_that_are_all_alike_give_nothing_to_erase():
    rows = [row | {"text": row["text"] + " ."} for row in sample_rows("text")]
    run = lp.sweep(
        tiny.model("llama", head="CausalLM"), rows, layers=0, pool="last", untrained=False, folds=1
    )
    result = lp.erase(run, draws=2, measure_tokens=200).result
    assert result.erasure[0].rank == 0 and result.verdict.causal != "used"
