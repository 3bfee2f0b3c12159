"""What extraction and editing need of a network, whatever it reads."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

from layerprobe.errors import LayerprobeError, listing
from layerprobe.models.batches import Batch
from layerprobe.models.layout import Layout
from layerprobe.results.provenance import ModelRecord
from layerprobe.site import Component, Site


@dataclass(frozen=True, eq=False, repr=False)
class Backbone(ABC):
    """Its sites are read and edited with `visiting(backbone.trunk, backbone.sites, visitors)`."""

    least_tokens: ClassVar[int] = 0  # what an input counts as, when batches and shards are sized

    name: str
    sites: Layout

    @property
    @abstractmethod
    def trunk(self) -> Any:
        """The torch module that holds the sites."""

    @property
    @abstractmethod
    def dtype(self) -> str:
        """The precision that it runs in."""

    @property
    @abstractmethod
    def max_tokens(self) -> int | None:
        """The longest input; None when there is no limit."""

    @property
    @abstractmethod
    def computation(self) -> str:
        """Changes whenever the states of a given input could: the store's key for this network."""

    @abstractmethod
    def record(self) -> ModelRecord:
        """What a run remembers of it."""

    @abstractmethod
    def batches(
        self, sequences: Sequence[list[int]], members: list[int], batch_tokens: int, packs: bool
    ) -> Iterator[Batch]:
        """Lay out the chosen sequences as forward passes. With `packs`, several may share a row."""

    @abstractmethod
    def arguments(self, batch: Batch) -> dict[str, Any]:
        """The keywords that the trunk is called with."""

    @abstractmethod
    def describe(self, sequence: list[int]) -> str:
        """Names an input in a message."""

    def width(self, site: Site) -> int:
        return self.sites.width(site)

    def choose_layers(self, layers: Iterable[int] | None) -> tuple[int, ...]:
        """The requested layers, checked; all of them by default."""
        depth = self.sites.depth
        chosen = tuple(range(depth + 1) if layers is None else layers)
        if missing := [layer for layer in chosen if not 0 <= layer <= depth]:
            raise LayerprobeError(
                f"{self.name} has layers 0 to {depth}, so there is no layer {listing(missing)}. "
                "Choose others with --layers."
            )
        return chosen

    def choose_sites(self, layers: Iterable[int] | None, site: str) -> tuple[Site, ...]:
        """The sites that `--layers` and `--site` ask for, checked; by default, at every layer that has them."""
        component = cast(Component, "head" if site == "heads" else site)
        possible = self.sites.layers_with(component)
        if layers is None:
            layers = possible or [1]  # where no block has the part, the first one says why
        chosen = self.choose_layers(layers)
        try:
            return tuple(found for layer in chosen for found in self.sites.sites_at(layer, component))
        except LayerprobeError as error:
            remedy = f"Choose --layers from {listing(possible)}." if possible else "Choose another --site."
            raise LayerprobeError(f"Cannot read --site {site} in {self.name}. {error} {remedy}") from error
