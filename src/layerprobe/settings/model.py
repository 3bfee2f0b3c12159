"""Options for loading a model and turning its states into rows."""

from datetime import date
from typing import Literal

from pydantic import Field

from layerprobe.settings.base import Layers, Name, Settings

CHAT_DATE = date(2025, 1, 1)  # fixed, so that tomorrow's inputs are today's

Precision = Literal["float32", "bfloat16", "float16"]
Rule = Literal["first", "last", "mean", "max"]
SpecialTokens = Literal["auto", "read", "text"]
LineBreaks = Literal["auto", "keep", "strip"]


class LoadSettings(Settings):
    """Which checkpoint runs, and where."""

    revision: Name | None = Field(None, description="Branch, tag or commit of the checkpoint.")
    device: str = Field("auto", description="Where to compute: auto, cpu, cuda, cuda:N or mps.")
    dtype: Literal[Precision, "auto"] | None = Field(
        None,
        description="Precision of the forward pass. auto is the checkpoint's own, and the default on a GPU. "
        "The CPU's default is float32, if it fits.",
    )
    device_map: str | None = Field(
        None, description="How to spread the model over several GPUs, such as 'auto'."
    )
    trust_remote_code: bool = Field(False, description="Allow the checkpoint's own Python code to run.")
    chat_date: date = Field(
        CHAT_DATE, description="Date to show to a chat template that prints today's date."
    )
    special_tokens: SpecialTokens = Field(
        "auto",
        description="Whether a special token written in a text is read as that token, or stays text. "
        "auto reads those of a rendered chat, and of a text that begins or ends with one.",
    )
    line_breaks: LineBreaks = Field(
        "auto",
        description="Whether the model reads a line break at the end of a plain text. "
        "auto strips it, but asks under `--pool last`.",
    )


class ModelSettings(LoadSettings):
    """How texts are encoded and which states are kept."""

    layers: Layers = Field(
        None, description="Layers to read, like 0,6,9-12, where 0 is the embeddings. All by default."
    )
    site: Literal["residual", "attention", "mlp", "heads", "neurons"] = Field(
        "residual", description="What to read at each layer: the residual stream, or a part of the block."
    )
    align: Literal["first", "last", "mean"] | None = Field(
        None,
        description="Which tokens stand for a word or span. By default last on causal models, else mean.",
    )
    pool: Rule | None = Field(
        None, description="How to make one vector of a whole text, image or clip. By default mean."
    )
    bos: bool = Field(
        True, description="Add a beginning-of-sequence token where a causal model's tokenizer omits it."
    )
    end_of_turn: bool = Field(
        False, description="In a conversation, also read the token that closes the probed turn."
    )
    long: Literal["refuse", "truncate", "drop", "window"] = Field(
        "refuse", description="What to do with texts longer than the model allows."
    )
    store_dtype: Precision = Field(
        "float32", description="Precision in which hidden states are kept on disk."
    )
    batch_tokens: int | None = Field(
        None, ge=1, description="Most tokens in one forward pass. Chosen for the device by default."
    )
