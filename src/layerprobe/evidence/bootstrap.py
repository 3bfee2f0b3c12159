"""Paired bootstrap over test groups, widened for the spread between control seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from layerprobe.results.record import Estimate
from layerprobe.seeds import generator

RESAMPLES = 1000
LEAST_UNITS = 20
FRACTION = (0.0, 1.0)
_MOST_UNITS = 5000  # beyond this, units are merged at random: the spread stays the same and costs less
_NORMAL_95 = 1.959964
_ROUNDING = 1e-6  # a smaller lead is float32 noise, however steady
SIGNIFICANT = 0.025  # one-sided, to match the 95% intervals


@dataclass(frozen=True)
class Statistic:
    """`draws` is [seeds, 1 + resamples], the observed value first. Arithmetic keeps the pairing."""

    draws: np.ndarray
    units: int
    bounds: tuple[float, float] = (-np.inf, np.inf)

    @property
    def value(self) -> float:
        return float(self.draws[:, 0].mean())

    def __sub__(self, other: "Statistic") -> "Statistic":
        return Statistic(self.draws - other.draws, min(self.units, other.units))

    def beyond(self, draws: "Statistic") -> "Statistic":
        """The lead over any one further draw, and not just over their mean.

        A direction that matters no more than a random one is itself such a draw, and half of those beat
        the mean. So the spread between draws counts in full, as in a prediction interval.
        """
        lead = self - draws
        centre = lead.draws.mean(0)
        return Statistic(centre + (lead.draws - centre) * np.sqrt(len(lead.draws) + 1), lead.units)

    def estimate(self, least_units: int = LEAST_UNITS) -> Estimate:
        if (spread := self._spread(least_units)) is None:
            return Estimate(value=self.value)
        below, above, freedom = spread
        reach = special.stdtrit(freedom, 0.975)
        low, high = np.clip([self.value - reach * below, self.value + reach * above], *self.bounds)
        if self.bounds == FRACTION and self.value in FRACTION:  # every resample agrees, which proves less
            unseen = 1 - 0.025 ** (1 / self.units)  # Clopper and Pearson's bound
            low, high = max(0, self.value - unseen), min(1, self.value + unseen)
        return Estimate(value=self.value, low=low, high=high)

    def p_not_positive(self, least_units: int = LEAST_UNITS) -> float | None:
        """One-sided; under 0.025 exactly when the interval's lower bound is above zero."""
        if (spread := self._spread(least_units)) is None:
            return None
        below, _, freedom = spread
        return float(special.stdtr(freedom, -self.value / below)) if below > 0 else float(self.value <= 0)

    def _spread(self, least_units: int) -> tuple[float, float, float] | None:
        """Standard errors below and above the value, and their degrees of freedom (Satterthwaite)."""
        resampled = self.draws[:, 1:].mean(0)
        resampled = resampled[np.isfinite(resampled)]
        if self.units < least_units or len(resampled) < RESAMPLES / 2:
            return None
        low, high = np.quantile(resampled, [0.025, 0.975])
        reaches = np.maximum([self.value - low, high - self.value], 0)
        sampling = (reaches / _NORMAL_95) ** 2 * self.units / (self.units - 1)
        seeds = len(self.draws)
        between = self.draws[:, 0].var(ddof=1) / seeds if seeds > 1 else 0.0
        noise = sampling.mean() ** 2 / (self.units - 1) + between**2 / max(1, seeds - 1)
        freedom = (sampling.mean() + between) ** 2 / noise if noise > 0 else self.units - 1
        below, above = np.sqrt(sampling + between)
        return below, above, freedom


def across_seeds(statistics: Sequence[Statistic]) -> Statistic:
    first = statistics[0]
    return Statistic(np.concatenate([statistic.draws for statistic in statistics]), first.units, first.bounds)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Family-wise adjusted p-values. A test that could not be made still counts toward the family."""
    adjusted: list[float | None] = [None] * len(p_values)
    running = 0.0
    for rank, (p, index) in enumerate(sorted((p, i) for i, p in enumerate(p_values) if p is not None)):
        adjusted[index] = running = max(running, min(1.0, p * (len(p_values) - rank)))
    return adjusted


class Resampler:
    """Draws the same resamples of the units for every statistic, which is what pairs them."""

    def __init__(self, units: np.ndarray, seed: int, unit_name: str = "row") -> None:
        """`units` [rows] says which rows are drawn together."""
        distinct, self.units = np.unique(units, return_inverse=True)
        self.unit_name, self.count = unit_name, len(distinct)
        source = generator(seed, "bootstrap")
        size = min(self.count, _MOST_UNITS)
        if size < self.count:
            self.units = (source.permutation(self.count) % size)[self.units]
        picks = source.integers(size, size=(RESAMPLES, size))
        self.weights = np.array([np.ones(size), *(np.bincount(pick, minlength=size) for pick in picks)])

    @classmethod
    def over(cls, groups: np.ndarray, sentences: np.ndarray, group_unit: str, seed: int) -> "Resampler":
        """Over groups; over sentences where the groups are too few."""
        if len(np.unique(groups)) >= LEAST_UNITS or group_unit in ("sentence", "row"):
            return cls(groups, seed, group_unit)
        return cls(sentences, seed, "row" if group_unit == "group" else "sentence")

    def caveat(self, group_unit: str) -> str:
        """A sentence if the groups were too few to resample; otherwise empty."""
        if self.count < LEAST_UNITS or self.unit_name == group_unit:
            return ""
        return (
            f"With under {LEAST_UNITS} test groups ({group_unit}), the intervals resample {self.unit_name}s "
            "and may be too narrow."
        )

    def totals(self, values: np.ndarray) -> np.ndarray:
        """[rows] to the sum in each resample, [1 + resamples]."""
        return self.weights @ np.bincount(self.units, values, minlength=self.weights.shape[1])

    def totals_by(self, categories: np.ndarray, count: int, values: np.ndarray) -> np.ndarray:
        """[1 + resamples, count]: the sum of `values` within each category."""
        shape = (count, self.weights.shape[1])
        return (sparse.csr_array((values.astype(float), (categories, self.units)), shape) @ self.weights.T).T

    def row_weights(self, order: np.ndarray) -> Iterator[np.ndarray]:
        """How often each of these rows is drawn, [some resamples, rows] at a time."""
        step = max(1, 2_000_000 // len(order))
        return (
            self.weights[start : start + step, self.units[order]] for start in range(0, 1 + RESAMPLES, step)
        )

    def mean(
        self,
        values: np.ndarray,
        mask: np.ndarray | None = None,
        bounds: tuple[float, float] = (-np.inf, np.inf),
    ) -> Statistic:
        """The mean of `values` [rows], over the rows in `mask`."""
        mask = np.ones(len(values), dtype=bool) if mask is None else mask
        return self.statistic(ratio(self.totals(np.where(mask, values, 0)), self.totals(mask)), mask, bounds)

    def statistic(
        self,
        draws: np.ndarray,
        mask: np.ndarray | None = None,
        bounds: tuple[float, float] = (-np.inf, np.inf),
    ) -> Statistic:
        units = self.weights.shape[1] if mask is None else np.count_nonzero(np.bincount(self.units[mask]))
        return Statistic(draws[None], int(units), bounds)


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """NaN where a resample happens to hold none of the rows concerned."""
    return np.divide(numerator, denominator, out=np.full(np.shape(numerator), np.nan), where=denominator > 0)


def weakest_p(leads: Sequence[Statistic], least_units: int = LEAST_UNITS) -> float | None:
    """The p-value of the claim that every one of them is above zero."""
    p_values = [p for lead in leads if (p := lead.p_not_positive(least_units)) is not None]
    if len(p_values) < len(leads):
        return None
    return 1.0 if min(lead.value for lead in leads) < _ROUNDING else max(p_values)
