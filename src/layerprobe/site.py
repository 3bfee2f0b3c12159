"""A place in a network where states are read or edited."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

Component = Literal["residual", "attention", "mlp", "head", "neurons"]

_KEY = re.compile(r"(?:layer_)?(\d+)(?:\.(attention|mlp|neurons)|\.head_(\d+))?(?:\.offset_(-?\d+))?")
_PART_NAMES = {"attention": "the attention output", "mlp": "the MLP output", "neurons": "the neurons"}


@dataclass(frozen=True, order=True)
class Site:
    """The residual stream after `layer` blocks, or a part of block number `layer`, counted from 1."""

    layer: int
    component: Component = "residual"
    index: int | None = None  # a head's number, from 0
    offset: int = 0  # how many words after the row's own the state is read; negative for before
    name: str | None = field(default=None, compare=False)  # of a named array, whose `layer` only counts it

    @property
    def key(self) -> str:
        """Names its tensors, files and columns: `layer_3`, `layer_3.head_5`, `layer_3.mlp.offset_-1`."""
        part = {"residual": "", "head": f".head_{self.index}"}.get(self.component, f".{self.component}")
        return f"layer_{self.layer}{part}" + (f".offset_{self.offset}" if self.offset else "")

    @property
    def label(self) -> str:
        """For a sentence: "layer 3", "head 5 of layer 3", "layer 3 at the word before"."""
        if self.name is not None:
            return self.name
        label = f"layer {self.layer}"
        if self.component != "residual":
            label = f"{_PART_NAMES.get(self.component, f'head {self.index}')} of {label}"
        return f"{label} at {position_name(self.offset)}" if self.offset else label

    @property
    def in_model(self) -> "Site":
        """The same place whichever word is read, which is all that a model or the store knows of it."""
        return replace(self, offset=0)

    @classmethod
    def from_key(cls, key: object) -> "Site | None":
        """The site that a key or a bare layer number names; None for any other name."""
        match = _KEY.fullmatch(str(key))
        if match is None:
            return None
        layer, part, head, offset = match.groups()
        if head is not None:
            return cls(int(layer), "head", int(head), int(offset or 0))
        return cls(int(layer), part or "residual", None, int(offset or 0))  # type: ignore[arg-type]


def position_name(offset: int) -> str:
    """Where an offset reads, relative to the row's own word."""
    if not offset:
        return "the word itself"
    side = "before" if offset < 0 else "after"
    return f"the word {side}" if abs(offset) == 1 else f"{abs(offset)} words {side}"
