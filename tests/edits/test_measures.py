"""What is read from a model's logits."""

import numpy as np
import pytest
import torch

from tests.internals import ACCURACY, KL, LOSS, PredictionQuality


@pytest.mark.parametrize("gold", [np.array([0, 1, 2, 3]), None])
def test_a_tie_for_the_top_earns_only_its_share(gold):
    quality = PredictionQuality(gold)
    quality.begin_batch(5 * torch.eye(4), np.arange(4))
    edited = torch.tensor([[1.0, 1, 1, 1], [0, 2, 2, 0], [0, 0, 3, 0], [2, 2, 0, 0]])
    measured = quality(edited.clone())
    assert measured[:, ACCURACY].tolist() == [0.25, 0.5, 1, 0]
    before, after = (5 * torch.eye(4)).log_softmax(1), edited.log_softmax(1)
    torch.testing.assert_close(measured[:, LOSS], -after.diagonal())
    torch.testing.assert_close(measured[:, KL], (before.exp() * (before - after)).sum(1))
