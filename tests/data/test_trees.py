from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerprobe as lp
from tests.internals import checked_heads, text_of_words, tree_targets_of


def sentence(heads, word="w"):
    columns = {"head": [str(head) for head in heads], "upos": ["X"] * (len(heads) - 1) + ["PUNCT"]}
    return replace(text_of_words([word] * len(heads), columns, "f, line 7"), id=f"s-{word}")


def test_rows_heads_and_punctuation_line_up():
    corpus = lp.Corpus(tuple(sentence([2, 0, 2], f"w{n}") for n in range(20)), "f")
    targets, heads, is_punctuation = tree_targets_of(corpus)
    assert (targets.unit, targets.label, targets.spans[:, 0].tolist()) == ("word", "head", list(range(60)))
    assert heads.tolist() == [2, 0, 2] * 20
    assert is_punctuation.tolist() == [False, False, True] * 20
    with pytest.raises(lp.LayerprobeError, match="Leave out `where`"):
        tree_targets_of(corpus, where="upos=X")


@pytest.mark.parametrize(
    ("heads", "cause"),
    [
        ([0, 0], "2 roots"),
        ([2, 1], "0 roots"),
        ([0, 3, 2], "cycle"),
        ([0, 2], "cycle"),
        ([0, 3], "the head '3'"),
        ([0, -1], "the head '-1'"),
        ([0, ""], "word 2 has no head"),
        (["", ""], "no heads"),
    ],
)
def test_what_is_not_a_tree_is_refused(heads, cause):
    with pytest.raises(lp.LayerprobeError, match=f"f, line 7: sentence 's-w'.*{cause}"):
        tree_targets_of(lp.Corpus((sentence(heads),), "f"))


@given(st.lists(st.integers(0, 4), min_size=4, max_size=4))
def test_a_tree_is_one_root_that_every_word_reaches(heads):
    above = [1, 2, 3, 4]
    for _ in heads:
        above = [word and heads[word - 1] for word in above]
    if heads.count(0) == 1 and not any(above):
        assert checked_heads(sentence(heads)) == heads
    else:
        with pytest.raises(lp.LayerprobeError):
            checked_heads(sentence(heads))
