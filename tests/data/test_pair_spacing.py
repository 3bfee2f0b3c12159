"""A stray space in a file of pairs is named, since the model would read it as part of the difference."""

import pytest

from layerprobe.data.readers.minimal_pairs import read_pairs
from layerprobe.data.readers.patch_pairs import read_counterfactuals
from layerprobe.settings.patch import PatchSettings

PATCH = "base,source,base_next,source_next\n"


@pytest.mark.parametrize(
    ("content", "doubts"),
    [
        ("prompt,good,bad\nThe dogs, are, is", []),
        ("prompt,good,bad\nThe dogs ,are,is", []),
        ('prompt,good,bad\n"if x:\n",    pass,  pass', []),
        ("prompt,good,bad\nThe dogs,are,is", ["join the last word"]),
        ("prompt,good,bad\nThe dogs , are, is", ["several spaces"]),
        ("prompt, good, bad\nThe dogs,  are,  is", ["several spaces"]),
        ("context,good,bad\nThe dogs, are, is", ["have no prompt"]),
        ("good, bad\nDogs bark., Dogs barks.", ["only one side"]),
        ("good,bad\nDogs bark. ,Dogs barks.", ["only one side"]),
        ("good,bad\nDogs\u00a0bark.,Dogs barks.", ["only one side"]),
        (PATCH + "The dog,The dogs, is, are", []),
        (PATCH + "The dog, The dogs,  is,  are", ["several spaces", "only one side"]),
    ],
)
def test_doubtful_spaces_are_named_with_their_line(tmp_path, content, doubts):
    path = tmp_path / "pairs.csv"
    path.write_text(content + "\n", encoding="utf-8")
    read = read_counterfactuals(path, PatchSettings()) if content.startswith(PATCH) else read_pairs(path)
    assert len(read.warnings) == len(doubts)
    for doubt, warning in zip(doubts, read.warnings, strict=True):
        assert doubt in warning and "pairs.csv, line 2" in warning


def test_a_space_does_not_part_a_group():
    rows = [{"good": f"{noun} bark.", "bad": f"{noun} barks."} for noun in ("Dogs", "Seals")]
    first, second = read_pairs([rows[0] | {"group": "a"}, rows[1] | {"group": " a"}]).pairs
    assert first.group == second.group
