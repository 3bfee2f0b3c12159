"""CoNLL-U treebanks. The line and ID structure is checked; the trees are not."""

import re
from collections.abc import Iterator
from functools import lru_cache
from sys import intern

from layerprobe.data.corpus import Text
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Span

_FIELDS = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
_KEPT = {"lemma": 2, "upos": 3, "xpos": 4, "head": 6, "deprel": 7}
_RANGE = re.compile(r"([1-9][0-9]{0,8})-([1-9][0-9]{0,8})")
_EMPTY_NODE = re.compile(r"[0-9]+\.[0-9]+")
NEWDOC = re.compile(r"newdoc(?:[ _]id)?")

_Line = tuple[int, str]
_Token = tuple[list[str], int]  # a surface token's fields, and how many words it holds


def read_conllu(content: str, name: str, reading_log: ReadingLog) -> list[Text]:
    """One Text for each sentence."""
    texts: list[Text] = []
    document = None
    unlike_comment = []
    for comments, lines in _sentences(content, name):
        columns = {}
        for number, comment in comments:
            key, equals, value = (part.strip() for part in comment.partition("="))
            if NEWDOC.fullmatch(key):
                document = value or f"{name}, line {number}"
            elif key and equals:
                columns[key] = value
        rows, features, tokens = _words(lines, name)
        forms = tuple([intern(row[1]) for row in rows])
        text, spans = _surface(tokens, forms)
        stated = columns.pop("text", text)
        if stated != text and "".join(stated.split()) != "".join(text.split()):
            unlike_comment.append(lines[0][0])
        texts.append(
            Text(
                text,
                f"{name}, line {lines[0][0]}",
                id=columns.pop("sent_id", "") or str(len(texts) + 1),
                words=spans,
                word_columns={"form": forms} | _annotations(rows, features),
                columns=columns,
                document=document,
            )
        )
    if unlike_comment:
        reading_log.warnings.append(
            f"{name}: in {len(unlike_comment):,} of {len(texts):,} sentences the words do not spell the "
            f"`# text` comment (first at line {unlike_comment[0]}). The model reads the words."
        )
    return texts


def _sentences(content: str, name: str) -> Iterator[tuple[list[_Line], list[_Line]]]:
    comments: list[_Line] = []
    lines: list[_Line] = []
    for number, raw in enumerate([*content.split("\n"), ""], 1):
        line = raw.strip()
        if not line:
            if lines:
                yield comments, lines
                comments, lines = [], []
        elif line[0] != "#":
            lines.append((number, line))
        elif lines:
            raise LayerprobeError(
                f"{name}, line {number}: a comment inside a sentence. "
                "Put an empty line between sentences, and comments before the first word."
            )
        else:
            comments.append((number, line[1:]))


def _words(lines: list[_Line], name: str) -> tuple[list[list[str]], list[dict[str, str]], list[_Token]]:
    rows: list[list[str]] = []
    features = []
    tokens: list[_Token] = []
    covered = 0  # the last word inside a multiword token
    range_line = number = lines[0][0]
    try:
        for number, line in lines:
            fields = _fields(line)
            expected = len(rows) + 1
            if fields[0] == str(expected):
                rows.append(fields)
                features.append(_features(fields[5]))
                if expected > covered:
                    tokens.append((fields, 1))
            elif match := _RANGE.fullmatch(fields[0]):
                if not covered < int(match[1]) == expected <= int(match[2]):
                    raise ValueError(
                        f"the range {fields[0]} must rise, precede its first word, and overlap no other"
                    )
                covered, range_line = int(match[2]), number
                tokens.append((fields, covered - expected + 1))
            elif not _EMPTY_NODE.fullmatch(fields[0]):
                raise ValueError(
                    f"expected word ID {expected}, found {fields[0][:20]!r}. "
                    "Number each sentence's words from 1, with an empty line between sentences"
                )
        if covered > len(rows):
            number = range_line
            raise ValueError(f"the range ends at word {covered}, but the sentence has {len(rows)}")
        if not rows:
            raise ValueError("a sentence with no words. Remove it")
    except ValueError as error:
        raise LayerprobeError(f"{name}, line {number}: {error}.") from None
    return rows, features, tokens


def _fields(line: str) -> list[str]:
    fields = line.split("\t")
    if len(fields) != len(_FIELDS):
        raise ValueError(
            f"CoNLL-U has 10 tab-separated fields, but this line has {len(fields)}. "
            "Mend the line, or give --format conll for other columns"
        )
    if " " in line or not line.replace("\t", "").isprintable():
        fields = [field.strip() or field.strip(" ") for field in fields]  # a form may be a no-break space
    if "" in fields:
        raise ValueError(f"{_FIELDS[fields.index('')]} is empty. Write _ where there is no value")
    return fields


@lru_cache(maxsize=2**14)
def _features(field: str) -> dict[str, str]:
    features: dict[str, str] = {}
    for feature in field.split("|") if field != "_" else ():
        key, _, value = (part.strip() for part in feature.partition("="))
        if not key or not value:
            raise ValueError(
                f"the feature {feature[:40]!r} must be written Name=Value. Mend it, or give --format conll"
            )
        if features.setdefault(key, value) != value or key == "form" or key in _KEPT:
            raise ValueError(f"{key} is given twice. Write several values as Name=A,B")
    return features


def _annotations(rows: list[list[str]], features: list[dict[str, str]]) -> dict[str, tuple[str | None, ...]]:
    columns = {
        column: tuple([None if row[place] == "_" else intern(row[place]) for row in rows])
        for column, place in _KEPT.items()
    }
    for key in sorted(set().union(*features)):
        values = [word.get(key) for word in features]
        columns[key] = tuple(
            [None if value == "_" else value for value in values] if "_" in values else values
        )
    return columns


def _surface(tokens: list[_Token], forms: tuple[str, ...]) -> tuple[str, tuple[Span, ...]]:
    pieces = []
    spans: list[Span] = []
    start = 0
    for fields, size in tokens:
        form, misc = fields[1], fields[9]
        end = start + len(form)
        if size > 1 and "".join(parts := forms[len(spans) : len(spans) + size]) == form:
            for part in parts:
                spans.append((start, start + len(part)))
                start += len(part)
        else:
            spans += [(start, end)] * size
        joined = misc != "_" and "SpaceAfter=No" in misc.split("|")
        pieces.append(form if joined else form + " ")
        start = end + (not joined)
    return "".join(pieces).removesuffix(" "), tuple(spans)
