"""In a file of pairs, a stray space is dropped and a missing one is asked about, as each is a token."""

import pytest

import layerprobe as lp
from tests.internals import MinimalPairSettings, PatchSettings, ReadingLog, read_counterfactuals, read_pairs

PATCH = "base,source,base_next,source_next\n"
CONTINUED, WHOLE = ("The dogs are", "The dogs is"), ("Dogs bark.", "Dogs barks.")
PATCHED = ("The|dog is", "The|dogs are")


def minimal_pairs(given, **options):
    return read_pairs(given, MinimalPairSettings.of(options), ReadingLog())[1]


@pytest.fixture
def sides(tmp_path):
    """What the model would read of a file's one pair, with bars between regions."""

    def read(content, **options):
        path = tmp_path / "pairs.csv"
        path.write_text(content + "\n", encoding="utf-8")
        if not content.startswith(PATCH):
            return minimal_pairs(path, **options)[0].sentences
        (pair,) = read_counterfactuals(path, PatchSettings.of(options)).pairs
        assert all(side.text == " ".join(side.region_texts) for side in pair.sides)
        return tuple("|".join(side.region_texts) + side.continuation for side in pair.sides)

    return read


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("prompt,good,bad\nThe dogs, are, is", CONTINUED),
        ("prompt,good,bad\nThe dogs ,are,is", CONTINUED),
        ('prompt,good,bad\n"if x:\n",    pass,  pass', ("if x:\n    pass", "if x:\n  pass")),
        ("prompt,good,bad\nFrom 1732 to 17,45,21", ("From 1732 to 1745", "From 1732 to 1721")),
        ("prompt,good,bad\n我的狗,很好,很坏", ("我的狗很好", "我的狗很坏")),
        (PATCH + "The dog,The dogs, is, are", PATCHED),
    ],
)
def test_spaces_that_raise_no_doubt_are_kept(sides, content, expected):
    assert sides(content) == sides(content, spacing="tidy") == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("prompt,good,bad\nThe dogs , are, is", CONTINUED),
        ("prompt, good, bad\nThe dogs,  are,  is", CONTINUED),
        ("prompt,good,bad\nThe dogs, are , is ", CONTINUED),
        ("good, bad\nDogs bark., Dogs barks.", WHOLE),
        ("good,bad\nDogs bark. ,Dogs barks.", WHOLE),
        ("good,bad\nDogs\u00a0bark.,Dogs barks.", WHOLE),
        (PATCH + "The dog,The dogs,  is,  are", PATCHED),
        (PATCH + "The dog,The dogs, is , are", PATCHED),
    ],
)
def test_stray_spaces_are_dropped_unless_they_are_meant(sides, content, expected):
    assert sides(content) == expected != sides(content, spacing="exact")


def test_regions_keep_their_words_when_a_space_before_them_is_dropped():
    row = {"base": "The dog", "source": "  The dogs", "base_next": " is", "source_next": " are"}
    data = read_counterfactuals([row], PatchSettings())
    assert (
        data.pairs[0].source.region_texts == ["The", "dogs"] and "row 1: spaces were tidied" in data.notes[0]
    )


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("prompt,good,bad\nThe dogs,are,is", CONTINUED),
        ("prompt,good,bad\nThe dogs, are,is", CONTINUED),
        ("prompt,good,bad\nDéjà:,ça,là", ("Déjà: ça", "Déjà: là")),
        (PATCH + "The dog,The dogs,is,are", PATCHED),
    ],
)
def test_a_missing_space_is_refused_with_its_line_and_can_be_put_in(sides, content, expected):
    with pytest.raises(lp.LayerprobeError, match=r"pairs.csv, line 2: .*no leading space.*spacing"):
        sides(content)
    assert sides(content, spacing="tidy") == expected


def test_an_ending_can_be_meant(sides):
    assert sides("prompt,good,bad\nTwo dog,s,gy", spacing="exact") == ("Two dogs", "Two doggy")


@pytest.mark.parametrize("row", ["The dogs, are, is", "The dogs ,are,is"])
def test_continuations_are_not_scored_without_their_prompt(sides, row):
    with pytest.raises(lp.LayerprobeError, match="seem to continue a prompt"):
        sides(f"context,good,bad\n{row}")
    assert sides(f"context,right,wrong\n{row}", prompt="context", good="right", bad="wrong") == CONTINUED


def test_a_space_does_not_part_a_group():
    rows = [{"good": f"{noun} bark.", "bad": f"{noun} barks."} for noun in ("Dogs", "Seals")]
    first, second = minimal_pairs([rows[0] | {"group": "a"}, rows[1] | {"group": " a"}])
    assert first.group == second.group
