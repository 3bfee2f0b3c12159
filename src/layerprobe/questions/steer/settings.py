"""Options of `steer`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from layerprobe.settings.base import Layers, Name, Numbers
from layerprobe.settings.data import ReadSettings, SpacingSettings
from layerprobe.settings.reuse import InterventionSettings


class SteerSettings(SpacingSettings, ReadSettings, InterventionSettings):
    """Every option of `steer`."""

    source: Name = Field(description="The class to push away from.")
    target: Name = Field(description="The class to push toward.")
    layers: Layers = Field(None, description="Layers to steer, one at a time. The best layer by default.")
    band: Layers = Field(None, description="Layers to steer all at once, like 8-14.")
    readout: Annotated[tuple[str, str] | None, "pair"] = Field(
        None, description="Two continuations that show the source and the target class, like ' is' ' are'."
    )
    positions: Literal["last", "all", "generated", "prompt", "turn"] | None = Field(
        None, description="Tokens to push. By default those that the probe was trained to read."
    )
    doses: Numbers = Field(
        (-2, -1, 1, 2), description="How hard to push, in multiples of the gap between the two class means."
    )
    draws: int = Field(
        8, ge=2, le=100, description="How many random directions, and random sets of heads, to compare with."
    )
    generations: int = Field(4, ge=0, description="How many prompts to generate text from at each dose.")
    new_tokens: int = Field(16, ge=1, description="Length of each generated text, in tokens.")

    not_applicable: ClassVar = frozenset(
        {"dev", "test", "split", "contrast", "white_level", "long", "line_breaks"}
    )

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.source == self.target:
            raise ValueError("`--source` and `--target` must be different classes.")
        if self.layers and self.band:
            raise ValueError("`--layers` steers one layer at a time and `--band` all at once: choose one.")
        if not any(self.doses):
            raise ValueError("`--doses` needs a value other than 0.")
        if self.readout and (not all(self.readout) or self.readout[0] == self.readout[1]):
            raise ValueError("`--readout` needs two different, non-empty continuations.")
        return self
