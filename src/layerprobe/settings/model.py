"""Options for loading a model and turning its states into rows."""

from datetime import date
from typing import Literal

from pydantic import Field

from layerprobe.settings.base import Layers, Name, Settings

CHAT_DATE = date(2025, 1, 1)  # fixed, so that tomorrow's inputs are today's

Precision = Literal["float32", "bfloat16", "float16"]
Rule = Literal["first", "last", "mean", "max"]


class LoadSettings(Settings):
    """Which checkpoint runs, and where."""

    revision: Name | None = Field(None, description="Branch, tag or commit of the checkpoint.")
    device: str = Field("auto", description="auto, cpu, cuda, cuda:N or mps.")
    dtype: Literal[Precision, "auto"] | None = Field(
        None,
        description="Precision of the forward pass; auto is the checkpoint's own. By default float32, if it fits.",
    )
    device_map: str | None = Field(None, description="Spread the model over several GPUs, such as 'auto'.")
    trust_remote_code: bool = Field(False, description="Allow the checkpoint's own Python code to run.")
    chat_date: date = Field(CHAT_DATE, description="The date that a chat template takes for today.")


class ModelSettings(LoadSettings):
    """How texts are encoded and which states are kept."""

    layers: Layers = Field(None, description="Layers, like 0,6,9-12; 0 is the embeddings. All by default.")
    site: Literal["residual", "attention", "mlp", "heads", "neurons"] = Field(
        "residual", description="What to read at each layer: its output, or a part of its block."
    )
    align: Literal["first", "last", "mean"] | None = Field(
        None, description="Pieces that stand for a word or span: last on causal models, else mean."
    )
    pool: Rule | None = Field(None, description="What stands for a text, image or clip: mean by default.")
    bos: bool = Field(True, description="Prepend the BOS token on causal models whose tokenizer omits it.")
    end_of_turn: bool = Field(False, description="Pool a turn's closing token along with its content.")
    long: Literal["refuse", "truncate", "drop", "window"] = Field(
        "refuse", description="What to do with texts longer than the model allows."
    )
    store_dtype: Precision = Field("float32", description="Precision of stored states.")
    batch_tokens: int | None = Field(None, ge=1, description="Tokens in one forward pass.")
