"""Programs that follow the user docs of any release keep working."""

import json

from tests.surface import PROMISED, surface

# Defaults that were changed for the user's gain. The changelog tells of each.
CHANGED = {
    "Run.eraser keyword method": None,
    "Run.eraser keyword scrub": None,
}


def test_everything_that_was_documented_is_still_there_with_its_default():
    promised, now = json.loads(PROMISED.read_text()), surface()
    assert len(promised) > 500 and set(CHANGED) <= set(promised)
    assert {name: now.get(name, "gone") for name in promised} == promised | CHANGED
