"""FASTA, with a label for each sequence or each residue."""

import random

import pytest

import layerprobe as lp
from tests.network.test_without_offsets import RESIDUES, esm


def read(tmp_path, content, **options):
    (tmp_path / "data.fasta").write_bytes(content.encode())
    return lp.read(tmp_path / "data.fasta", **options)


def test_wrapped_records_with_the_fields_of_flip(tmp_path):
    corpus = read(
        tmp_path,
        ">a TARGET=1.5 SET=train VALIDATION=False\r\nMKTA\r\nYI\r\n\r\n"
        ">b TARGET=2 SET=train VALIDATION=True\r\nGG\r\n>c TARGET=3 SET=test VALIDATION=False\r\nWC*",
    )
    assert corpus.per_text("text") == ["MKTAYI", "GG", "WC*"]
    assert corpus.per_text("target") == ["1.5", "2", "3"]
    assert corpus.per_text("split") == ["train", "dev", "test"]


@pytest.mark.parametrize(
    ("header", "column", "value"),
    [
        ("sp|P1|A_HUMAN A protein OS=Homo sapiens OX=9606", "OS", "Homo sapiens"),
        ("P1|cell wall", "field2", "cell wall"),
        ("P1 cell wall", "description", "cell wall"),
        ("P1 [gene=abc] [protein=a b]", "protein", "a b"),
    ],
)
def test_parts_of_a_header_are_columns(header, column, value, tmp_path):
    assert read(tmp_path, f">{header}\nMKT\n").per_text(column) == [value]


def test_a_second_line_is_never_guessed_at(tmp_path):
    content = ">a\nMKT\nHHC\n>b\nGG\nEC\n"
    with pytest.raises(lp.LayerprobeError, match=r"line 1.*labelled-fasta"):
        read(tmp_path, content)
    assert read(tmp_path, content, format="fasta").per_text("text") == ["MKTHHC", "GGEC"]
    assert read(tmp_path, content, format="labelled-fasta").per_word("label") == list("HHCEC")
    with pytest.raises(lp.LayerprobeError, match="line 4: the sequence has 2 residues and 3 labels"):
        read(tmp_path, content[:-1] + "C", format="labelled-fasta")


def test_a_file_of_labels_is_matched_by_id(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "sequences.fasta").write_text(">a\nMKT\n>b\nGG\n")
    (folder / "labels.fasta").write_text(">b SET=test\n01\n>a SET=train\n11\n0\n")
    corpus = lp.read(folder)
    assert corpus.per_word("label") == list("11001")
    assert corpus.per_text("split") == ["train", "test"]
    (folder / "labels.fasta").write_text(">a\n110\n")
    with pytest.raises(lp.LayerprobeError, match="has no record 'b'"):
        lp.read(folder)


@pytest.mark.parametrize("label", ["label", "TARGET"])
def test_a_saved_probe_of_proteins_finds_what_was_planted(label, tmp_path, quick_reports):
    draw, model, records = random.Random(0), esm(tmp_path), []
    for number in range(80):
        sequence = "".join(draw.choices(RESIDUES[number % 2 * 8 :][:12], k=draw.randint(15, 25)))
        labels = "".join("H" if residue in "LAVIFM" else "C" for residue in sequence)
        records.append(f">p{number} TARGET={'ab'[number % 2]}\n{sequence}\n{labels}\n")
    corpus = read(tmp_path, "".join(records), format="labelled-fasta")
    probe = lp.sweep(model, corpus, label=label, folds=1).probe()
    probe.save(tmp_path / "probe.safetensors")
    loaded = lp.Probe.load(tmp_path / "probe.safetensors", model=model)
    truth = corpus.per_word("label") if label == "label" else corpus.per_text("TARGET")
    predicted = loaded.predict(corpus)
    assert sum(a.label == b for a, b in zip(predicted, truth, strict=True)) > 0.95 * len(truth)
