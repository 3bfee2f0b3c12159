"""`--span` with a column of word indices."""

import pytest

from layerprobe.errors import LayerprobeError
from tests.data.records import build, covered


def spans(text, *indices, **options):
    key = "tokens" if isinstance(text, list) else "text"
    rows = [{key: text, "at": index, "label": "x"} for index in indices]
    targets = build(rows, held_out=True, span="at", **options)
    return [word for (word,) in covered(targets)], " ".join(targets.warnings)


def test_an_index_counts_the_words_between_spaces_from_0():
    assert spans('The  "dog" isn\'t - here.', 0, 1, "2.0", 3, 4) == (["The", "dog", "isn't", "-", "here"], "")


def test_an_index_counts_the_datas_own_words():
    assert spans(["New York", "sleeps", "."], 0, 2) == (["New York", "."], "")


def test_a_column_without_0_may_count_from_1():
    words, warning = spans("The dog barks", 1, 2)
    assert words == ["dog", "barks"]
    assert "1 is 'dog'" in warning
    assert "--index-from 1" in warning
    assert spans("The dog barks", 1, 2, index_from=0) == (["dog", "barks"], "")
    assert spans("The dog barks", 1, 3, index_from=1) == (["The", "barks"], "")


def test_numbers_that_stand_in_the_text_stay_target_words():
    assert spans("From 1914 to 1918", 1914, 1918) == (["1914", "1918"], "")
    words, warning = spans("Take 2 or 3 now", 2, 3)
    assert words == ["2", "3"]
    assert "--index-from" in warning
    assert spans("Take 2 or 3 now", 2, 4, index_from=0) == (["or", "now"], "")


@pytest.mark.parametrize(
    ("text", "indices", "options", "message"),
    [
        ("The dog barks", (1, 3), {}, "row 2: there is no word 3.*index_from=1"),
        ("The dog barks", (0, -1), {}, "no word -1"),
        ("The dog barks", (0, ""), {}, "row 2.*not a word's index"),
        ("The dog barks", (0, 1), {"index_from": 1}, "no word 0.*index_from=0"),
        ("Take 2 or 3 now", (2, 3, 4), {}, "row 3.*'4' does not occur.*index_from"),
    ],
)
def test_refusals(text, indices, options, message):
    with pytest.raises(LayerprobeError, match=message):
        spans(text, *indices, **options)
