"""Options of a sweep, and the combinations that are refused before any work starts."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from layerprobe.settings.base import Integers, Layers, Settings, Size
from layerprobe.settings.data import ReadSettings, TargetSettings
from layerprobe.settings.model import ModelSettings


class ProbeSettings(Settings):
    """The probe, its controls, and the further evidence to gather."""

    probe: Literal["linear", "mlp", "mean"] = Field("linear", description="The kind of probe.")
    l2: Literal["auto"] | Annotated[float, Field(gt=0)] = Field(
        "auto", description="Weight penalty: a number, or auto to choose one on dev."
    )
    controls: int = Field(3, ge=1, le=100, description="Control tasks, each with its own seed.")
    control_labels: Literal["empirical", "uniform"] = Field(
        "empirical", description="Distribution that control labels are drawn from."
    )
    rank: int | None = Field(None, ge=1, description="Limit the linear probe to this rank.")
    hidden: Integers = Field((1000,), description="Widths of the MLP's one or two hidden layers.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout of the MLP.")
    covariance: bool = Field(False, description="Correct the mean probe by the within-class covariance.")
    balance: bool = Field(False, description="Weight classes equally, and score by balanced accuracy.")
    max_steps: int = Field(1000, ge=1, description="Most solver steps before a fit counts as unconverged.")
    memory: Size = Field(None, gt=0, description="Memory for one layer, like 2GB; larger ones are streamed.")
    untrained: bool | None = Field(
        None, description="Also probe the architecture with random weights. On for sentence tasks."
    )
    mdl: bool = Field(False, description="Measure online code length and a learning curve.")
    conditional: bool = Field(False, description="Measure the bits that each layer adds beyond layer 0.")
    capacity: bool = Field(False, description="Compare probes from low rank to MLP at one layer.")
    capacity_layer: int | None = Field(None, ge=0, description="Layer for --capacity: the best by default.")
    device: str = Field("auto", description="auto, cpu, cuda, cuda:N or mps.")
    seed: int = Field(0, ge=0, description="Seed for splits, controls and intervals.")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        plain_linear = self.probe == "linear" and self.rank is None
        shapes_an_mlp = self.hidden != (1000,) or self.dropout > 0
        refusals = {
            "--hidden takes one or two positive widths, like 1000 or 256,256.": (
                len(self.hidden) not in (1, 2) or min(self.hidden) < 1
            ),
            "--hidden and --dropout shape an MLP: add --probe mlp or --capacity.": (
                shapes_an_mlp and self.probe != "mlp" and not self.capacity
            ),
            "--rank limits the linear probe: drop it, or drop --probe.": self.rank and self.probe != "linear",
            "--covariance corrects the mean probe: add --probe mean.": (
                self.covariance and self.probe != "mean"
            ),
            "--l2 has no effect on --probe mean, which has no penalty: drop one of them.": (
                self.probe == "mean" and self.l2 != "auto"
            ),
            "--mdl and --conditional use the plain linear probe: drop --probe and --rank.": (
                (self.mdl or self.conditional) and not plain_linear
            ),
            "--mdl and --conditional count bits under the true class frequencies: drop --balance.": (
                (self.mdl or self.conditional) and self.balance
            ),
            "--capacity compares its own range of probes with the linear one: drop --probe and --rank.": (
                self.capacity and not plain_linear
            ),
            "--capacity-layer needs --capacity.": self.capacity_layer is not None and not self.capacity,
        }
        for message, applies in refusals.items():
            if applies:
                raise ValueError(message)
        return self


class ExtractSettings(ModelSettings, TargetSettings, ReadSettings):
    """Everything that decides which states are extracted."""


class SweepSettings(ProbeSettings, ExtractSettings):
    """Every option of `sweep`."""


class ArraySettings(ProbeSettings):
    """Every option of a sweep over ready-made states."""

    layers: Layers = Field(None, description="Layers to probe. All by default.")
    regression: bool | None = Field(None, description="Treat the label as numbers, or as classes.")


class StructureSettings(ExtractSettings):
    """Every option of `structure`."""

    rank: int = Field(128, ge=1, description="Rank of the structural probes.")
    controls: int = Field(3, ge=1, le=100, description="Control tasks, each with its own seed.")
    epochs: int | None = Field(None, ge=1, description="Passes over train: by default, about 4,000 steps.")
    untrained: bool = Field(True, description="Also probe the architecture with random weights.")

    not_applicable: ClassVar = frozenset(
        {"label", "task", "unit", "span", "regression", "decimal", "where", "control_key", "by", "role"}
        | {"pool", "end_of_turn", "contrast", "text", "chat", "system", "user", "assistant"}
    )


class StatesSettings(ExtractSettings):
    """Every option of `extract`."""

    not_applicable: ClassVar = frozenset(
        {"task", "regression", "decimal", "where", "group", "control_key", "by", "seed"}
    )


class AlignSettings(StatesSettings):
    """Every option of `align`."""

    show: int = Field(5, ge=0, description="Texts to show.")

    not_applicable: ClassVar = StatesSettings.not_applicable | {"layers", "store_dtype", "batch_tokens"}
