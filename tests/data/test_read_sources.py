"""Folders, `--dev` and `--test`, `--limit`, Python objects and downloads."""

import io
import sys
import tarfile
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerprobe as lp

PAIRS = [("good", "1"), ("not good", "0"), ("so so", "0")]
TEXTS, LABELS = map(list, zip(*PAIRS, strict=True))


def read_again(corpus):
    return lp.read(corpus.source, **corpus.settings.model_dump(exclude_defaults=True))


def fill(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text(f"text,label\n{name},1\n")
    return folder


def placed(corpus):
    return [(text.text, text.split) for text in corpus.texts]


def labelled(corpus):
    return [(text.text, text.columns["label"]) for text in corpus.texts]


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "validation.csv", "test.csv"),
        ("tr.csv", "va.csv", "te.csv"),
        ("tr_x-ud-train.csv", "tr_x-ud-dev.csv", "tr_x-ud-test.csv"),
        ("x17train.csv", "latestDev.csv", "x.test.all"),
    ],
)
def test_a_folders_files_are_placed_by_name(tmp_path, names):
    corpus = lp.read(fill(tmp_path, *names, "LICENSE.txt", "README.md", ".DS_Store"))
    assert placed(corpus) == list(zip(names, ("train", "dev", "test"), strict=True))
    assert not corpus.warnings


def test_a_lone_file_has_no_split_whatever_its_name(tmp_path):
    fill(tmp_path, "test.csv")
    assert placed(lp.read(tmp_path)) == placed(lp.read(tmp_path / "test.csv")) == [("test.csv", None)]


def test_flags_replace_a_folders_files_and_the_corpus_can_be_read_again(tmp_path, monkeypatch):
    fill(tmp_path / "a", "train.csv", "dev.csv", "test.csv")
    fill(tmp_path / "b", "train.csv")
    monkeypatch.chdir(tmp_path)
    corpus = lp.read("a", test="b/train.csv")
    assert placed(corpus) == [("train.csv", "train"), ("dev.csv", "dev"), ("train.csv", "test")]
    assert corpus.texts[0].origin != corpus.texts[2].origin
    assert placed(lp.read("a/test.csv", dev="a")) == [
        ("test.csv", "train"),
        ("dev.csv", "dev"),
    ]
    monkeypatch.chdir(tmp_path / "b")
    assert read_again(corpus) == corpus


def test_a_flag_replaces_the_rows_of_a_split_column_and_counts_them(tmp_path):
    rows = [{"text": side, "side": side} for side in ("train", "dev", "test")]
    corpus = lp.read(rows, split="side", test=fill(tmp_path, "x.csv") / "x.csv")
    assert placed(corpus) == [("train", "train"), ("dev", "dev"), ("x.csv", "test")]
    assert corpus.dropped == {"replaced by --test": 1}


def test_a_test_part_that_its_split_column_contradicts_is_pointed_out():
    corpus = lp.read({"train": [{"text": "a"}], "test": [{"text": "b", "split": "train"}]})
    assert placed(corpus) == [("a", "train"), ("b", "test")]
    assert "marks 1 texts otherwise" in corpus.warnings[0]


def test_files_with_no_split_names_are_joined_if_alike(tmp_path):
    assert [text.columns["file"] for text in lp.read(fill(tmp_path, "a.csv", "b.csv")).texts] == [
        "a.csv",
        "b.csv",
    ]
    (tmp_path / "c.csv").write_text("text,city\nx,y\n")
    with pytest.raises(lp.LayerprobeError, match=r"different columns.*a\.csv.*c\.csv \(city, text\)"):
        lp.read(tmp_path)


def test_a_folders_other_files_are_pointed_out_and_shards_are_joined(tmp_path):
    corpus = lp.read(fill(tmp_path, "train-00000-of-00002.csv", "train-00001-of-00002.csv", "extra.csv"))
    assert [text.split for text in corpus.texts] == ["train", "train"]
    assert "extra.csv" in corpus.warnings[0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a-train.csv", "b-train.csv"], "several train files"),
        (["data.csv", "test.csv"], "is the train set"),
        (["de.csv", "tr.csv"], "is the train set"),
        (["README.md"], "no data files"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, names, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.read(fill(tmp_path, *names))


def test_a_ud_release_is_read_from_its_conllu_files(tmp_path):
    (tmp_path / "not-to-release").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"x-ud-{split}.conllu").write_text(f"1\t{split}\t_\tX\t_\t_\t0\troot\t_\t_\n")
        (tmp_path / f"x-ud-{split}.txt").write_text("plain text\n")
    corpus = lp.read(tmp_path)
    assert (placed(corpus), corpus.warnings) == ([("train", "train"), ("test", "test")], ())


def test_data_named_like_paperwork_is_read(tmp_path):
    names = ["_more.csv", "citation.csv", "license_plates.csv", "notice_board.txt"]
    corpus = lp.read(fill(tmp_path, *names, "CITATION.cff", "LICENSE-MIT", "_SUCCESS"))
    assert [text.text for text in corpus.texts] == names


def test_folders_and_archives_are_pointed_out(tmp_path):
    fill(tmp_path / "train", "a.csv")
    (warning,) = lp.read(fill(tmp_path, "dev.zip", "test.csv")).warnings
    assert "left out dev.zip, train" in warning


def test_a_missing_file_gets_a_suggestion(tmp_path):
    with pytest.raises(lp.LayerprobeError, match=r"Did you mean 'cities\.csv'"):
        lp.read(fill(tmp_path, "cities.csv") / "citeis.csv")


def test_the_sample_and_a_corpus_that_is_already_read():
    corpus = lp.read("sample:")
    assert (corpus.source, corpus.name) == ("sample:", "sample")
    assert lp.read(corpus) is corpus
    smaller = lp.read(lp.read(corpus, limit=100), limit=40)
    assert 40 <= len(smaller) < 45
    assert read_again(smaller) == smaller
    with pytest.raises(lp.LayerprobeError, match=r"give `text` to lp\.read"):
        lp.read(corpus, text="x")


def test_limit_covers_sorted_and_alternating_files():
    rows = [{"text": f"t{at}", "block": at // 100, "parity": at % 2} for at in range(1000)]
    texts = lp.read(rows, limit=100).texts
    assert set(Counter(text.columns["block"] for text in texts).values()) == {10}
    assert 35 <= sum(text.columns["parity"] == "0" for text in texts) <= 65


@given(st.lists(st.integers(1, 150), min_size=3, max_size=3), st.integers(1, 400))
def test_limit_keeps_order_proportions_and_pairs(pairs, limit):
    sizes = dict(zip(("train", "dev", "test"), (2 * count for count in pairs), strict=True))
    texts = [
        lp.Text(f"{s}{at}", "", document=f"{s}{at // 2}", split=s) for s in sizes for at in range(sizes[s])
    ]
    kept = lp.read(lp.Corpus(tuple(texts), "x"), limit=limit).texts
    wanted = {text.text for text in kept}
    assert list(kept) == [text for text in texts if text.text in wanted]
    assert set(Counter(text.document for text in kept).values()) == {2}
    for split, size in sizes.items():
        share = min(size, max(limit * size / len(texts), min(5, limit)))
        assert abs(sum(text.split == split for text in kept) - share) <= 2


@pytest.mark.parametrize(
    "source",
    [
        PAIRS,
        [(int(label), text) for text, label in PAIRS],
        [{"text": text, "label": np.int64(label)} for text, label in PAIRS],
        {"sentence": np.array(TEXTS), "label": np.array(LABELS, dtype=int)},
        (TEXTS, LABELS),
        np.array(PAIRS),
    ],
)
def test_python_objects(source):
    corpus = lp.read(source)
    assert (labelled(corpus), corpus.source) == (PAIRS, None)


def test_the_header_of_a_list_of_rows_is_not_data():
    rows = [("Das ist gut", "ja"), ("Das ist schlecht", "nein")]
    expected = [{"satz": text, "wert": label} for text, label in rows]
    for corpus in (
        lp.read({"columns": ["satz", "wert"], "index": [0, 1], "data": rows}),
        lp.read([("satz", "wert"), *rows], header=True),
    ):
        assert [text.columns for text in corpus.texts] == expected
    assert labelled(lp.read({"columns": [0, 1], "data": PAIRS})) == PAIRS
    assert [text.columns["y"] for text in lp.read([("text", "y"), *PAIRS]).texts] == LABELS
    assert len(lp.read([("text", "label"), *PAIRS], header=False)) == 4


def test_lists_of_strings_words_and_splits():
    assert placed(lp.read(TEXTS)) == [(text, None) for text in TEXTS]
    (text,) = lp.read([(["a", "cat"], ["DET", "NOUN"])]).texts
    assert (text.text, text.word_columns["label"]) == ("a cat", ("DET", "NOUN"))
    assert placed(lp.read({"test": ["b"], "train": ["a"]})) == [("a", "train"), ("b", "test")]
    assert placed(lp.read({"city": ["a", "b"], "is_test": [False, True]})) == [
        ("a", "train"),
        ("b", "test"),
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (3, "of type int"),
        ([], "no texts"),
        ({"text": ["a"], "label": [1, 2]}, "differ in length"),
        ([("a b", 1), ("c d",)], "row 2: expected 2 values"),
        ([(["a", "b"], ["X"])], "row 1: 2 words but 1"),
    ],
)
def test_bad_objects_are_refused(source, message):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.read(source)


def test_pandas_frames():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"text": [*TEXTS, None], "label": [1, 0, None, 1], "x": np.float32(0.1)})
    corpus = lp.read(frame)
    assert labelled(corpus) == [*PAIRS[:2], ("so so", "")]
    assert (corpus.dropped, corpus.texts[0].columns["x"]) == ({"empty text": 1}, "0.1")
    assert labelled(lp.read(pd.DataFrame(PAIRS))) == PAIRS


def test_datasets_and_their_parquet_files_give_class_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    classes = datasets.ClassLabel(names=["neg", "pos"])
    features = datasets.Features(
        {
            "tokens": datasets.Sequence(datasets.Value("string")),
            "tags": datasets.Sequence(classes),
            "label": classes,
        }
    )
    part = datasets.Dataset.from_dict(
        {"tokens": [["a", "b"], ["c"]], "tags": [[1, 0], [0]], "label": [1, -1]}, features
    )
    part.to_parquet(tmp_path / "a.parquet")
    for source in (part, part.with_format("numpy"), tmp_path / "a.parquet"):
        corpus = lp.read(source)
        assert labelled(corpus) == [("a b", "pos"), ("c", "")]
        assert corpus.texts[0].word_columns["tags"] == ("pos", "neg")
    corpus = lp.read(datasets.DatasetDict(validation=part, train=part, unsupervised=part))
    assert [text.split for text in corpus.texts] == ["train", "train", "dev", "dev"]
    assert "unsupervised" in corpus.warnings[0]


def test_splits_with_longer_names():
    assert placed(lp.read({"test_sft": ["b"], "train_sft": ["a"]})) == [("a", "train"), ("b", "test")]
    datasets = pytest.importorskip("datasets")
    part = datasets.Dataset.from_dict({"text": ["a"]})
    assert placed(lp.read(datasets.DatasetDict(train_sft=part, test_sft=part))) == [
        ("a", "train"),
        ("a", "test"),
    ]
    with pytest.raises(lp.LayerprobeError, match="several train sets"):
        lp.read(datasets.DatasetDict(train_sft=part, train_gen=part))
    with pytest.raises(lp.LayerprobeError, match="whole tables, under 'en', 'de'"):
        lp.read(datasets.DatasetDict(en=part, de=part))


def test_parquet_without_the_extra_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(lp.LayerprobeError, match=r"layerprobe\[datasets\]"):
        lp.read(fill(tmp_path, "a.parquet"))


def release():
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, word in {"x-ud-train": "a", "x-ud-test": "b", "not-to-release/y-train": "c"}.items():
            content = f"1\t{word}\t_\tX\t_\t_\t0\troot\t_\t_\n".encode()
            member = tarfile.TarInfo(f"UD_Toy-One-r2.16/{name}.conllu")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.path != "/UD_Toy-One/archive/r2.16.tar.gz":
            self.send_error(404)
            return
        body = release()
        self.send_response(200)
        if self.server.states_length:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: self.server.cut_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(empty_cache, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.requests, server.cut_at, server.states_length = 0, None, True
        monkeypatch.setenv("LAYERPROBE_UD_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_treebank_is_downloaded_once(mirror):
    corpus = lp.read("ud:Toy-One")
    assert placed(corpus) == [("a", "train"), ("b", "test")]
    assert read_again(corpus) == corpus
    assert (corpus.source, mirror.requests) == ("ud:Toy-One", 1)


def test_an_unknown_treebank(mirror):
    with pytest.raises(lp.LayerprobeError, match=r"has no treebank Toy-Two \(404"):
        lp.read("ud:Toy-Two")
    with pytest.raises(lp.LayerprobeError, match="like ud:English-EWT"):
        lp.read("ud:../Toy-One")
    assert mirror.requests == 1


@pytest.mark.parametrize("states_length", [True, False])
@pytest.mark.parametrize("cut_at", [100, -4])
def test_a_cut_download_leaves_nothing_and_can_be_retried(mirror, empty_cache, states_length, cut_at):
    mirror.cut_at, mirror.states_length = cut_at, states_length
    with pytest.raises(lp.LayerprobeError, match=r"(?i)try again"):
        lp.read("ud:Toy-One")
    assert not [path for path in empty_cache.rglob("*") if path.is_file() and path.suffix != ".lock"]
    mirror.cut_at = None
    assert len(lp.read("ud:Toy-One")) == 2
