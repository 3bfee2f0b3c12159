"""Erasers and directions: small saved objects that edit one site of a live model."""

import json
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors.torch
import torch
from torch import Tensor

from layerprobe.devices import sent
from layerprobe.errors import LayerprobeError
from layerprobe.folders import output_file
from layerprobe.network.discovery import find_sites
from layerprobe.network.live.editing import editing
from layerprobe.network.live.tracking import Positions
from layerprobe.network.media.families import is_media_network
from layerprobe.network.network import Network
from layerprobe.network.passes import Edit, Origins
from layerprobe.site import Component, Site

_FORMAT_VERSION = 2  # format 1 knows only the residual stream, and is still written for it
_HEADER = "header"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _SavedEdit:
    kind: ClassVar[str]

    layer: int
    component: Component = "residual"
    index: int | None = None  # a head's number
    norm_limit: float  # longer states are attention sinks, and are left alone

    @property
    def site(self) -> Site:
        return Site(self.layer, self.component, self.index)

    def save(self, path: str | PathLike) -> None:
        """Write it as a safetensors file.

        Args:
            path: The file to write.
        """
        with output_file(Path(path)) as scratch:
            scratch.write_bytes(self.to_bytes())

    @classmethod
    def load(cls, path: str | PathLike) -> Self:
        """Read one back.

        Args:
            path: A file that `save` wrote, or one from a RUN folder.
        """
        try:
            return cls.from_bytes(Path(path).read_bytes())
        except (OSError, safetensors.SafetensorError, KeyError, TypeError) as error:
            raise LayerprobeError(f"{path} is not a saved {cls.kind} ({error}).") from error

    def to_bytes(self) -> bytes:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors = {
            name: value.contiguous().clone() for name, value in values.items() if isinstance(value, Tensor)
        }
        header = {"kind": self.kind, "format_version": _FORMAT_VERSION}
        if self.component == "residual":
            header["format_version"] = 1
            del values["component"], values["index"]
        header |= {name: value for name, value in values.items() if name not in tensors}
        return safetensors.torch.save(tensors, {_HEADER: json.dumps(header)})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        tensors = safetensors.torch.load(content)
        layout_size = int.from_bytes(content[:8], "little")  # `load` drops the metadata
        layout = json.loads(content[8 : 8 + layout_size])
        header = json.loads(layout["__metadata__"][_HEADER])
        if (kind := header.pop("kind")) != cls.kind:
            raise LayerprobeError(f"This file holds a saved {kind}, not the {cls.kind} that was asked for.")
        if (version := header.pop("format_version")) > _FORMAT_VERSION:
            raise LayerprobeError(f"This {kind} has format {version}. Upgrade layerprobe to open it.")
        return cls(**(header | tensors))

    def editable(self, states: Tensor) -> Tensor:
        """[..., 1] False for the states that it leaves alone."""
        return states.norm(dim=-1, keepdim=True) <= self.norm_limit

    def _live(self, model: Any, width: int, edit: Edit, positions: Positions) -> AbstractContextManager[None]:
        if isinstance(model, Network):
            if positions.name != "all":
                raise LayerprobeError("In a Network, an edit goes to every position. Give positions='all'.")
            model.layout.check(self.site)
            return model.afresh().editing([edit], {self.site: width})
        if not hasattr(model, "base_model"):
            raise LayerprobeError(
                "Give the loaded transformers model itself, without its tokenizer, or a layerprobe.Network."
            )
        if is_media_network(model):
            raise LayerprobeError(
                f"applied() follows the tokens of a text, which {type(model).__name__} does not read. "
                "Call the eraser on its states, as eraser(states), in a hook of your own."
            )
        sites = find_sites(model)
        purpose = f"This {self.kind} is for {self.site.label} of a model that is {width} wide there"
        try:
            found = sites.width(self.site)
        except LayerprobeError as error:
            raise LayerprobeError(f"{purpose}. {error}") from None
        if found != width:
            raise LayerprobeError(f"{purpose}, and this one is {found} wide.")
        return editing(model, sites, [edit], positions)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Eraser(_SavedEdit):
    """x -> x - write @ read @ (x - mean), at one site."""

    kind: ClassVar[str] = "eraser"

    method: str
    mean: Tensor  # [width]
    read: Tensor  # [rank, width]
    write: Tensor  # [width, rank]
    spares_first: bool = True  # False where the first token, [CLS], was part of the fit

    @property
    def rank(self) -> int:
        return len(self.read)

    def __call__(self, states: Any) -> Tensor:
        """An erased copy.

        Args:
            states: [..., width], a tensor or an array.
        """
        states = torch.as_tensor(states)
        return states + self.shift(states.float()).to(states.dtype)

    def edited(self, states: Tensor, origins: Origins) -> Tensor:
        return states + self.shift(states)

    def components(self, states: Tensor) -> Tensor:
        """[..., rank] how much of each erased direction the states hold; none, for those it leaves alone."""
        mean, read = sent(self.mean, states.device), sent(self.read, states.device)
        return (states - mean) @ read.T * self.editable(states)

    def shift(self, states: Tensor) -> Tensor:
        """What erasing adds to float32 states [..., width]."""
        return -self.components(states) @ sent(self.write, states.device).T

    def applied(
        self, model: Any, *, positions: str = "all", prompt_length: int | None = None
    ) -> AbstractContextManager[None]:
        """Erase in every forward pass and `generate` call, within a `with` block.

        Args:
            model: The loaded model to edit, or a Network, whose module is then edited at every position.
            positions: "all", "last" (the last prompt token), "prompt" or "generated".
            prompt_length: How many tokens the prompt has, for when you feed it to the model in parts.
        """
        return self._live(model, len(self.mean), self, Positions(positions, self.spares_first, prompt_length))

    def __repr__(self) -> str:
        return f"<Eraser: {self.method} of rank {self.rank} at {self.site.label}>"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Direction(_SavedEdit):
    """`vector` is dose 1: the gap between the two class means along the direction."""

    kind: ClassVar[str] = "direction"

    method: str
    source: str
    target: str
    vector: Tensor  # [width]
    positions: str = "last"

    def at_dose(self, dose: float) -> "Push":
        return Push(self, dose)

    def applied(
        self, model: Any, *, dose: float = 1.0, positions: str | None = None, prompt_length: int | None = None
    ) -> AbstractContextManager[None]:
        """Steer every forward pass and `generate` call, within a `with` block. A first token is never edited.

        Args:
            model: The loaded model to edit, or a Network, whose module is then edited at every position.
            dose: How hard to push, in multiples of the gap between the two class means.
            positions: "last" (the last prompt token), "prompt", "generated" or "all". By default the one that
                `steer` used, with "prompt" in place of "turn".
            prompt_length: How many tokens the prompt has, for when you feed it to the model in parts.
        """
        chosen = Positions(positions or self.positions, prompt_length=prompt_length)
        return self._live(model, len(self.vector), self.at_dose(dose), chosen)

    def __repr__(self) -> str:
        return f"<Direction: {self.source} to {self.target} ({self.method}) at {self.site.label}>"


@dataclass(frozen=True)
class Push:
    """A direction at a dose, as an edit."""

    direction: Direction
    dose: float

    @property
    def site(self) -> Site:
        return self.direction.site

    def edited(self, states: Tensor, origins: Origins) -> Tensor:
        vector = sent(self.direction.vector, states.device)
        return states + self.dose * vector * self.direction.editable(states)
