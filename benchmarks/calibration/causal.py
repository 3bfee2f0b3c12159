"""Planted models in which a property is used or not, put through the product's erasers, swaps and judging.

A transformer's forward passes would take too long for hundreds of studies, so the model is linear. A word's
state holds two equally plain properties, `read` and `idle`, beside the word's own random vector and fresh
noise. Each layer has word vectors and noise of its own, so the layers' 13 tests are close to independent,
which is the hardest case for their correction. From any layer, the output reads `read` and the word's vector.
It gives the true chances of the next token, so every needless edit does some damage, as in a real model.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.calibration.world import World, whether
from layerprobe.evidence.bootstrap import Resampler, across_seeds, judged
from layerprobe.evidence.task import control_seeds, drawn_labels
from layerprobe.network.passes import Origins
from layerprobe.questions.erase.erasers import Donors, EraserFitter, Swap
from layerprobe.questions.erase.fitting import default_draws
from layerprobe.questions.erase.judging import swap_p
from layerprobe.site import Site

USED = "used"
LAYERS = 13
WORDS, WIDTH, VOCABULARY = 300, 24, 4
FITTED_TOKENS, TEXTS, TEXT_LENGTH = 1000, 100, 10

_READ, _IDLE = 0, 1  # their coordinates
_NOISE = 0.2
_READ_WEIGHT, _WORD_WEIGHT = 1.0, 0.2  # the word's vector moves the logits about as much as `read` does


def used_property(seed: int, size: float) -> bool:
    """Whether `used` is claimed of the property that the output reads. Its size never changes the function."""
    return _is_called_used(_Planted.of(seed, size=size), _READ, seed)


def unread_property(seed: int, size: float = 2.0) -> bool:
    """Whether it is claimed of one that is just as decodable, and affects nothing."""
    return _is_called_used(_Planted.of(seed, size=size), _IDLE, seed)


def correlated_unread_property(seed: int, agreement: float = 0.75) -> bool:
    """The same, where that share of words have the same value of both. No edit of states can tell them apart."""
    return _is_called_used(_Planted.of(seed, size=2.0, agreement=agreement), _IDLE, seed)


@dataclass(frozen=True)
class _Planted:
    """Tokens to fit on come first, and then the test texts."""

    words: np.ndarray  # [tokens]
    properties: np.ndarray  # [tokens, 2] 0 or 1
    size: float
    source: np.random.Generator

    @classmethod
    def of(cls, seed: int, size: float, agreement: float = 0.5) -> "_Planted":
        source = np.random.default_rng(seed)
        read = source.integers(2, size=WORDS)
        idle = np.where(source.random(WORDS) < agreement, read, 1 - read)
        words = source.integers(WORDS, size=FITTED_TOKENS + TEXTS * TEXT_LENGTH)
        return cls(words, np.stack([read, idle], axis=1)[words], size, source)

    def layer(self) -> tuple[Tensor, Tensor]:
        """Fresh states [tokens, width], and the weights [width, vocabulary] that the output reads them by."""
        states = self.source.standard_normal((WORDS, WIDTH))[self.words]
        states[:, :2] = 2 * self.properties - 1
        states += _NOISE * self.source.standard_normal(states.shape)
        states[:, :2] *= self.size
        weights = _WORD_WEIGHT * self.source.standard_normal((WIDTH, VOCABULARY))
        weights[_READ], weights[_IDLE] = _READ_WEIGHT / self.size * (-1) ** np.arange(VOCABULARY), 0
        return torch.from_numpy(states).float(), torch.from_numpy(weights).float()


def _is_called_used(planted: _Planted, coordinate: int, seed: int) -> bool:
    words, labels = planted.words[:FITTED_TOKENS], planted.properties[:FITTED_TOKENS, coordinate]
    controls = [drawn_labels(words, labels, draw) for draw in control_seeds(seed, default_draws(LAYERS))]
    tested = torch.arange(TEXTS * TEXT_LENGTH)
    origins = Origins(tested // TEXT_LENGTH, tested % TEXT_LENGTH)
    donors = Donors.of_tokens(tested.numpy(), planted.source)
    resampler = Resampler(origins.rows.numpy(), seed)
    p_values = []
    for layer in range(LAYERS):
        states, weights = planted.layer()
        fitter, held_out = EraserFitter(states[:FITTED_TOKENS], Site(layer), np.inf), states[FITTED_TOKENS:]
        logits = held_out @ weights
        following = (logits + torch.from_numpy(planted.source.gumbel(size=logits.shape))).argmax(1)
        base = cross_entropy(logits, following, reduction="none")
        damage = []
        for labelling in (labels, *controls):
            swap = Swap.of(fitter.leace(torch.from_numpy(labelling)), donors, held_out)
            loss = cross_entropy(swap.edited(held_out, origins) @ weights, following, reduction="none")
            damage.append(resampler.mean((loss - base).numpy()))
        p_values.append(swap_p(damage[0], across_seeds(damage[1:])))
    return any(passes for _, passes in judged(p_values))


WORLDS = [
    *(
        World(
            f"used-at-size-{size}",
            f"A property that the output reads, stored at size {size}, in 13 layers",
            whether(USED, partial(used_property, size=size)),
            clear=(USED,),
        )
        for size in (1, 2, 4)
    ),
    World(
        "unread",
        "An equally decodable property that nothing reads",
        whether(USED, unread_property),
        false=(USED,),
    ),
    World(
        "unread-correlated",
        "The same, but three words in four share its value with a property that is read",
        whether(USED, correlated_unread_property),
        false=(USED,),
        unpromised=(USED,),
    ),
]
