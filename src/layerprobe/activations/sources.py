"""Where a study's states come from. Whatever fits probes sees a source, and nothing behind it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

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
