"""The store and extraction need only a Backbone: here, one with no tokenizer and nothing from transformers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from layerprobe.network.batches import padded_batches
from layerprobe.network.layout import Layout
from layerprobe.network.network import Network
from layerprobe.network.runner import Runner
from layerprobe.network.text.alignment import Encoded, Encoding
from layerprobe.results.provenance import ModelRecord
from layerprobe.site import Site
from layerprobe.states.extraction import missing_work, open_entry, plan_extraction


@dataclass(frozen=True, eq=False)
class Numbers(Network):
    """Reads each number of a sequence as a vector of width 1."""

    module: nn.Sequential

    trunk = property(lambda self: self.module)
    trial_inputs = _logits = None
    dtype, max_tokens, computation = "float32", None, "numbers"

    def record(self):
        return ModelRecord(name=self.name, depth=2, width=4)

    def batches(self, sequences, members, batch_tokens, packs):
        return padded_batches(sequences, members, batch_tokens, 0)

    def arguments(self, batch):
        return {"input": batch.ids[..., None].float()}

    def describe(self, sequence):
        return str(sequence)


def test_a_network_without_a_tokenizer_goes_through_the_store(empty_cache):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(1, 4), nn.Linear(4, 3))
    model = Numbers("numbers", Layout("", ("0", "1"), "1", (1, 4, 3), (), False, list), network)
    inputs = [[1, 2], [3, 4, 5, 9]]
    passages = [Encoded(ids, 0, 0, *[[list(range(len(ids)))]] * 2) for ids in inputs]
    encoding = Encoding(passages, "mean", False, np.zeros(2, dtype=bool), None)

    sites = model.choose_sites([1, 2], "residual")
    plan = plan_extraction(model, encoding, sites, "float32")
    _lease, shards = open_entry(plan, model, sites, "two rows", "float32")
    for job in missing_work(plan, shards, encoding):
        job.run(Runner(model, batch_tokens=64))

    means = torch.tensor([[1.5], [5.25]])
    torch.testing.assert_close(shards.read(Site(1), plan.rows), network[0](means))
    torch.testing.assert_close(shards.read(Site(2), plan.rows), network(means))
    assert not missing_work(plan, shards, encoding)
