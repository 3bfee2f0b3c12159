"""Files that do not fit in memory, with the free memory made small."""

import gzip
import subprocess
import sys
import tracemalloc

import pytest

import layerprobe as lp
from tests.data.files import load, sentences
from tests.internals import formats, large_files

FREE = 2 * 10**6
RECORDS = {
    "a.csv.gz": ("text,label\n", '"één {}\n\nmore",1\n', "één {}\n\nmore"),
    "a.jsonl.gz": ("", '{{"text": "één {}", "label": 1}}\n', "één {}"),
    "a.conll.gz": ("", "één\tO\n{}\tO\nmore\tO\n\n", "één {} more"),
}


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(large_files, "free_host_memory", lambda: FREE)
    monkeypatch.setattr(large_files.decoding, "_CHUNK", 2**10)


def large(name, encoding="utf-8"):
    header, record, _ = RECORDS[name]
    return gzip.compress((header + "".join(map(record.format, range(10_000)))).encode(encoding), 1)


@pytest.mark.parametrize("name", RECORDS)
def test_a_file_that_would_not_fit_is_refused_before_it_is_unpacked(tmp_path, little_memory, name):
    with pytest.raises(lp.LayerprobeError, match=r"memory that is free.*`limit`"):
        load(tmp_path / name, large(name)[:-20])  # its damaged end is never reached


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", RECORDS)
def test_limit_draws_whole_records_from_the_part_that_fits(tmp_path, little_memory, name, encoding):
    content = large(name, encoding)
    tracemalloc.start()
    corpus = load(tmp_path / name, content, limit=9_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 100 < len(corpus) < 9_000 and peak < 1.5 * FREE
    assert sentences(corpus) == [RECORDS[name][2].format(at) for at in range(len(corpus))]
    assert "too large to read whole" in corpus.warnings[0]


def test_running_out_of_memory_anyway_is_a_plain_refusal(tmp_path, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(formats, "read_grid", exhausted)
    with pytest.raises(lp.LayerprobeError, match="does not fit in memory"):
        load(tmp_path / "a.csv", "text\na\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_a_limit_on_the_process_is_respected(tmp_path):
    path = tmp_path / "a.csv.gz"
    path.write_bytes(gzip.compress(b"text,label\n") + gzip.compress(b"some words,1\n" * 100_000, 1) * 100)
    script = """
import resource, sys, psutil
from layerprobe.data.reading import read
most = psutil.Process().memory_info().vms + 200 * 10**6
resource.setrlimit(resource.RLIMIT_AS, (most, most))
read(sys.argv[1])
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=False)
    assert "would take more than the 0.2 GB of memory that is free" in done.stderr
