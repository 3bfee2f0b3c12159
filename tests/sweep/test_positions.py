"""Reading at a row's neighbours, and where its word is hidden."""

import numpy as np
import pytest
import torch

import layerprobe as lp
from tests import tiny, wired
from tests.internals import SweepSettings, prepare, run_extractions, sweep_extractions


def labelled_by_the_word_two_before(count=200):
    return [{"words": row["words"], "y": ["lo", "lo", *row["idle"][:-2]]} for row in wired.sentences(count)]


@pytest.fixture(scope="module")
def planted_run():
    return lp.sweep(
        wired.network(), labelled_by_the_word_two_before(), label="y", offsets="-3..1", layers=[0, 1], folds=1
    )


def test_a_planted_position_is_found_on_the_same_rows(planted_run):
    result = planted_run.result
    assert (result.verdict.offset, result.verdict.level) == (-2, "selective")
    assert {entry.offset for entry in result.layers if entry.score.value > 0.7} == {-2}
    assert sum(result.data.counts.model_dump().values()) == 200 * 6 and result.data.dropped == 200 * 4
    assert len({sum(one.support for one in entry.per_class) for entry in result.layers}) == 1


def test_the_control_and_the_baselines_read_the_same_neighbour(planted_run):
    result = planted_run.result
    assert all(entry.control.value > 0.6 for entry in result.layers)
    assert result.baselines["lookup"].score.value > 0.9


def test_the_probe_of_a_position_predicts_and_is_evaluated_there(planted_run):
    labels = [prediction.label for prediction in planted_run.probe().predict("w2 w0 w5 w5 w5")]
    assert labels == [None, None, "hi", "lo", "lo"]
    evaluated = lp.evaluate(planted_run, labelled_by_the_word_two_before(260)[200:]).result.evaluations[0]
    assert evaluated.rows == 60 * 6
    assert {entry.offset for entry in evaluated.layers if entry.score.value > 0.7} == {-2}


def test_the_neighbours_of_a_target_word_are_read_too():
    rows = [{"text": " ".join(row["words"]), "at": 5, "y": row["idle"][6]} for row in wired.sentences(300)]
    verdict = lp.sweep(
        wired.network(), rows, label="y", span="at", index_from=0, offsets=[-1, 1], layers=0, folds=1
    ).result.verdict
    assert verdict.offset == 1 and verdict.level in ("decodable", "selective")


def test_neighbours_need_no_second_pass(empty_cache, caplog):
    model, data = wired.network(), labelled_by_the_word_two_before(40)
    lp.sweep(model, data, label="y", layers=0, folds=1)
    with caplog.at_level("INFO", logger="layerprobe"):
        lp.sweep(model, data, label="y", layers=0, offsets=-1, folds=1)
    assert "already in the store" in caplog.text


def test_a_masked_word_is_read_at_one_mask_token(empty_cache):
    network, tokenizer = tiny.model("bert")
    corpus = lp.read("sample:", limit=12)
    settings = SweepSettings.of(
        {"label": "upos", "mask": True, "offsets": 1, "layers": 2, "untrained": False}
    )
    prepared = prepare((network, tokenizer), corpus, settings)
    (states,) = run_extractions(sweep_extractions(prepared, settings))
    source = prepared.source(states, prepared.at_every_offset(states.sites))
    at_word, at_next = (source.features(site)[np.arange(len(prepared.targets))] for site in source.sites)
    hidden_pieces = []
    for row in range(0, len(prepared.targets), 5):
        passage = prepared.targets.passages[prepared.targets.span_owners()[prepared.targets.spans[row, 0], 0]]
        encoded = tokenizer(passage.text, return_offsets_mapping=True)
        own, following = (
            [at for at, (first, last) in enumerate(encoded["offset_mapping"]) if start <= first < last <= end]
            for start, end in passage.spans
        )
        ids = [*encoded["input_ids"][: own[0]], tokenizer.mask_token_id, *encoded["input_ids"][own[-1] + 1 :]]
        expected = network(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0].detach()
        torch.testing.assert_close(at_word[row], expected[own[0]], atol=1e-4, rtol=0)
        torch.testing.assert_close(
            at_next[row], expected[np.array(following) - len(own) + 1].mean(0), atol=1e-4, rtol=0
        )
        hidden_pieces.append(len(own))
    assert max(hidden_pieces) > 1


def test_a_masked_probe_cannot_see_the_word():
    run = lp.sweep(
        tiny.model("bert"), lp.read("sample:", limit=60), label="upos", mask=True, layers=1, twins=1, folds=1
    )
    assert run.result.judged.untrained is not None and "spelling" not in run.result.baselines
    short, long = (run.probe().predict(f"The {word} runs")[1] for word in ("dog", "extraordinarily"))
    assert short.probabilities == pytest.approx(long.probabilities, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "upos", "mask": True}, "needs a masked language model"),
        ({"label": "upos", "offsets": "1..-1"}, "rising ranges"),
        ({"label": "upos", "offsets": "-40..40"}, "No row .* is left.*too near"),
    ],
)
def test_positions_that_cannot_be_read_are_refused(options, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.sweep(tiny.model(), lp.read("sample:", limit=24), folds=1, **options)


def test_whole_texts_have_no_neighbours():
    rows = [{"text": f"w{n} w{n + 1}", "y": n % 2} for n in range(60)]
    with pytest.raises(lp.LayerprobeError, match="words or spans"):
        lp.sweep(wired.network(), rows, label="y", offsets=-1, folds=1)
