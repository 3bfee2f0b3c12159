"""Tokenizers that give no offsets, against plain passes of transformers."""

import numpy as np
import pytest
import torch
import transformers

import layerprobe as lp

RESIDUES = "LAGVSERTIDPKQNFYMHWC"


def esm(folder, vocabulary=RESIDUES, **options):
    (folder / "vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *vocabulary, "<mask>"]))
    tokenizer = transformers.EsmTokenizer(str(folder / "vocab.txt"), **options)
    config = transformers.EsmConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        position_embedding_type="rotary",
        token_dropout=True,
        pad_token_id=1,
        mask_token_id=tokenizer.mask_token_id,
    )
    torch.manual_seed(0)
    return transformers.EsmModel(config).eval(), tokenizer


def byt5():
    config = transformers.T5Config(vocab_size=384, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2)
    torch.manual_seed(0)
    return transformers.T5EncoderModel(config).eval(), transformers.ByT5Tokenizer()


def plain_states(model, text, **options):
    """[tokens, width] after the first block."""
    network, tokenizer = model
    with torch.no_grad():
        inputs = tokenizer(text, return_tensors="pt", **options)
        return network(**inputs, output_hidden_states=True).hidden_states[1][0].numpy()


def in_parts(texts):
    """A corpus with each character as a word."""
    spans = [tuple((place, place + 1) for place in range(len(text))) for text in texts]
    return lp.Corpus(
        tuple(lp.Text(text, f"data, row {n}", words=spans[n]) for n, text in enumerate(texts)), "data"
    )


def assert_rows(states, expected):
    np.testing.assert_allclose(states[1], np.vstack(expected), atol=1e-4)


def test_each_residue_and_each_sequence_gets_its_own_state(tmp_path):
    model, texts = esm(tmp_path), ["MKTAYIAKQR", "GGJA", "WC"]
    plain = [plain_states(model, text)[1:-1] for text in texts]
    assert_rows(lp.extract(model, in_parts(texts), layers=1, unit="word"), plain)
    assert_rows(lp.extract(model, texts, layers=1), [states.mean(0) for states in plain])


def test_the_bases_of_a_k_mer_share_its_state(tmp_path):
    model = esm(tmp_path, ["ACG", "TTA", *"ACGT"], eos_token=None)
    states = lp.extract(model, in_parts(["ACGTTAC"]), layers=1, unit="word")
    assert_rows(states, plain_states(model, "ACGTTAC")[[1, 1, 1, 2, 2, 2, 3]])


def test_a_word_gets_all_its_bytes_and_a_quoted_token_stays_text():
    model, text = byt5(), "né 猫 </s> à"
    plain = plain_states(model, text, split_special_tokens=True)
    states = lp.extract(model, [text], layers=1, unit="word")
    assert_rows(
        states,
        [
            plain[start:end].mean(0)
            for start, end in [(0, 3), (4, 7), (8, 9), (9, 10), (10, 11), (11, 12), (13, 15)]
        ],
    )
    assert_rows(lp.extract(model, [text], layers=1), [plain[:-1].mean(0)])


@pytest.mark.parametrize("normalises", [False, True])
def test_an_uncertain_match_is_refused_unless_rows_are_whole_texts(normalises, tmp_path, monkeypatch):
    model, texts = esm(tmp_path), ["MKT", "MKtaYI"]
    if normalises:
        monkeypatch.setattr(
            transformers.EsmTokenizer,
            "prepare_for_tokenization",
            lambda _, text, **rest: (text.upper(), rest),
        )
    cause = "do not spell" if normalises else "one unknown token of 'ta'"
    with pytest.raises(lp.LayerprobeError, match=f"data, row 1: .*{cause}"):
        lp.extract(model, in_parts(texts), layers=1, unit="word")
    assert_rows(lp.extract(model, texts, layers=1), [plain_states(model, t)[1:-1].mean(0) for t in texts])
