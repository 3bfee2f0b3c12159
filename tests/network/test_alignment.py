"""Words meet the right pieces, or are accounted for."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers

import layerprobe as lp
from tests import tiny
from tests.internals import ModelSettings, Passage, encode, network_of

KINDS = ["bpe", "wordpiece", "sentencepiece"]


def pair_with(kind, **config):
    return tiny.model("gpt2" if kind == "bpe" else "bert", **config)[0], tiny.tokenizer(kind)


def sentence(*words):
    return [{"words": list(words), "labels": ["x"] * len(words)}]


def pieces_of(pair, *words, **options):
    (sample,) = lp.align(pair, sentence(*words), **options).samples
    return [[sample.pieces[piece] for piece in own] for own in sample.word_pieces]


@pytest.fixture(scope="module", params=KINDS)
def model(request):
    return network_of(pair_with(request.param))


@given(
    words=st.lists(st.text("abcdeTh.,'-é🙂中\u00ad\u200b", min_size=1, max_size=8), min_size=1, max_size=10)
)
def test_pieces_stay_within_their_own_word(model, words):
    starts = np.cumsum([0] + [len(word) + 1 for word in words]).tolist()
    passage = Passage(
        " ".join(words), tuple((start, start + len(word)) for start, word in zip(starts, words, strict=False))
    )
    encoding = encode(model, [passage], "word", ModelSettings())
    (encoded,) = encoding.passages
    flat = [piece for own in encoded.pieces for piece in own]
    assert flat == sorted(set(flat))
    assert encoding.summary.vanished == sum(not own for own in encoded.pieces)
    for word, own in zip(words, encoded.pieces, strict=True):
        ids = [encoded.ids[piece] for piece in own]
        if model.tokenizer.unk_token_id not in ids:
            spelt = model.tokenizer.decode(ids).replace(" ", "")
            assert spelt in (word, word.replace("\u00ad", "").replace("\u200b", ""))


def test_the_model_sees_natural_text_and_not_separate_words():
    pair = pair_with("bpe")
    (sample,) = lp.align(pair, sentence("the", "the")).samples
    assert sample.pieces == ["<s>", *pair[1].tokenize("the the")]
    assert sample.pieces[-1] == "Ġthe"


def test_the_bytes_of_an_emoji_all_belong_to_it():
    assert [len(own) for own in pieces_of(pair_with("bpe"), "a", "🙂", "a")] == [1, 4, 1]


def test_a_lone_space_marker_is_never_a_words_first_piece():
    pair = pair_with("sentencepiece")
    assert pair[1].tokenize("a ?")[1:] == ["▁", "?"]
    assert pieces_of(pair, "a", "?")[1] == ["?"]


def test_unknown_words_are_kept_and_counted():
    alignment = lp.align(pair_with("wordpiece"), sentence("a", "Ж", "a"))
    assert (alignment.unknown, alignment.vanished) == (1, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_special_token_text_stays_text(kind):
    assert "</s>" not in pieces_of(pair_with(kind), "a", "</s>", "a")[1]


def test_a_vanished_word_takes_its_label_with_it():
    pair = pair_with("wordpiece")
    states = lp.extract(pair, sentence("a", "\u00ad", "the"))
    assert states.kept.tolist() == [True, False, True]
    np.testing.assert_array_equal(states[1], lp.extract(pair, sentence("a", "the"))[1])

    rows = [{"words": ["a", "\u200b", "the", str(n)], "labels": ["A", "GONE", "THE", "N"]} for n in range(60)]
    result = lp.sweep(pair, rows, layers=0, l2=0.01, folds=1).result
    assert result.data.dropped == result.alignment.vanished == 60
    assert result.data.classes == ["A", "N", "THE"]
    assert result.layers[0].score.value == 1


def test_words_of_a_contraction_share_its_pieces(tmp_path):
    rest = "\t_" * 8
    path = tmp_path / "de.conllu"
    path.write_text(f"1-2\tzum{rest}\n1\tzu{rest}\n2\tdem{rest}\n3\tBus{rest}\n\n")
    alignment = lp.align(pair_with("bpe"), path)
    assert alignment.shared == 2
    assert alignment.samples[0].word_pieces[0] == alignment.samples[0].word_pieces[1]


def test_a_tokenizer_that_deletes_spaces_is_refused():
    network, tokenizer = pair_with("bpe")
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "")
    with pytest.raises(lp.LayerprobeError, match="loses spaces"):
        lp.align((network, tokenizer), ["A dog"])


def test_robertas_usable_length_is_shorter_than_its_table():
    pair = tiny.model("roberta", max_position_embeddings=13)  # positions start after the pad id, 0 here
    assert lp.extract(pair, sentence(*["a"] * 10))[1].shape == (10, tiny.WIDTH)
    with pytest.raises(lp.LayerprobeError, match=r"has 13 tokens.*at most 12.*`long"):
        lp.extract(pair, sentence(*["a"] * 11))


def test_a_placeholder_length_is_no_limit():
    assert network_of(tiny.model("bloom")).max_tokens is None


def test_truncation_never_keeps_half_a_word():
    pair = pair_with("bpe", n_positions=8)
    data = sentence(*"aaaaa", "xyzzy", "a")
    assert lp.extract(pair, data, long="truncate").kept.tolist() == [True] * 5 + [False] * 2
    alignment = lp.align(pair, data + sentence("a"), long="drop")
    assert (alignment.long_texts, alignment.cut, alignment.vanished) == (1, 7, 0)


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
def test_windows_give_each_word_its_state_from_a_window_with_context(kind):
    network, tokenizer = pair = pair_with(kind, max_position_embeddings=10)
    words = ["a", "the", "and", "of", "to", "in", "is"] * 3
    ids = tokenizer(" ".join(words), add_special_tokens=False).input_ids
    assert len(ids) == len(words)
    found = lp.extract(pair, sentence(*words), long="window")[tiny.DEPTH]
    closing = [] if kind == "bpe" else [3]
    size = 9 - len(closing)
    for word, row in enumerate(found):
        contexts = []
        for start in range(max(0, word - size + 1), min(word, len(ids) - size) + 1):
            states = network(torch.tensor([[2, *ids[start : start + size], *closing]])).last_hidden_state
            if np.allclose(states[0, 1 + word - start].detach(), row, atol=1e-4):
                contexts.append(word - start)
        assert max(contexts) >= min(word, 2)
    whole = lp.extract(pair, [" ".join(words)], long="window")[tiny.DEPTH]
    np.testing.assert_allclose(whole[0], found.mean(0), atol=1e-4)


def test_first_token_pooling_is_refused_on_a_causal_model():
    with pytest.raises(lp.LayerprobeError, match="first token has seen nothing"):
        lp.extract(pair_with("bpe"), ["A dog"], pool="first")


class TestConversations:
    MESSAGES = (("system", "Say user. It is true."), ("user", "It is true."), ("assistant", "No <end> way"))

    def sample(self, **options):
        rows = [{"messages": [{"role": role, "content": content} for role, content in self.MESSAGES]}]
        pair = tiny.model(chat=True)
        (sample,) = lp.align(pair, rows, **options).samples
        return sample, pair[1].convert_tokens_to_string([sample.pieces[piece] for piece in sample.pooled])

    def test_the_last_turn_is_pooled_after_a_single_bos(self):
        sample, pooled = self.sample()
        assert pooled == "No <end> way"
        assert sample.pieces.count("<s>") == 1
        assert sample.pieces.count("<end>") == 3  # the quoted one stays text

    def test_a_role_is_found_by_its_place_and_not_by_its_words(self):
        sample, pooled = self.sample(role="user")
        assert pooled == "It is true."
        assert sample.pooled[0] > sample.pieces.index("<end>")

    def test_last_is_the_last_content_token_unless_asked(self):
        assert self.sample(role="user", pool="last")[1] == "."
        assert self.sample(role="user", pool="last", end_of_turn=True)[1] == "<end>"

    def test_a_model_without_a_template_is_refused_with_the_row(self):
        with pytest.raises(lp.LayerprobeError, match=r"1 is a conversation.*no chat template"):
            lp.align(tiny.model(), ["Hello there"], chat=True)

    def test_a_template_that_drops_a_turn_is_refused(self):
        network, tokenizer = tiny.model(chat=True)
        tokenizer.chat_template = "{{ messages[-1].content }}"
        with pytest.raises(lp.LayerprobeError, match="drops or rewrites a turn"):
            lp.align((network, tokenizer), [{"s": "Be kind.", "u": "Hi"}], system="s", user="u")
