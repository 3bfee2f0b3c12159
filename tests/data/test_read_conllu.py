import re

import conllu
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerprobe as lp
from tests.internals import ReadingLog, read_conllu


def line(id, form, feats="_", misc="_", upos="X"):
    return f"{id}\t{form}\t_\t{upos}\t_\t{feats}\t0\troot\t_\t{misc}\n"


def parse(content, name="a.conllu"):
    return read_conllu(content, name, ReadingLog())


def pieces(text):
    return [text.text[start:end] for start, end in text.words]


def assert_matches_oracle(path):
    sentences = [s for s in conllu.parse(path.read_text(encoding="utf-8")) if len(s)]
    corpus = lp.read(path)
    assert len(corpus) == len(sentences)
    for text, sentence in zip(corpus.texts, sentences, strict=True):
        words = [word for word in sentence if isinstance(word["id"], int)]
        expected = {
            name: tuple(None if word[name] in ("_", None) else str(word[name]) for word in words)
            for name in ("lemma", "upos", "xpos", "head", "deprel")
        }
        expected["form"] = tuple(word["form"] for word in words)
        for name in {name for word in words for name in word["feats"] or ()}:
            expected[name] = tuple((word["feats"] or {}).get(name) for word in words)
        assert text.word_columns == expected
        assert text.text.split() == sentence.metadata["text"].split()
        assert text.id == sentence.metadata["sent_id"]


@pytest.mark.parametrize(
    "file",
    [
        "ud-english-ewt/en_ewt-ud-dev.conllu",
        "ud-arabic-pud/ar_pud-ud-test.conllu",
        "ud-chinese-gsdsimp/zh_gsdsimp-ud-test.conllu",
        "ud-finnish-tdt/fi_tdt-ud-dev.conllu",
        "ud-german-gsd/de_gsd-ud-dev.conllu",
        "ud-vietnamese-vtb/vi_vtb-ud-test.conllu",
    ],
)
def test_treebanks_agree_with_the_conllu_package(real_data, file):
    assert_matches_oracle(real_data / file)


def test_whole_ewt_has_its_published_counts(real_data):
    texts = lp.read(real_data / "ud-english-ewt").texts
    for split, counts in {"train": (12544, 204577), "dev": (2001, 25147), "test": (2077, 25094)}.items():
        sizes = [len(text.words) for text in texts if text.split == split]
        assert (len(sizes), sum(sizes)) == counts


def test_each_official_case_is_read_word_for_word_or_refused_with_its_line(real_data):
    cases = sorted((real_data / "conllu-test-cases").glob("*/*.conllu"))
    refused = set()
    for path in cases:
        try:
            corpus = lp.read(path)
        except lp.LayerprobeError as error:
            assert re.match(rf"{re.escape(path.name)}, line \d+: ", str(error))
            refused.add(f"{path.parent.name}/{path.stem}")
            continue
        forms = re.findall(r"(?m)^ *\d+ *\t *([^\t]*?) *\t", path.read_text(encoding="utf-8"))
        assert [form for text in corpus.texts for form in text.word_columns["form"]] == forms
    assert len(cases) == 96
    assert {name for name in refused if not re.match("invalid-level[12]", name)} == {"valid/empty-file"}
    assert {"invalid-level1/duplicate-id", "invalid-level1/overlapping-range"} <= refused
    assert not {"invalid-level1/non-unix-newline", "invalid-level1/missing-final-line"} & refused


def test_multiword_tokens_and_empty_nodes():
    (text,) = parse(
        line("1-2", "don't")
        + line(1, "do")
        + line(2, "n't")
        + line("2.1", "go")
        + line("3-4", "zum", misc="SpaceAfter=No")
        + line(3, "zu")
        + line(4, "dem", "Number=Sing")
        + line(5, "_", upos="_")
        + line(6, "#")
    )
    assert text.text == "don't zum_ #"
    assert pieces(text) == ["do", "n't", "zum", "zum", "_", "#"]
    assert text.word_columns["form"] == ("do", "n't", "zu", "dem", "_", "#")
    assert text.word_columns["Number"] == (None, None, None, "Sing", None, None)
    assert text.word_columns["upos"][4] is None


def test_documents_are_shared_between_files_only_by_an_explicit_id():
    content = "\n".join(
        comment + line(1, "a") for comment in ("", "# newdoc\n", "# genre = a = b\n", "# newdoc id = d\n")
    )
    first, second = parse(content), parse(content, "b.conllu")
    assert first[0].document is None
    assert first[1].document == first[2].document != second[1].document
    assert first[3].document == second[3].document == "d"
    assert [text.id for text in first] == ["1", "2", "3", "4"]
    assert first[2].columns == {"genre": "a = b"}


def test_a_sentence_cut_short_is_pointed_out():
    reading_log = ReadingLog()
    read_conllu("# text = a b\n" + line(1, "a"), "a.conllu", reading_log)
    assert "first at line 2" in reading_log.warnings[0]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (line(1, "b"), "expected word ID 2"),
        ("2\tb\n", "10 tab-separated fields"),
        (line(2, "b", "Number"), "Name=Value"),
        (line(2, "b", "Case=Nom|Case=Acc"), "twice"),
        (line("2-3", "bc") + line(2, "b"), "the range ends at word 3"),
    ],
)
def test_a_broken_line_is_named(second, cause):
    with pytest.raises(lp.LayerprobeError, match=f"line 2: .*{cause}"):
        parse(line(1, "a") + second)


forms = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=4)


@given(st.lists(st.tuples(st.lists(forms, min_size=1, max_size=3), st.booleans()), min_size=1, max_size=6))
def test_every_span_holds_its_form(tokens):
    content, surface, words = "", "", []
    for parts, glued in tokens:
        misc = "SpaceAfter=No" if glued else "_"
        if len(parts) > 1:
            content += line(f"{len(words) + 1}-{len(words) + len(parts)}", "".join(parts), misc=misc)
        for part in parts:
            words.append(part)
            content += line(len(words), part, misc=misc if len(parts) == 1 else "_")
        surface += "".join(parts) + " " * (not glued)
    (text,) = parse(content)
    assert (text.text, pieces(text)) == (surface.rstrip(" "), words)
