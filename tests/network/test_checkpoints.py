"""The same guarantees on real checkpoints and real treebanks."""

import unicodedata

import pytest

import layerprobe as lp
from tests import oracles
from tests.internals import ModelSettings, encode, network_of, rows_of, runner

pytestmark = pytest.mark.checkpoint

CAUSAL = ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]
BIDIRECTIONAL = [
    "bert-base-cased",
    "roberta-base",
    "t5-small",
    pytest.param("distilbert-base-uncased", marks=pytest.mark.slow),
    pytest.param("xlm-roberta-base", marks=pytest.mark.slow),
]
TREEBANKS = ["german-gsd", "finnish-tdt", "chinese-gsdsimp", "vietnamese-vtb", "arabic-pud"]


@pytest.mark.parametrize("name", CAUSAL + BIDIRECTIONAL)
def test_states_equal_an_unbatched_pass(name, monkeypatch):
    monkeypatch.setattr(runner, "_WORTH_TUNING", 0)
    corpus = lp.read("sample:", limit=8)
    model = network_of(name)
    causal = name in CAUSAL
    expected = oracles.word_states(
        model.module, model.tokenizer, corpus, "last" if causal else "mean", causal
    )
    states = lp.extract(model, corpus)
    assert list(states) == list(expected)
    # Pythia's own float32 pass is 6e-4 from its float64 one, so no batch shape can do better.
    tolerance = 2e-3 if "pythia" in name else 1e-4
    assert max(oracles.relative_error(states[layer], expected[layer]) for layer in states) < tolerance

    words = ["Naïve", "🙂", "[MASK]", "<|endoftext|>", "</s>", "unbelievably", "."]
    (sample,) = lp.align(model, [{"words": words, "labels": words}]).samples
    spelt = [[sample.pieces[piece] for piece in own] for own in sample.word_pieces]
    assert all(spelt) and not {"[MASK]", "<|endoftext|>", "</s>"} & {piece for own in spelt for piece in own}
    assert model.tokenizer.convert_tokens_to_string(spelt[5]).strip() == "unbelievably"


@pytest.mark.parametrize("name", ["bert-base-multilingual-cased", "gpt2", "xlm-roberta-base"])
@pytest.mark.slow
def test_every_word_of_five_treebanks_is_aligned_or_counted(name, real_data):
    model = network_of(name)
    tokenizer = model.tokenizer

    def letters(text):
        return "".join(unicodedata.normalize("NFKC", text).replace("#", "").split())

    for treebank in TREEBANKS:
        passages = rows_of(lp.read(real_data / f"ud-{treebank}")).passages
        encoding = encode(model, passages, "word", ModelSettings())
        vanished = 0
        for passage, encoded in zip(passages, encoding.passages, strict=True):
            for (start, end), own in zip(passage.spans, encoded.pieces, strict=True):
                ids = [encoded.ids[piece] for piece in own]
                vanished += not ids
                if ids and tokenizer.unk_token_id not in ids:
                    assert letters(passage.text[start:end]) in letters(tokenizer.decode(ids)), passage.origin
        assert encoding.summary.vanished == vanished <= 0.001 * encoding.summary.words


def test_a_revision_is_resolved_to_its_commit():
    assert len(network_of("EleutherAI/pythia-70m", revision="main").revision) == 40
    with pytest.raises(lp.LayerprobeError, match="Cannot load the model"):
        network_of("EleutherAI/pythia-70m", revision="no-such-branch")
