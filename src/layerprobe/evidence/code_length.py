"""Online code length (Voita and Titov, 2020), in true bits."""

from dataclasses import dataclass

import numpy as np

from layerprobe.evidence.bootstrap import Resampler, across_seeds, ratio
from layerprobe.results.layers import CodeLength, LearningPoint

_FRACTIONS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5)


@dataclass(frozen=True, repr=False)
class OnlineCode:
    rows: np.ndarray  # the training rows, in the order that they were sent
    classes: int
    bits: np.ndarray  # [labellings, training rows]
    prior_bits: np.ndarray  # [training rows] the real labels, from class frequencies alone
    curve: list[tuple[int, np.ndarray]]  # training rows, and each labelling's dev accuracy
    converged: bool


def block_ends(groups: np.ndarray) -> list[int]:
    """Blocks end where a group does, so no document helps to send itself."""
    boundaries = np.append(np.flatnonzero(groups[1:] != groups[:-1]) + 1, len(groups))
    ends = boundaries[np.searchsorted(boundaries, np.array(_FRACTIONS) * len(groups))]
    return sorted({*ends.tolist(), len(groups)})


def summarise_code(code: OnlineCode, resampler: Resampler) -> CodeLength:
    """`resampler` draws training groups; the probes that coded them are held fixed."""
    uniform = resampler.totals(np.full(len(code.rows), np.log2(code.classes)))
    real, *controls = (resampler.statistic(ratio(uniform, resampler.totals(bits))) for bits in code.bits)
    return CodeLength(
        bits=code.bits[0].sum(),
        uniform_bits=uniform[0],
        prior_bits=code.prior_bits.sum(),
        saving_over_prior=resampler.mean(code.prior_bits - code.bits[0]).estimate(),
        compression=real.estimate(),
        control_bits=code.bits[1:].sum(1).mean() if controls else None,
        control_compression=across_seeds(controls).estimate() if controls else None,
        prior_compression=uniform[0] / code.prior_bits.sum(),
        learning_curve=[
            LearningPoint(rows=size, score=scores[0], control=scores[1:].mean() if controls else None)
            for size, scores in code.curve
        ],
    )
