"""Treebanks: CoNLL-U, CoNLL-U Plus and CoNLL-X. The line and ID structure is checked; the trees are not."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from sys import intern
from typing import NamedTuple

from layerprobe.data.corpus import Corpus, Text
from layerprobe.data.readers.column_names import positions
from layerprobe.data.readers.table import ReadingLog
from layerprobe.errors import LayerprobeError
from layerprobe.passage import Span

NEWDOC = re.compile(r"newdoc(?:[ _]id)?")
DECLARATION = re.compile(r"#[^\S\n]*global\.columns[^\S\n]*=(.*)")

_NOT_LABELS = ("ID", "FORM", "FEATS", "DEPS", "MISC")
_RESERVED = ("form", "lemma", "upos", "xpos", "head", "deprel")
_UNNAMED_FEATURES = "feats"
_RANGE = re.compile(r"([1-9][0-9]{0,8})-([1-9][0-9]{0,8})")
_EMPTY_NODE = re.compile(r"[0-9]+\.[0-9]+")

_Line = tuple[int, str]
STANDARD = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
_SAMPLE_CHARACTERS = 100_000
_PLACEHOLDER = re.compile(r"_+|\[WORD\]")
_FEWEST_WORDS = 3  # a shorter sentence may really be a rule drawn with underscores
_REMEDY = "The data was distributed without its text; its README should say how to restore the words."

_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|([stnr]))")
_ESCAPED = {"s": " ", "t": "\t", "n": "\n", "r": "\r"}


class _Sentence(NamedTuple):
    comments: list[_Line]
    lines: list[_Line]
    columns: tuple[str, ...]  # as `global.columns` spells them


class _Word(NamedTuple):
    fields: dict[str, str]
    features: dict[str, str]


def read_conllu(content: str, name: str, reading_log: ReadingLog) -> list[Text]:
    """One Text for each sentence."""
    texts: list[Text] = []
    document = None
    unlike_comment = []
    # In CoNLL-U every feature has a name. Older treebanks write `sg|nom`.
    needs_names = name.lower().removesuffix(".gz").endswith(".conllu")
    for sentence in _sentences(content, name, reading_log):
        metadata = {}
        for number, comment in sentence.comments:
            key, equals, value = (part.strip() for part in comment.partition("="))
            if NEWDOC.fullmatch(key):
                document = value or f"{name}, line {number}"
            elif key and equals:
                metadata[key] = value
        words, tokens = _words(sentence, name, needs_names)
        forms = tuple([intern(word.fields["FORM"]) for word in words])
        text, spans = _surface_text(tokens, forms)
        stated = metadata.pop("text", text)
        if stated != text and "".join(stated.split()) != "".join(text.split()):
            unlike_comment.append(sentence.lines[0][0])
        texts.append(
            Text(
                text,
                f"{name}, line {sentence.lines[0][0]}",
                id=metadata.pop("sent_id", "") or str(len(texts) + 1),
                words=spans,
                word_columns={"form": forms} | _annotations(words, sentence.columns),
                columns=metadata,
                document=document,
                header=() if sentence.columns == STANDARD else tuple(map(_our_name, sentence.columns)),
            )
        )
    if unlike_comment:
        reading_log.warnings.append(
            f"{name}: in {len(unlike_comment):,} of {len(texts):,} sentences the words do not spell the "
            f"`# text` comment (first at line {unlike_comment[0]}). The model reads the words."
        )
    if not needs_names and any(_UNNAMED_FEATURES in text.word_columns for text in texts):
        reading_log.note(name, f"features with no name are in the column {_UNNAMED_FEATURES!r}.")
    return texts


def _sentences(content: str, name: str, reading_log: ReadingLog) -> Iterator[_Sentence]:
    comments: list[_Line] = []
    lines: list[_Line] = []
    columns: tuple[str, ...] = ()
    for number, raw in enumerate([*content.split("\n"), ""], 1):
        line = raw.strip()
        if not line:
            if lines:
                columns = columns or _undeclared_columns(content, name, reading_log)
                yield _Sentence(comments, lines, columns)
                comments, lines = [], []
        elif line[0] != "#" or _is_word_with_hash(line, columns):
            lines.append((number, line))
        elif lines:
            raise LayerprobeError(
                f"{name}, line {number}: a comment inside a sentence. "
                "Put an empty line between sentences, and comments before the first word."
            )
        elif declaration := DECLARATION.match(line):
            columns = _declared_columns(declaration[1], f"{name}, line {number}")
        else:
            comments.append((number, line[1:]))


def _is_word_with_hash(line: str, columns: tuple[str, ...]) -> bool:
    """Where the first column is not the ID, a word's line may start like a comment."""
    if not columns or columns[0] == "ID" or DECLARATION.match(line):
        return False
    return line.count("\t") == len(columns) - 1 and not line.startswith("# ")


def _declared_columns(declared: str, origin: str) -> tuple[str, ...]:
    columns = tuple(column.upper() if column.upper() in STANDARD else column for column in declared.split())
    if "FORM" not in columns or len(set(columns)) < len(columns):
        raise LayerprobeError(f"{origin}: global.columns must name each column once, and one of them FORM.")
    return columns


def _our_name(column: str) -> str:
    return column.lower() if column in STANDARD else column


class Token(NamedTuple):
    """What stands in the text: one word, or a multiword token such as "don't"."""

    form: str
    misc: str
    words: int


def _words(sentence: _Sentence, name: str, needs_names: bool) -> tuple[list[_Word], list[Token]]:
    words: list[_Word] = []
    tokens: list[Token] = []
    covered = 0  # the last word inside a multiword token
    range_line = number = sentence.lines[0][0]
    try:
        for number, line in sentence.lines:
            fields = _fields(line, sentence.columns)
            expected = len(words) + 1
            word_id = fields.get("ID", str(expected))
            if word_id == str(expected):
                words.append(_Word(fields, _features(fields.get("FEATS", "_"), needs_names)))
                if expected > covered:
                    tokens.append(Token(fields["FORM"], fields.get("MISC", "_"), 1))
            elif match := _RANGE.fullmatch(word_id):
                if not covered < int(match[1]) == expected <= int(match[2]):
                    raise ValueError(
                        f"the range {word_id} must rise, precede its first word, and overlap no other"
                    )
                covered, range_line = int(match[2]), number
                tokens.append(Token(fields["FORM"], fields.get("MISC", "_"), covered - expected + 1))
            elif not _EMPTY_NODE.fullmatch(word_id):
                raise ValueError(
                    f"expected word ID {expected}, found {word_id[:20]!r}. "
                    "Number each sentence's words from 1, with an empty line between sentences"
                )
        if covered > len(words):
            number = range_line
            raise ValueError(f"the range ends at word {covered}, but the sentence has {len(words)}")
        if not words:
            raise ValueError("a sentence with no words. Remove it")
    except ValueError as error:
        raise LayerprobeError(f"{name}, line {number}: {error}.") from None
    return words, tokens


def _fields(line: str, columns: tuple[str, ...]) -> dict[str, str]:
    fields = line.split("\t")
    if len(fields) != len(columns):
        raise ValueError(
            f"this treebank has {len(columns)} tab-separated fields, but this line has {len(fields)}. "
            "Mend the line, name the columns in a `# global.columns` comment, or give `--format conll`"
        )
    if " " in line or not line.replace("\t", "").isprintable():
        fields = [field.strip() or field.strip(" ") for field in fields]  # a form may be a no-break space
    if "" in fields:
        raise ValueError(f"{columns[fields.index('')]} is empty. Write _ where there is no value")
    return dict(zip(columns, fields, strict=True))


@lru_cache(maxsize=2**14)
def _features(field: str, needs_names: bool) -> dict[str, str]:
    features: dict[str, str] = {}
    unnamed = []
    for feature in field.split("|") if field != "_" else ():
        key, equals, value = (part.strip() for part in feature.partition("="))
        if key and not equals and not needs_names:
            unnamed.append(key)
        elif not key or not value:
            raise ValueError(
                f"the feature {feature[:40]!r} must be written Name=Value. "
                "Mend it, or name the file .conllx if its features have no names"
            )
        elif features.setdefault(key, value) != value or key in _RESERVED:
            raise ValueError(f"{key} is given twice. Write several values as Name=A,B")
    if unnamed:
        features[_UNNAMED_FEATURES] = "|".join(unnamed)
    return features


def _annotations(words: list[_Word], columns: tuple[str, ...]) -> dict[str, tuple[str | None, ...]]:
    values = {
        _our_name(column): [word.fields[column] for word in words]
        for column in columns
        if column not in _NOT_LABELS
    }
    for key in sorted({key for word in words for key in word.features} - values.keys()):
        values[key] = [word.features.get(key, "_") for word in words]
    return {
        column: tuple([None if value == "_" else intern(value) for value in cells])
        for column, cells in values.items()
    }


def _undeclared_columns(content: str, name: str, reading_log: ReadingLog) -> tuple[str, ...]:
    """The standard ten, unless the lines agree on another number. Then the rest go by position."""
    lines = map(str.strip, content[:_SAMPLE_CHARACTERS].split("\n"))
    rows = [line.split("\t") for line in lines if line and not line.startswith("#")]
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    if width == len(STANDARD) or width < 3 or count <= max(1, 0.75 * len(rows)):
        return STANDARD
    heads = {cells[STANDARD.index("HEAD")] for cells in rows if len(cells) == width > len(STANDARD)} - {"_"}
    known = STANDARD if "0" in heads and all(map(str.isdecimal, heads)) else STANDARD[:2]
    reading_log.warnings.append(
        f"{name} has {width} columns and no `# global.columns` line to name them. "
        f"They were read as {' '.join(known)}, and the rest go by position."
    )
    return (*known, *positions(width)[len(known) :])


def with_their_words(texts: list[Text], name: str, reading_log: ReadingLog) -> list[Text]:
    """The sentences that have words. Those with placeholders are counted, and a file of them is refused."""
    blanks = [text for text in texts if _is_blank(text)]
    if len(blanks) == len(texts) and sum(len(text.words) for text in blanks) > 1:
        raise LayerprobeError(f"{blanks[0].origin}: every word is a placeholder such as _. {_REMEDY}")
    if not any(len(text.words) >= _FEWEST_WORDS for text in blanks):
        return texts
    reading_log.dropped["text withheld"] += len(blanks)
    reading_log.warnings.append(
        f"{name}: left out {len(blanks):,} of {len(texts):,} sentences in which every word is a placeholder "
        f"such as _ (first at {blanks[0].origin}). {_REMEDY}"
    )
    return [text for text in texts if not _is_blank(text)]


def _is_blank(text: Text) -> bool:
    return all(_PLACEHOLDER.fullmatch(form or "") for form in text.word_columns["form"])


def _surface_text(tokens: list[Token], forms: tuple[str, ...]) -> tuple[str, tuple[Span, ...]]:
    """The text, and each word's span. Words that do not spell their token share all of it."""
    pieces = []
    spans: list[Span] = []
    start = 0
    for form, misc, words in tokens:
        end = start + len(form)
        if words > 1 and "".join(parts := forms[len(spans) : len(spans) + words]) == form:
            for part in parts:
                spans.append((start, start + len(part)))
                start += len(part)
        else:
            spans += [(start, end)] * words
        gap = " " if misc == "_" else _gap_after(misc)
        pieces += [form, gap]
        start = end + len(gap)
    return "".join(pieces[:-1]), tuple(spans)


def with_single_spaces(corpus: Corpus) -> Corpus:
    """The corpus without `SpacesAfter`, which is how a run saved in format 1 saw it."""
    return replace(corpus, texts=tuple(_single_spaced(text) if text.words else text for text in corpus.texts))


def _single_spaced(text: Text) -> Text:
    rebuilt = ""
    moved: dict[Span, Span] = {}
    previous_end = 0
    for start, end in dict.fromkeys(text.words):  # the words of a multiword token may share a span
        if start > previous_end:
            rebuilt += " "
        moved[start, end] = (len(rebuilt), len(rebuilt) + end - start)
        rebuilt += text.text[start:end]
        previous_end = end
    return replace(text, text=rebuilt, words=tuple(moved[span] for span in text.words))


def _gap_after(misc: str) -> str:
    attributes = misc.split("|")
    if "SpaceAfter=No" in attributes:
        return ""
    for attribute in attributes:
        if attribute.startswith("SpacesAfter="):
            gap = _ESCAPE.sub(_unescaped, attribute.removeprefix("SpacesAfter=")).replace("\r\n", "\n")
            return gap if gap.isspace() else " "  # some tools keep stripped markup here
    return " "


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else _ESCAPED[escape[2]]
