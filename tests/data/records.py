"""Shorthand for the tests that read records and build their targets."""

import re
import shlex
from pathlib import Path

import layerprobe as lp
from tests.internals import targets_of, unmarked

CASES = Path(__file__).parents[1] / "fixtures" / "cases"


def build(source, *, held_out=False, **options):
    return targets_of(lp.read(source), held_out=held_out, **options)


def covered(targets):
    """The text under each row's spans."""
    spans = [passage.text[start:end] for passage in targets.passages for start, end in passage.spans]
    return [tuple(spans[index] for index in row) for row in targets.spans]


def suggested(message, flag):
    """The value that a shell would hand over if the message's advice were pasted into it."""
    value = re.findall(rf"{flag} ('[^']*'|\S*[^\s.,;])", unmarked(str(message)))[-1]
    (word,) = shlex.split(value, comments=True)
    return word
