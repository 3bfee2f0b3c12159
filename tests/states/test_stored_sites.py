"""Sites of every kind go through the store together, and come back as a probe's features."""

import os

import numpy as np
import pytest
import torch

import layerprobe as lp
from tests import tiny
from tests.internals import (
    PARTIAL_SUFFIX,
    Extraction,
    ModelSettings,
    Shards,
    encode,
    extraction,
    network_of,
    plain_runner,
    pooled_states,
    rows_of,
)

HEADS = [lp.Site(2, "head", index) for index in (3, 0, 2)]
MIXED = [lp.Site(0), *HEADS, lp.Site(1, "neurons"), lp.Site(2, "mlp"), lp.Site(2)]


@pytest.fixture
def extract(few_sentences, monkeypatch, empty_cache):
    monkeypatch.setattr(extraction, "_SHARD_TOKENS", 100)
    model = network_of(tiny.model())
    rows = rows_of(few_sentences)
    encoding = encode(model, rows.passages, rows.unit, ModelSettings())
    unstored = pooled_states(plain_runner(model), encoding.passages, encoding.rule, MIXED)
    return lambda sites, **options: Extraction(
        model, encoding, sites, ModelSettings(**options), "few"
    ), unstored


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-4), ("float16", 1e-2)])
def test_a_mix_of_sites_comes_back_as_it_went_in(extract, precision, tolerance):
    plan, unstored = extract
    states = plan(MIXED, store_dtype=precision).run()
    assert len(states.source.shards.sizes) > 2 and states.sites == tuple(MIXED)
    assert list(states) == [0, *(head.key for head in HEADS), "layer_1.neurons", "layer_2.mlp", 2]
    chosen = np.random.default_rng(0).integers(len(states.span_rows), size=50)
    for site in MIXED:
        found = states.features(site)[chosen]
        torch.testing.assert_close(found, unstored[site][chosen], atol=tolerance, rtol=tolerance)


def test_only_a_long_abandoned_draft_of_a_file_is_removed(tmp_path):
    shards = Shards(tmp_path, (2,), {lp.Site(0): 3}, "float32")
    shards.write(0, lp.Site(0), torch.ones(2, 3))
    (file,) = tmp_path.iterdir()
    old, live = (tmp_path / f".{file.name}.{writer}{PARTIAL_SUFFIX}" for writer in "ab")
    old.touch()
    live.touch()
    os.utime(old, (0, 0))
    shards.write(0, lp.Site(0), torch.ones(2, 3))
    assert live.exists() and not old.exists()


def test_a_layers_heads_are_stored_once_for_all_of_them(extract):
    plan, _ = extract
    assert plan([HEADS[0]]).missing_bytes == plan(HEADS).missing_bytes == plan([lp.Site(2)]).missing_bytes
    plan([HEADS[0], lp.Site(2)]).run()
    assert plan(HEADS).missing_bytes == plan([lp.Site(2)]).missing_bytes == 0
