import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerprobe as lp
from tests.internals import Message, ReadSettings, group_values, targets_of


def row(number, text=None, *, group="", **fields):
    columns = {"label": "ab"[number % 2], "city": group}
    return lp.Text(text or f"text {number}", f"f, line {number}", id=str(number), columns=columns, **fields)


def build(texts, **options):
    return targets_of(lp.Corpus(tuple(texts), "data"), **options)


def crossing(values, split):
    sides = defaultdict(set)
    for value, side in zip(values, split, strict=True):
        sides[value].add(side)
    return [value for value, found in sides.items() if len(found) > 1]


def plain_texts(targets):
    return np.array(
        [" ".join(unicodedata.normalize("NFC", p.text).split()) for p in targets.passages], dtype=object
    )


@st.composite
def repetitive_rows(draw):
    """Thirty documents, with repeats spelt in several ways scattered over them."""
    spellings = st.sampled_from(["café {}", "cafe\u0301 {}", "café \u00a0 {}"])
    repeats = draw(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 9), spellings), max_size=80))
    entries = [(number // 4, None) for number in range(120)]
    entries += [(document, spelling.format(phrase)) for document, phrase, spelling in repeats]
    return [row(n, text, document=f"d{home}", group=f"g{home}") for n, (home, text) in enumerate(entries)]


@given(repetitive_rows(), st.sampled_from([None, "city"]), st.integers(0, 99))
def test_repeats_and_groups_never_cross(texts, group, seed):
    targets = build(texts, group=group, seed=seed)
    assert not crossing(plain_texts(targets)[targets.spans[:, 0]], targets.split)
    assert targets.overlap == 0
    assert not targets.in_train.any()
    assert len(targets) + sum(targets.dropped.values()) == len(texts)
    if group:
        assert not crossing([texts[int(name)].columns["city"] for name in targets.ids], targets.split)
    else:
        assert len(targets) == len(texts)


@given(repetitive_rows(), st.sampled_from([None, "city"]), st.randoms(use_true_random=True))
def test_row_order_does_not_matter(texts, group, random):
    first, second = build(texts, group=group), build(random.sample(texts, len(texts)), group=group)
    assert dict(zip(first.ids, first.split, strict=True)) == dict(zip(second.ids, second.split, strict=True))


def test_proportions_and_seed():
    texts = [row(n) for n in range(1000)]
    assert Counter(build(texts).split) == {"train": 700, "dev": 150, "test": 150}
    assert (build(texts).split != build(texts, seed=1).split).mean() > 0.3


def test_documents_stay_whole_when_a_few_share_a_sentence():
    texts = [row(n, "Thanks." if n % 50 == 0 else None, document=f"d{n // 5}") for n in range(500)]
    targets = build(texts)
    assert targets.split_unit == targets.group_unit == "document"
    assert not crossing([text.document for text in texts], targets.split)
    assert not crossing(plain_texts(targets), targets.split)


def test_a_phrase_in_every_document_does_not_ruin_the_split():
    texts = [row(n, "Thanks." if n % 10 == 0 else None, document=f"d{n // 10}") for n in range(1000)]
    targets = build(texts)
    assert Counter(targets.split) == {"train": 730, "dev": 135, "test": 135}
    assert not crossing(plain_texts(targets), targets.split)
    assert (targets.groups == np.arange(1000) // 10).all()
    assert "30 repeated texts were moved" in targets.split_text


def test_few_documents_fall_back_to_sentences():
    targets = build(row(n, document=f"d{n // 50}") for n in range(200))
    assert targets.split_unit == "sentence"
    assert "too few documents (4)" in targets.warnings[0]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([row(n, group=f"g{n // 50}") for n in range(100)], "'city' has 2 different values"),
        ([row(n, f"text {n % 25}", group=f"g{n // 25}") for n in range(100)], "same texts occur under"),
    ],
)
def test_groups_that_cannot_be_split(texts, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        build(texts, group="city")


def test_three_uneven_groups_get_a_side_each():
    targets = build((row(n, group="abc"[(n > 3) + (n > 9)]) for n in range(100)), group="city")
    assert sorted(Counter(targets.split).items()) in (
        [("dev", 4), ("test", 6), ("train", 90)],
        [("dev", 6), ("test", 4), ("train", 90)],
    )


@pytest.mark.parametrize(
    ("names", "expected", "said"),
    [
        (("train", "test"), {"train": {"train": 85, "dev": 15}, "test": {"test": 100}}, "set aside as dev"),
        (("dev", "test"), {"dev": {"train": 85, "dev": 15}, "test": {"test": 100}}, "no train set"),
        (("train", "dev"), {"train": {"train": 85, "dev": 15}, "dev": {"test": 100}}, "serves as test"),
        (("test",), {"test": {"train": 70, "dev": 15, "test": 15}}, "70/15/15"),
        (("train", "dev", "test"), {name: {name: 100} for name in ("train", "dev", "test")}, "data's own"),
    ],
)
def test_given_splits_stand_and_are_completed(names, expected, said):
    targets = build(row(n, split=names[n // 100]) for n in range(100 * len(names)))
    assert {name: Counter(targets.split[100 * i : 100 * i + 100]) for i, name in enumerate(names)} == expected
    assert said in targets.split_text


def test_a_dev_file_named_by_flag_stays_dev():
    texts = tuple(row(n, split="train" if n < 100 else "dev") for n in range(120))
    targets = targets_of(lp.Corpus(texts, "data", settings=ReadSettings(dev="dev.csv")))
    assert set(targets.split[100:]) == {"dev"}
    assert Counter(targets.split[:100]) == {"train": 85, "test": 15}


def test_leaks_in_given_splits_are_counted_and_marked():
    texts = [row(n, group=f"g{n}", split=("train", "dev", "test")[n // 20]) for n in range(60)]
    texts[20] = replace(texts[20], text="text  2")
    texts[40] = replace(texts[40], text="text\t0")
    texts[41:43] = [row(n, group="g5", split="test") for n in (41, 42)]
    targets = build(texts, group="city")
    assert (targets.overlap, targets.group_overlap) == (1, 1)
    assert np.flatnonzero(targets.in_train).tolist() == [20, 40, 41, 42]
    assert len(targets.warnings) == 2


def test_group_values_that_differ_only_by_case_or_spacing_are_one_group():
    targets = build(
        [row(n, group=("New York %d", "newyork %d")[n % 2] % (n // 2)) for n in range(80)], group="city"
    )
    assert (targets.groups[::2] == targets.groups[1::2]).all() and len(set(targets.groups)) == 40


def test_equal_pooled_turns_stay_together_only_when_enough_groups_remain():
    def conversations(answers):
        for n in range(120):
            turns = (Message("user", f"question {n}"), Message("assistant", f"answer {n % answers}"))
            yield row(n, turns[1].content, messages=turns)

    varied, yes_or_no = build(conversations(40)), build(conversations(2))
    assert not crossing(plain_texts(varied), varied.split)
    assert Counter(yes_or_no.split) == {"train": 84, "dev": 18, "test": 18}
    assert yes_or_no.overlap == 0


def test_minimal_pairs_stay_together(real_data):
    targets = targets_of(lp.read(real_data / "blimp"))
    assert (targets.split[::2] == targets.split[1::2]).all()
    assert (targets.sentences[::2] == targets.sentences[1::2]).all()
    assert not crossing(plain_texts(targets), targets.split)
    assert len(set(targets.ids)) == 8000


def test_a_treebank_file_gets_one_split_for_every_label(real_data):
    corpus = lp.read(real_data / "ud-english-ewt" / "en_ewt-ud-train.conllu")
    upos = targets_of(corpus, label="upos")
    number = targets_of(corpus, label="Number", where="upos=NOUN")
    assert (upos.split[number.spans[:, 0]] == number.split).all()
    assert upos.passages == number.passages
    owners = upos.span_owners()[:, 0]
    assert not crossing(plain_texts(upos)[owners], upos.split)
    assert not crossing(upos.groups, upos.split)
    assert len(set(upos.groups)) == len({text.document for text in corpus.texts})
    assert all(0.11 < (upos.split == side).mean() < 0.19 for side in ("dev", "test"))


def test_real_overlaps(real_data):
    assert targets_of(lp.read(real_data / "trec", encoding="latin-1")).overlap == 10
    folder = real_data / "geometry-of-truth"
    corpus = lp.read(folder / "cities.csv", test=folder / "neg_cities.csv")
    targets = targets_of(corpus, group="city")
    cities = np.array([text.columns["city"] for text in corpus.texts])
    assert (targets.overlap, targets.group_overlap) == (0, len(set(cities[targets.rows_of("train")])))
    assert group_values(corpus, "CITY") == set(cities)
    assert group_values(corpus, "planet") == set()
