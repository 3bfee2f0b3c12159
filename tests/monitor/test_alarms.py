"""One class and one threshold for a probe, wherever they are shown."""

import numpy as np
import pytest

import layerprobe as lp
from tests import tiny
from tests.monitor.texts import QUICK, pair, prompts

FILLERS = "the of and to in is it for on that with as at".split()  # noqa: SIM905


def rows(count, seed=0, names=("harmful", "harmless")):
    """The last word decides the label, and the same word earlier in a text means nothing."""
    source, made = np.random.default_rng(seed), []
    for number in range(count):
        words = [*source.choice(FILLERS, 6), "not", *source.choice(FILLERS, 3), ("not", "you")[number % 2]]
        split = ("train", "dev", "dev", "test")[number // 2 % 4]
        made.append({"text": " ".join(words), "label": names[number % 2], "split": split})
    return made


def sweep(data, model=None, **options):
    return lp.sweep(model or pair(), data, layers=1, pool="last", folds=1, **QUICK | options)


def raised(probe, texts):
    with probe.watching(pair()[0]) as watch:
        pair()[0].generate(**prompts(*texts), max_new_tokens=1)
    return np.array([column is not None for column in watch.alarms])


@pytest.fixture(scope="module")
def run():
    return sweep(rows(480))


def test_the_class_is_asked_for_and_never_the_one_that_sorts_last(run, tmp_path, caplog):
    with pytest.raises(lp.LayerprobeError, match=r"Name the class that raises the alarm.*harmful, harmless"):
        run.probe().calibrate(false_alarms=0.05)
    probe = lp.Probe.load(lp.export(run, tmp_path / "probe.safetensors"))
    assert probe.alarm is None and "Name the class" in caplog.text
    with probe.watching(pair()[0]) as watch, pytest.raises(lp.LayerprobeError, match="Name the class"):
        watch.stopping(threshold=0.9)
    assert probe.calibrate(on="harmful").test_recall.value > 0.9


@pytest.mark.parametrize("names", [("Yes", "no"), (True, False), (1, 0)], ids=str)
def test_a_class_that_is_beyond_doubt_need_not_be_named(names):
    probe = sweep(rows(80, names=names)).probe()
    alarm = probe.calibrate(false_alarms=0.1)
    assert alarm.on.lower() == str(names[0]).lower() and probe.calibrate(on=names[0]) == alarm


def test_a_probe_whose_running_scores_are_of_no_use_raises_its_alarm_at_the_end(run, tmp_path):
    probe = lp.Probe.load(lp.export(run, tmp_path / "probe.safetensors", alarm_on="harmful"))
    assert probe.alarm.at == "end" and probe.alarm.test_recall.value > 0.9
    texts = [row["text"] for row in rows(60, seed=1)]
    finished = [said.probabilities["harmful"] for said in probe.predict(texts, model=pair())]
    found = raised(probe, texts)
    assert np.array_equal(found, np.array(finished) > probe.alarm.threshold) and found[::2].mean() > 0.9
    with probe.watching(pair()[0]) as watch:
        inputs = prompts(texts[0])
        pair()[0](**inputs)
        assert watch.alarms == [inputs.input_ids.shape[1] - 1]
        output = pair()[0].generate(
            **inputs, min_new_tokens=3, max_new_tokens=3, stopping_criteria=watch.stopping()
        )
        assert output.shape[1] == inputs.input_ids.shape[1] + 3


def test_an_alarm_that_catches_almost_nothing_is_refused(run, tmp_path, caplog):
    path = tmp_path / "probe.safetensors"
    with pytest.raises(lp.LayerprobeError, match=r"at any token would catch only \d+%.*min.recall"):
        lp.export(run, path, alarm_on="harmful", at="token")
    assert not path.exists()
    lp.export(run, path, alarm_on="harmful", at="token", min_recall=0)
    assert lp.Probe.load(path).alarm.test_recall.value < 0.2
    coins = np.random.default_rng(0).choice(["yes", "no"], 480)
    noise = sweep([row | {"label": coin} for row, coin in zip(rows(480), coins, strict=True)])
    assert lp.Probe.load(noise.probe().save(path)).alarm is None and "would catch only" in caplog.text


def test_ones_own_harmless_texts_do_not_hide_what_an_alarm_catches(run, tmp_path):
    harmless = [row["text"] for row in rows(40, seed=2)[1::2]]
    alarm = run.probe().calibrate([*harmless, ""], on="harmful", false_alarms=0.05)
    assert (alarm.at, alarm.harmless_texts) == ("end", 20) and alarm.test_recall.value > 0.9
    bare = lp.Probe.load(run.probe().save(tmp_path / "probe.safetensors", calibrate=False), model=pair())
    assert bare.calibrate(harmless, on="harmful", false_alarms=0.05).log_odds == alarm.log_odds


@pytest.mark.parametrize("options", [{"at": "end"}, {"at": "token", "warm_up": 2, "min_recall": 0}], ids=str)
def test_evaluate_gives_the_rates_of_the_alarm_that_watches(run, options, tmp_path):
    path = lp.export(run, tmp_path / "probe.safetensors", alarm_on="harmful", false_alarms=0.3, **options)
    probe, new = lp.Probe.load(path, model=pair()), [row | {"split": "test"} for row in rows(100, seed=3)]
    found = raised(probe, [row["text"] for row in new])
    (evaluation,) = lp.evaluate(probe, new).result.evaluations
    shown = evaluation.layers[0].detection
    assert (shown.positive, shown.threshold) == ("harmful", probe.alarm.log_odds)
    assert shown.recall_at_1_fpr.value == pytest.approx(found[::2].mean())
    assert shown.false_positive_rate.value == pytest.approx(found[1::2].mean()) and found[1::2].any()
    assert f"false-positive rate of {found[1::2].mean():.3f}" in evaluation.text


def test_a_probe_that_cannot_watch_has_an_alarm_for_finished_texts(tmp_path):
    model, data = tiny.model("bert"), rows(160)
    probe = lp.sweep(model, data, layers=1, folds=1, **QUICK).probe()
    alarm = probe.calibrate(on="harmful", false_alarms=0.1, min_recall=0)
    harmless = [row["text"] for row in data if (row["split"], row["label"]) == ("dev", "harmless")]
    assert sum(said.probabilities["harmful"] > alarm.threshold for said in probe.predict(harmless)) == 3
    assert lp.Probe.load(probe.save(tmp_path / "probe.safetensors")).alarm == alarm and alarm.at == "end"
    with pytest.raises(lp.LayerprobeError, match="no running scores"):
        probe.calibrate(at="token")


def test_the_sweep_shows_the_threshold_that_is_exported_and_evaluated(run, tmp_path):
    unnamed = run.result.judged.detection
    assert unnamed.threshold is unnamed.recall_at_1_fpr is None and "--alarm-on" in unnamed.note
    data = rows(480)
    named = sweep([*data, *(row | {"split": "dev"} for row in data[:2])], alarm_on="harmful")
    shown = named.result.judged.detection
    alarm = lp.Probe.load(lp.export(named, tmp_path / "probe.safetensors")).alarm
    assert (shown.positive, alarm.on, alarm.at, alarm.harmless_texts) == ("harmful", "harmful", "end", 120)
    assert shown.threshold == pytest.approx(alarm.log_odds, abs=1e-4)
    again = lp.evaluate(named, data).result.evaluations[0].layers[0].detection
    assert (again.positive, again.threshold) == ("harmful", shown.threshold)
    for found in (shown, again):
        assert found.recall_at_1_fpr.value == alarm.test_recall.value > 0.9
        assert found.false_positive_rate.value == alarm.test_false_alarms.value
