"""Every kind of target runs to a report on the public data, with a tiny model."""

import json

import pytest

import layerprobe as lp
from tests import tiny

SENTENCE = {"majority", "bag_of_words", "length", "untrained"}
KEYED = {"majority", "lookup", "random_vectors"}
NUMBERS = {"mean", "bag_of_words", "length", "untrained"}

CASES = {
    "ud-english-ewt --label deprel --by arc_length,frequency": ("word", KEYED),
    "ud-english-ewt --label deprel --unit pair": ("pair", KEYED),
    "ud-english-ewt --task bigram_shift": ("sentence", SENTENCE),
    "ud-english-ewt/en_ewt-ud-dev.conllu --test ud-german-gsd --label upos": ("word", KEYED),
    "sst2 --pool max": ("sentence", SENTENCE),
    "trec --encoding latin-1 --pool last --balance": ("sentence", SENTENCE),
    "rusenteval --probe mean --covariance": ("sentence", SENTENCE),
    "blimp": ("sentence", SENTENCE),
    "xprobe-en/past_present": ("sentence", SENTENCE),
    "geometry-of-truth/cities.csv --group city --control-key country": ("sentence", SENTENCE | KEYED),
    "geometry-of-truth/cities.csv --span city --label label": ("span", KEYED),
    "wnut17": ("word", KEYED),
    "wnut17 --unit span": ("span", KEYED),
    "world-place --label latitude,longitude --control-key country": ("sentence", NUMBERS | {"lookup"}),
    "stsb": ("text_pair", NUMBERS),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_target(case, real_data, tiny_gpt2, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(real_data)
    status, printed, errors = cli(
        "sweep", tiny_gpt2, *case.split(), "--limit", 600, "--layers", 1, "--out", tmp_path, "--json"
    )
    assert status == 0, errors
    result, (unit, baselines) = json.loads(printed), CASES[case]
    assert result["method"]["unit"] == unit and baselines <= set(result["baselines"])
    assert (result["layers"][0]["selectivity"] is None) == bool(result["no_selectivity_reason"])
    assert result["verdict"]["text"][:15] in (tmp_path / "report.html").read_text()


def test_bag_of_words_scores_as_expected_on_sentiment(real_data):
    lines = (real_data / "sst2" / "stsa.binary.train").read_text().splitlines()[:3000]
    splits = {"dev": real_data / "sst2" / "stsa.binary.dev", "test": real_data / "sst2" / "stsa.binary.test"}
    run = lp.sweep(tiny.model(), [(line[2:], line[0]) for line in lines], layers=0, untrained=False, **splits)
    assert run.result.baselines["bag_of_words"].score.value == pytest.approx(0.762, abs=0.02)
    assert run.result.layers[0].selectivity is None and run.result.layers[0].margin.high < 0


def test_a_transfer_set_that_shares_every_city_and_no_text_says_so(real_data):
    folder = real_data / "geometry-of-truth"
    options = {"test": folder / "neg_cities.csv", "group": "city", "layers": 0, "untrained": False}
    result = lp.sweep(tiny.model(), folder / "cities.csv", **options).result
    assert result.data.overlap == 0 and result.data.group_overlap == result.data.counts.train // 2
    assert any("--group city" in warning for warning in result.warnings)


@pytest.mark.checkpoint
def test_a_real_chat_model_reads_only_the_statement(real_data):
    data = real_data / "geometry-of-truth" / "cities.csv"
    (sample,) = lp.align("HuggingFaceTB/SmolLM2-135M-Instruct", data, chat=True, limit=10, show=1).samples
    assert "".join(sample.pieces[piece] for piece in sample.pooled).replace("Ġ", " ") == sample.words[0]
    assert sample.pieces[:2] == ["<|im_start|>", "system"]


@pytest.mark.checkpoint
def test_a_real_chat_model_from_a_sweep_to_steering(real_data):
    lines = (real_data / "sst2" / "stsa.binary.dev").read_text().splitlines()
    short = [line for line in lines if len(line) < 75]
    rows = [{"s": "Rate it.", "u": line[2:], "label": line[0]} for line in short]
    options = {"system": "s", "user": "u", "layers": 6, "probe": "mean", "untrained": False}
    run = lp.sweep("HuggingFaceTB/SmolLM2-135M-Instruct", rows, **options)
    assert run.result.layers[0].auroc.value > 0.6 and "too few" in run.result.layers[0].detection.note
    prompts = [
        {
            "messages": [{"role": "user", "content": "The film was long. Good or bad?"}],
            "readout": ["Bad", "Good"],
        }
    ]
    brief = {"doses": 4, "draws": 2, "new_tokens": 2, "fit_words": 400}
    (entry,) = lp.steer(run, source="0", target="1", band="7-8", prompts=prompts, **brief).result.steering
    assert entry.positions == "turn" and entry.doses[-1].effect.value > 0
