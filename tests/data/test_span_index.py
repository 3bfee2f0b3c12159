"""`--span` with word indices or character offsets."""

import pytest

import layerprobe as lp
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
    rows = [{"text": f"The dog barks {n}", "at": 1 + n % 2, "label": n % 2} for n in range(40)]
    with pytest.raises(lp.LayerprobeError, match=r"'dog' with `index_from=0` and 'The' with `index_from=1`"):
        lp.sweep("no model is needed", rows, span="at", folds=1)
    assert spans("The dog barks", 1, 2) == (["dog", "barks"], "")  # new rows count as the probe's own did
    assert spans("The dog barks", 1, 2, index_from=0) == (["dog", "barks"], "")
    assert spans("The dog barks", 1, 3, index_from=1) == (["The", "barks"], "")


def test_numbers_that_stand_in_the_text_stay_target_words():
    assert spans("From 1914 to 1918", 1914, 1918) == (["1914", "1918"], "")
    assert spans("Take 2 or 3 now", 2, 4, index_from=0) == (["or", "now"], "")


@pytest.mark.parametrize(
    ("text", "indices", "options", "message"),
    [
        ("The dog barks", (1, 3), {}, "row 2: there is no word 3.*index_from=1"),
        ("The dog barks", (0, -1), {}, "no word -1"),
        ("The dog barks", (0, ""), {}, "row 2.*not a word's index"),
        ("The dog barks", (0, 1), {"index_from": 1}, "no word 0.*index_from=0"),
        ("Take 2 or 3 now", (2, 3), {}, "could also count words.*index_from"),
        ("Take 2 or 3 now", (2, 3, 4), {}, "row 3.*'4' does not occur.*index_from"),
    ],
)
def test_refusals(text, indices, options, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        spans(text, *indices, **options)


def offsets(cells, **options):
    rows = [{"text": text, "s": start, "e": end, "label": "x"} for text, start, end in cells]
    return build(rows, held_out=True, span="s,e", **options)


RIGHT = [("The bank is open", 4, 8)]


@pytest.mark.parametrize(
    ("cells", "advice"),
    [
        ([("The bank is open", 4, 7)] * 3, "add 1"),
        ([("The bank is open", 5, 8)] * 3, "index_from=1"),
        ([("Thé bank is open", 5, 9)] * 3 + RIGHT * 20, "UTF-8"),
        ([("Hi😀 bank is open", 5, 9)] * 3 + RIGHT * 20, "UTF-16"),
    ],
)
def test_offsets_that_are_counted_another_way_are_refused(cells, advice):
    with pytest.raises(lp.LayerprobeError, match=advice):
        offsets(cells)


def test_the_user_can_say_how_offsets_count():
    assert covered(offsets([("The bank", 5, 8), ("Banks", 1, 5)], index_from=1)) == [("bank",), ("Banks",)]
    assert covered(offsets([("The banks", 4, 8)] * 3, index_from=0)) == [("bank",)] * 3


def test_a_few_slips_are_counted():
    assert "3 of 23 spans" in offsets([("The bank is open", 4, 7)] * 3 + RIGHT * 20).warnings[0]
