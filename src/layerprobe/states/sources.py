"""Where a study's states come from. Whatever fits probes sees a source, and nothing behind it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from layerprobe.probes.design import Features
from layerprobe.site import Site
from layerprobe.states.stored import States


class StateSource(ABC):
    """The same rows at each of several sites.

    A streamed one has a layer at a time in hand. Any site can still be asked for, at the cost of running the
    model up to it, and features that it gave earlier are then void unless their site was kept.
    """

    sites: tuple[Site, ...]  # from the input upward
    is_streamed = False

    @abstractmethod
    def features(self, site: Site) -> Features:
        """[rows, width] at one of `sites`."""

    def __iter__(self) -> Iterator[tuple[Site, Features]]:
        return ((site, self.features(site)) for site in self.sites)

    def width(self, site: Site) -> int:
        """Known without running the model."""
        return self.features(site).shape[1]

    def stages(self, sites: Sequence[Site] | None = None) -> Iterator["StateSource"]:
        """These sites, or all, in groups that are in hand together, and in the cheapest order."""
        yield self if sites is None else SomeSites(self, sites)

    def keep(self, sites: Iterable[Site]) -> None:  # noqa: B027 - most sources keep everything
        """From now on, hold on to just these when the next stage comes, since they will be needed again."""

    def rest(self) -> None:  # noqa: B027
        """Let go of everything but the kept sites."""


class SomeSites(StateSource):
    def __init__(self, whole: StateSource, sites: Sequence[Site]) -> None:
        self._whole, self.sites = whole, tuple(sites)

    def features(self, site: Site) -> Features:
        return self._whole.features(site)

    def width(self, site: Site) -> int:
        return self._whole.width(site)


class GivenFeatures(StateSource):
    """Matrices that are already at hand, such as a user's arrays."""

    def __init__(self, matrices: Mapping[Site, Features]) -> None:
        self.sites, self._matrices = tuple(matrices), matrices

    def features(self, site: Site) -> Features:
        return self._matrices[site]


class StoredSource(StateSource):
    """Rows of the store. A site's offset only chooses which stored words are read."""

    def __init__(
        self, states: States, sites: Sequence[Site], spans: Mapping[int, np.ndarray], compare: bool = False
    ) -> None:
        """`spans` holds, for each offset, [rows, 1 or 2] spans. With `compare`, a row's two are compared."""
        self._states, self._compare = states, compare
        self._rows = {offset: states.span_rows[numbers] for offset, numbers in spans.items()}
        self.sites = tuple(sites)

    def features(self, site: Site) -> Features:
        return self._states.features(site.in_model, self._rows[site.offset], self._compare)
