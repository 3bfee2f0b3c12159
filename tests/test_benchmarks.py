"""The benchmark for a GPU must work the first time that it meets one."""

import re
import sys

import numpy as np

from benchmarks import gpu


def test_the_gpu_benchmark_fills_its_rows_with_no_data_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "EWT", tmp_path / "absent")
    options = "--device cpu --shape tiny --share 0.02 --scores-share 0.01 --parts speed scores"
    monkeypatch.setattr(sys, "argv", ["gpu", *options.split()])
    gpu.main()
    printed = capsys.readouterr().out
    assert re.search(r"bare bfloat16 pass: [\d.]+x", printed) and re.search(
        r"careful peer.*: [\d.]+x", printed
    )
    assert printed.count("  agrees: ") == 2
    assert all((gpu.ROOT / path).is_file() for path in gpu.DEVICE_TESTS)


def test_the_made_up_corpus_has_the_shape_of_ewt():
    lengths = [sentence.count("\n") + 1 for sentence in gpu.made_up_sentences(2000, seed=0)]
    assert 14.5 < np.mean(lengths) < 16 and 11 < np.std(lengths) < 13.5
