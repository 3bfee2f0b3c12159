"""One pass over the training rows: the cross-entropy of several labellings, and its slopes.

Logits are [designs, classes, labellings, rows]. Rows run along the last axis, since a softmax over a handful
of classes would not vectorise.
"""

from collections.abc import Sequence
from math import log

import torch
from torch import Tensor

from layerprobe.probes.design import Design
from layerprobe.probes.products import Arithmetic

NATS_PER_BIT = log(2)  # logits are in bits, since exp2 is up to twice as fast as exp
_LEAST_LOGIT = -50  # below the likeliest class; the square of a smaller probability is a slow denormal


def mean_cross_entropy(
    designs: Sequence[Design],
    maps: Tensor,
    labels: Tensor,
    row_weights: Tensor | None,
    arithmetic: Arithmetic,
) -> tuple[Tensor, Tensor, Tensor]:
    """`maps` is [designs, labellings, classes, width + 1], bias last. The others are [designs, labellings, rows].

    Returns the loss [designs, labellings], its gradient in the shape of `maps`, and each class's mean p (1 - p).
    Only differences between classes count, so the last is left out of both products.
    """
    count, labellings, classes, _ = maps.shape
    relative = (maps[:, :, :-1] - maps[:, :, -1:]).transpose(1, 2) / NATS_PER_BIT
    weights, bias = relative[..., :-1].flatten(1, 2).to(arithmetic.dtype).contiguous(), relative[..., -1:]
    weight_gradient = maps.new_zeros(weights.shape)
    losses, sums = [], maps.new_zeros(2, count, classes, labellings)
    streams = [design.blocks(count * classes * labellings, arithmetic.dtype) for design in designs]
    for side_by_side in zip(*streams, strict=True):
        rows, blocks = side_by_side[0][0], [block for _, block in side_by_side]
        stacked = blocks[0][None] if count == 1 else torch.stack(blocks)
        logits = maps.new_empty(count, classes, labellings, len(blocks[0]))
        torch.add(arithmetic.product(weights, stacked.mT).view_as(logits[:, :-1]), bias, out=logits[:, :-1])
        logits[:, -1] = 0
        loss, errors, spreads = cross_entropy(
            logits, labels[..., rows], None if row_weights is None else row_weights[..., rows]
        )
        losses.append(loss)
        sums += torch.stack([errors.sum(3), spreads])
        weight_gradient += arithmetic.product(errors[:, :-1].flatten(1, 2).to(arithmetic.dtype), stacked)
    by_class = weight_gradient.unflatten(1, (classes - 1, labellings))
    by_class = torch.cat([by_class, -by_class.sum(1, keepdim=True)], dim=1)
    gradient = torch.cat([by_class, sums[0, ..., None]], dim=3).transpose(1, 2)
    total = designs[0].count
    return torch.stack(losses).sum(0) * (NATS_PER_BIT / total), gradient / total, sums[1].mT / total


def cross_entropy(
    logits: Tensor, labels: Tensor, row_weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """For logits in bits, which it overwrites.

    Returns the summed loss in bits [designs, labellings]; the probabilities less the truth, in the logits'
    shape; and the summed p (1 - p) [designs, classes, labellings].
    """
    gold = labels[:, None]
    logits -= logits.amax(1, keepdim=True)
    at_gold = logits.gather(1, gold)
    normaliser = logits.clamp_(min=_LEAST_LOGIT).exp2_().sum(1, keepdim=True)
    loss = normaliser.log2().sub_(at_gold)
    errors = logits.mul_(normaliser.reciprocal_())
    variances = torch.addcmul(errors, errors, errors, value=-1)
    errors.scatter_add_(1, gold, normaliser.fill_(-1))
    if row_weights is not None:
        for term in (loss, variances, errors):
            term *= row_weights[:, None]
    return loss.sum((1, 3)), errors, variances.sum(3)
