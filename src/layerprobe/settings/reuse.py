"""Options of the commands that start from a finished run."""

import os
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, model_validator

from layerprobe.errors import marked
from layerprobe.settings.base import Layers, Name, Numbers, Settings
from layerprobe.settings.data import ReadSettings, TargetSettings
from layerprobe.settings.model import LineBreaks, SpecialTokens
from layerprobe.settings.patch import MinimalPairSettings, SpacingSettings


class ReopenSettings(Settings):
    """How the run's model is loaded again."""

    device: str = Field("auto", description="Where to compute: auto, cpu, cuda, cuda:N or mps.")
    trust_remote_code: bool = Field(False, description="Allow the checkpoint's own Python code to run.")


class NewTextSettings(ReopenSettings):
    """How texts that the run has not seen are given to its model."""

    long: Literal["refuse", "truncate", "drop", "window"] | None = Field(
        None, description="What to do with texts longer than the model allows. By default, as in the run."
    )
    special_tokens: SpecialTokens | None = Field(
        None,
        description="Whether a special token written in a text is read as that token. By default, as in the run.",
    )
    line_breaks: LineBreaks | None = Field(
        None,
        description="Whether the model reads a line break at the end of a text. By default, as in the run.",
    )


class EvaluateSettings(NewTextSettings, TargetSettings, ReadSettings):
    """Every option of `evaluate`. Columns default to those of the run."""

    name: Name | None = Field(None, description="What the report calls this set. By default its file name.")
    keep_training_rows: bool = Field(
        False, description="Also score the rows that the probes were trained on, which flatters them."
    )

    not_applicable: ClassVar = frozenset(
        {"dev", "test", "task", "unit", "regression", "control_key", "by", "seed"}
    )


class PredictSettings(NewTextSettings, ReadSettings):
    """Every option of `predict`."""

    role: Literal["system", "user", "assistant", "tool"] | None = Field(
        None, description=TargetSettings.model_fields["role"].description
    )

    not_applicable: ClassVar = frozenset({"dev", "test", "split"})


def _parse_heads(given: Any) -> Any:
    """`"5.3,6.0"`, or a list of such names or of (layer, head) pairs. As a number, 5.10 would be 5.1."""
    if given is None:
        return None
    heads = set()
    for part in (
        given.split(",") if isinstance(given, str) else given if hasattr(given, "__iter__") else [given]
    ):
        name = ".".join(map(str, part)) if isinstance(part, list | tuple) else part
        match = re.fullmatch(r"\s*(\d+)\.(\d+)\s*", name) if isinstance(name, str) else None
        if not match:
            raise ValueError("write each head as text: its layer, a dot and its number, like '5.3,6.0'")
        heads.add((int(match[1]), int(match[2])))
    return tuple(sorted(heads))


def _path_or_rows(given: Any) -> Any:
    if isinstance(given, os.PathLike):
        return os.fspath(given)
    return given.to_dict("records") if hasattr(given, "iterrows") else given


class InterventionSettings(NewTextSettings):
    site: Literal["residual", "attention", "mlp", "heads", "neurons"] | None = Field(
        None, description="What to edit at each layer. The run's site by default."
    )
    heads: int | None = Field(
        None, ge=1, description="Edit this many heads, those that are best on dev. 4 by default."
    )
    head: Annotated[tuple[tuple[int, int], ...] | None, BeforeValidator(_parse_heads)] = Field(
        None, description="The heads to edit, like 5.3,6.0: head 3 of layer 5, and head 0 of layer 6."
    )
    fit_words: int = Field(
        25_000, ge=50, description="Most words of training text to fit an eraser or a direction on."
    )
    seed: int = Field(0, ge=0, description="Seed for the samples of text, the controls and the intervals.")

    @model_validator(mode="after")
    def _heads_agree(self) -> Self:
        if self.head and (self.heads or getattr(self, "layers", None) or getattr(self, "band", None)):
            raise ValueError(
                "`--head` names the heads and their layers, so leave out `--heads`, `--layers` and `--band`."
            )
        if (self.head or self.heads) and self.site not in (None, "heads"):
            raise ValueError(
                f"`--head` and `--heads` choose attention heads, so leave out `--site {self.site}`."
            )
        return self


class EraseSettings(MinimalPairSettings, InterventionSettings):
    """Every option of `erase`."""

    layers: Layers = Field(
        None, description="Layers to erase at, one at a time. By default all that the run probed."
    )
    method: Literal["leace", "inlp", "mean"] = Field(
        "leace", description="How to find the part of a state that carries the property."
    )
    scrub: bool = Field(
        False, description="Erase at all the chosen layers or heads at once, not one at a time."
    )
    on: Annotated[str | list[Any] | None, BeforeValidator(_path_or_rows)] = Field(
        None,
        description="Measure the damage on minimal pairs: BLiMP's files, or rows of prompt, good and bad.",
    )
    limit: int | None = Field(
        None, ge=1, description="Use at most this many of the pairs of `--on`, drawn at random."
    )
    positions: Literal["labelled", "all", "prompt", "last"] | None = Field(
        None, description="Tokens to edit. By default those of the labelled rows, or all with `--on`."
    )
    measure_tokens: int = Field(
        2500, ge=20, description="About how many test tokens to measure the loss on, when there is no `--on`."
    )
    draws: int | None = Field(
        None,
        ge=2,
        le=100,
        description="How many erasers of random labels to compare with. By default 8, or 5 for over four sites.",
    )

    not_applicable: ClassVar = MinimalPairSettings.not_applicable | {"long", "line_breaks"}

    @model_validator(mode="after")
    def _pair_options_have_pairs(self) -> Self:
        if self.limit and self.on is None:
            raise ValueError("`--limit` counts the pairs of `--on`. Without them, use `--measure-tokens`.")
        of_pairs = [name for name in MinimalPairSettings.options() if name != "by" and getattr(self, name)]
        if of_pairs and self.on is None:
            raise ValueError(
                f"{marked(of_pairs[0])} says how to read the pairs of `--on`. Give those, or leave it out."
            )
        return self

    @field_serializer("on", when_used="json")
    def _without_the_rows(self, on: str | list[Any] | None) -> str | None:
        return f"{len(on)} pairs" if isinstance(on, list) else on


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
