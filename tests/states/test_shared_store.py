"""A store that other machines use too, or that cannot be written; and the sizes that limit it."""

import errno
import fcntl
import os
import socket
import time

import pytest

import layerprobe as lp
from tests import disks
from tests.internals import store

KEY = "a" * 32


@pytest.fixture
def leased(empty_cache):
    def lease():
        held = store.Lease(KEY, "gpt2", "sample")
        (held.folder / "00000.bin").write_bytes(bytes(1000))
        return held

    return lease


def test_a_lease_holds_on_a_machine_that_cannot_see_its_lock(leased, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    held = leased()
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    assert store.clear()[0] == []
    (path,) = held.folder.glob("*.lease")
    os.utime(path, (0, time.time() - 2 * 3600))  # its machine has gone down
    assert [entry.key for entry in store.clear()[0]] == [KEY]


def test_the_store_works_where_locking_fails(
    leased, monkeypatch, tiny_gpt2, few_sentences, tmp_path, quick_reports
):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    held = leased()
    assert store.clear()[0] == []
    held.end()
    assert [entry.key for entry in store.clear()[0]] == [KEY]
    run = lp.sweep(tiny_gpt2, few_sentences, label="upos", layers=1, l2=1.0, controls=1, folds=1)
    assert lp.load(run.save(tmp_path / "run")).result == run.result


def test_a_long_job_keeps_its_lease_fresh(leased, monkeypatch):
    monkeypatch.setattr("layerprobe.states.store._SECONDS_BETWEEN_TOUCHES", 0.01)
    held = leased()
    (path,) = held.folder.glob("*.lease")
    os.utime(path, (0, 0))
    for _ in range(1000):
        if path.stat().st_mtime:
            break
        time.sleep(0.01)
    assert path.stat().st_mtime
    del held
    assert not path.exists()


def test_a_read_only_store_is_listed_and_cannot_be_cleared(leased, empty_cache, cli):
    leased()
    with disks.unwritable(empty_cache):
        status, printed, _ = cli("cache", "list")
        assert status == 0 and "gpt2" in printed
        status, _, errors = cli("cache", "clear")
        assert status == 2 and "Cannot write to" in errors and "Read-only" in errors


def test_sizes_are_decimal_unless_they_say_otherwise(monkeypatch):
    def limit(text):
        monkeypatch.setenv("LAYERPROBE_CACHE_LIMIT", text)
        return store.size_limit()

    sizes = {"7": 7, "7B": 7, "2k": 2e3, "500 Mb": 5e8, " 1.5 G ": 1.5e9, "2TB": 2e12, "1GiB": 2**30}
    assert {text: limit(text) for text in sizes} == sizes
    for text in ("1,5GB", "1 000 MB", "4 GB each", "-1", "1e9", "much"):
        with pytest.raises(lp.LayerprobeError, match="like 500MB"):
            limit(text)
