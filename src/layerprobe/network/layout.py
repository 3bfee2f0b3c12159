"""Where a network's sites are: the modules that hold its layers, and the parts of its blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from layerprobe.errors import LayerprobeError
from layerprobe.site import Component, Site

PART_NAMES = {"attention": "attention output", "mlp": "MLP output", "head": "heads", "neurons": "neurons"}


@dataclass(frozen=True)
class Part:
    """The input or the output of a module that runs once in its block."""

    module: str
    is_input: bool
    width: int  # of all the heads together, where there are heads
    heads: int = 1


@dataclass(frozen=True)
class Absent:
    """Why a block has no such part."""

    reason: str


BlockParts = dict[Component, Part | Absent]


@dataclass(frozen=True, eq=False)
class Layout:
    """Module names are relative to the trunk. A head site with no index is all the layer's heads, side by side."""

    owner: str  # runs once a pass, around the blocks
    blocks: tuple[str, ...]  # in calling order; ALBERT repeats one
    final: str
    widths: tuple[int, ...]  # of layers 0 to depth
    unused: tuple[str, ...]  # modules that run after the last layer, such as a pooler
    causal: bool
    find_parts: Callable[[], list[BlockParts]] = field(repr=False)  # costs a pass, so it waits until needed
    holds_maps: bool = False  # its layers are [batch, channels, height, width], as a ResNet's are
    pads_inside: bool = False  # its blocks may hold more positions than it was given, as Longformer's do

    @property
    def depth(self) -> int:
        return len(self.blocks)

    def uses(self, weight: str) -> bool:
        """Whether the parameter of this name has any part in the layers."""
        return not f"{weight}.".startswith(tuple(f"{name}." for name in self.unused))

    def layers_with(self, component: Component) -> list[int]:
        if component == "residual":
            return list(range(self.depth + 1))
        return [layer for layer, parts in enumerate(self._parts, 1) if isinstance(parts[component], Part)]

    def sites_at(self, layer: int, component: Component) -> list[Site]:
        """The layer's one site of this kind, or each of its heads."""
        whole = Site(layer, component)
        self.check(whole)
        if component != "head":
            return [whole]
        return [Site(layer, "head", index) for index in range(self.part(whole).heads)]

    def width(self, site: Site) -> int:
        self.check(site)
        if site.component == "residual":
            return self.widths[site.layer]
        part = self.part(site)
        return part.width if site.index is None else part.width // part.heads

    def check(self, site: Site) -> None:
        """Refuse a site that this network does not have."""
        if site.component != "residual":
            self.part(site)
        elif not 0 <= site.layer <= self.depth:
            raise LayerprobeError(
                f"The model has layers 0 to {self.depth}, so there is no layer {site.layer}."
            )

    def part(self, site: Site) -> Part:
        """Where a site other than the residual stream is, or a refusal that says why there is none."""
        lacks = f"Layer {site.layer} has no {PART_NAMES[site.component]}"
        if not 1 <= site.layer <= self.depth:
            raise LayerprobeError(f"{lacks}: the blocks are layers 1 to {self.depth}, after the embeddings.")
        part = self._parts[site.layer - 1][site.component]
        if isinstance(part, Absent):
            raise LayerprobeError(f"{lacks}: {part.reason}.")
        if site.index is not None and not 0 <= site.index < part.heads:
            raise LayerprobeError(
                f"Layer {site.layer} has heads 0 to {part.heads - 1}, so there is no head {site.index}."
            )
        return part

    @cached_property
    def _parts(self) -> list[BlockParts]:
        return self.find_parts()


def whole_of(site: Site) -> Site:
    """What is read and stored in one piece: all the heads of a head's layer, and any other site itself."""
    return Site(site.layer, site.component)


def label_of(site: Site) -> str:
    return f"the heads of layer {site.layer}" if site == Site(site.layer, "head") else site.label
