"""Options of the commands that start from a finished run."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from layerprobe.settings.base import Layers, Name, Numbers, Settings
from layerprobe.settings.data import ReadSettings, TargetSettings


class ReopenSettings(Settings):
    """How the run's model is loaded again."""

    device: str = Field("auto", description="auto, cpu, cuda, cuda:N or mps.")
    trust_remote_code: bool = Field(False, description="Allow the checkpoint's own Python code to run.")


class EvaluateSettings(ReopenSettings, TargetSettings, ReadSettings):
    """Every option of `evaluate`. Columns default to those of the run."""

    name: Name | None = Field(None, description="What the report calls this set: its file name by default.")

    not_applicable: ClassVar = frozenset(
        {"dev", "test", "task", "unit", "regression", "control_key", "by", "role", "seed"}
    )


class PredictSettings(ReopenSettings, ReadSettings):
    """Every option of `predict`."""

    not_applicable: ClassVar = frozenset({"dev", "test", "split"})


class InterventionSettings(ReopenSettings):
    fit_words: int = Field(25_000, ge=50, description="Most words of training text to fit on.")
    seed: int = Field(0, ge=0, description="Seed for the samples of text, the controls and the intervals.")


class EraseSettings(InterventionSettings):
    """Every option of `erase`."""

    layers: Layers = Field(None, description="Layers to erase at, one at a time. The run's by default.")
    method: Literal["leace", "inlp", "mean"] = Field("leace", description="The eraser.")
    scrub: bool = Field(False, description="Erase at all the layers at once.")
    measure_tokens: int = Field(2500, ge=20, description="About how many test tokens to measure on.")
    draws: int | None = Field(
        None, ge=2, le=100, description="Control-label erasers at each layer: 8, or 5 for over four layers."
    )


class SteerSettings(InterventionSettings):
    """Every option of `steer`."""

    source: Name = Field(description="The class to push away from.")
    target: Name = Field(description="The class to push toward.")
    layers: Layers = Field(None, description="Layers to steer, one at a time. The best layer by default.")
    band: Layers = Field(None, description="Layers to steer all at once, like 8-14.")
    readout: Annotated[tuple[str, str] | None, "pair"] = Field(
        None, description="Continuations that stand for the source and the target, like ' is' ' are'."
    )
    positions: Literal["last", "all", "generated", "prompt", "turn"] | None = Field(
        None, description="Tokens to edit: by default, where the probe was trained to read."
    )
    doses: Numbers = Field((-2, -1, 1, 2), description="Multiples of the gap between the class means.")
    draws: int = Field(8, ge=2, le=100, description="Random directions to compare with.")
    generations: int = Field(4, ge=0, description="Prompts to generate from at each dose.")
    new_tokens: int = Field(16, ge=1, description="Length of each generation.")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.source == self.target:
            raise ValueError("--source and --target must be different classes.")
        if self.layers and self.band:
            raise ValueError("--layers steers one layer at a time and --band all at once: choose one.")
        if not any(self.doses):
            raise ValueError("--doses needs a value other than 0.")
        if self.readout and (not all(self.readout) or self.readout[0] == self.readout[1]):
            raise ValueError("--readout needs two different, non-empty continuations.")
        return self
