"""A file of texts beside a file of their labels, line for line, as NeuroX and TweetEval keep them."""

import re
from itertools import zip_longest

from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.table import Row, Table
from layerprobe.errors import LayerprobeError


def paired_table(texts: str, name: str, labels: str, labels_name: str, reading_log: ReadingLog) -> Table:
    """A line's labels are one for each of its words, or else one for the whole text."""
    pairs = _line_pairs(texts, name, labels, labels_name)
    split_up = [(number, _words(text), _words(label)) for number, text, label in pairs]
    are_parallel = [len(words) == len(tags) for _, words, tags in split_up if len(words) > 1]
    if 2 * sum(are_parallel) <= len(are_parallel):
        _check_one_label_a_line(split_up, name, labels_name)
        reading_log.note(name, "each line's label is in the file beside it.")
        rows = [
            Row(f"{name}, line {number}", {"text": text, "label": label}) for number, text, label in pairs
        ]
        return Table(name, ["text", "label"], rows)
    for number, words, tags in split_up:
        if len(words) != len(tags):
            raise _unequal(number, words, tags, name, labels_name)
    reading_log.note(name, "each word's label is in the file beside it.")
    rows = [
        Row(f"{name}, line {number}", {"words": words, "label": tags}) for number, words, tags in split_up
    ]
    return Table(name, ["words", "label"], rows)


def _line_pairs(texts: str, name: str, labels: str, labels_name: str) -> list[tuple[int, str, str]]:
    pairs = []
    lines = zip_longest(texts.split("\n"), labels.split("\n"), fillvalue="")
    for number, (text, label) in enumerate(lines, 1):
        if bool(text.strip()) != bool(label.strip()):
            filled, empty = (name, labels_name) if text.strip() else (labels_name, name)
            raise LayerprobeError(
                f"{filled}, line {number}: {empty} has nothing on that line. The two must match line for line."
            )
        if text.strip():
            pairs.append((number, text, label))
    return pairs


def _check_one_label_a_line(
    split_up: list[tuple[int, list[str], list[str]]], name: str, labels_name: str
) -> None:
    """A class may be called "very good", but tags that are out of step seldom repeat as a whole."""
    several = [(number, words, tags) for number, words, tags in split_up if len(tags) > 1]
    distinct = {tuple(tags) for _, _, tags in several}
    if 2 * len(several) > len(split_up) and 2 * len(distinct) > len(several):
        for number, words, tags in several:
            if len(words) != len(tags):
                raise _unequal(number, words, tags, name, labels_name)


def _unequal(number: int, words: list[str], tags: list[str], name: str, labels_name: str) -> LayerprobeError:
    return LayerprobeError(
        f"{name}, line {number}: {len(words)} words, but {len(tags)} labels in {labels_name}. "
        "Give one label for each word, with spaces between them, or one for each line."
    )


def _words(line: str) -> list[str]:
    return re.findall(r"[^ \t]+", line.strip())  # a no-break space is part of its word
