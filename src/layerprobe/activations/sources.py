"""Where a study's states come from. Whatever fits probes sees a source, and nothing behind it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from layerprobe.activations.states import States
from layerprobe.probes.design import Features
from layerprobe.site import Site


class StateSource(ABC):
    """The same rows at each of several sites."""

    sites: tuple[Site, ...]  # from the input upward

    @abstractmethod
    def features(self, site: Site) -> Features:
        """[rows, width] at one of `sites`."""

    def __iter__(self) -> Iterator[tuple[Site, Features]]:
        return ((site, self.features(site)) for site in self.sites)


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
