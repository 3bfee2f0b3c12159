"""Programs written against any release keep working."""

import json
from pathlib import Path

import pytest

from tests.surface import surface

RELEASES = sorted((Path(__file__).parent / "fixtures").glob("surface-*.json"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_everything_that_was_released_is_still_there_with_its_default(release):
    promised, now = json.loads(release.read_text()), surface()
    assert len(promised) > 500
    assert {name: now.get(name, "gone") for name in promised} == promised
