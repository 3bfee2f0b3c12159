"""Options for reading data and choosing what to predict."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from layerprobe.settings.base import Name, Names, Repeatable, Settings


def _as_conditions(given: Any) -> Any:
    """`{"ok": True, "label": ["a", "b"]}` as `("ok=true", "label=a|b")`."""
    if not isinstance(given, Mapping):
        return given
    return tuple(f"{column}={_as_choices(wanted)}" for column, wanted in given.items())


def _as_choices(wanted: Any) -> str:
    if hasattr(wanted, "tolist"):
        wanted = wanted.tolist()
    if isinstance(wanted, str) or not isinstance(wanted, Iterable):
        return _as_cell(wanted)
    choices = sorted(_as_cell(choice).replace("|", "\\|") for choice in wanted)
    if not choices:
        raise ValueError("give at least one value for each column")
    return "|".join(choices)


def _as_cell(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return "" if value is None else str(value)


Conditions = Annotated[Repeatable, BeforeValidator(_as_conditions)]


class ReadSettings(Settings):
    """How DATA becomes a Corpus. Columns go by name, or by position from 1."""

    dev: Name | None = Field(None, description="File to use as the dev set.")
    test: Name | None = Field(None, description="File to use as the test set.")
    text: Names = Field((), description="Column that holds the text or word list; two for text pairs.")
    contrast: Names = Field((), description="Two columns, A,B, whose texts become two classes.")
    split: Name | None = Field(None, description="Column that says train, dev or test; 'none' ignores it.")
    limit: int | None = Field(None, ge=1, description="Keep about this many sentences, for a quick look.")
    format: Literal["conllu", "conll", "csv", "tsv", "json", "jsonl", "lines", "parquet", "xlsx"] | None = (
        Field(None, description="File format, when the name and content leave doubt.")
    )
    encoding: str | None = Field(None, description="Text encoding, when it is not recognised.")
    delimiter: str | None = Field(None, description="Column separator, when it is not recognised.")
    header: bool | None = Field(None, description="Whether the first row names the columns.")
    chat: bool = Field(False, description="Wrap each text as a user turn of the model's chat template.")
    system: Name | None = Field(None, description="Column that holds the system prompt.")
    user: Name | None = Field(None, description="Column that holds the user's turn.")
    assistant: Name | None = Field(None, description="Column that holds the assistant's turn.")

    @field_validator("contrast")
    @classmethod
    def _has_two_sides(cls, columns: tuple[str, ...]) -> tuple[str, ...]:
        if columns and (len(columns) != 2 or not all(columns)):
            raise ValueError("name two columns, like chosen,rejected")
        return columns


class TargetSettings(Settings):
    """Which rows of a Corpus are predicted, and how they are split."""

    label: Name | None = Field(
        None, description="What to predict: a column, upos, xpos, deprel or a feature; A,B for two numbers."
    )
    task: str | None = Field(None, description="Build a diagnostic sentence task from a treebank.")
    unit: Literal["word", "span", "pair", "sentence"] | None = Field(
        None, description="What a row is: a word, a span, a word with its head, or a sentence."
    )
    span: Names = Field(
        (), description="Column with the target word or its index, or START,END offset columns."
    )
    index_from: int | None = Field(
        None, ge=0, le=1, description="Read --span as a word's index, where the first word is 0 or 1."
    )
    regression: bool | None = Field(None, description="Treat the label as numbers, or as classes.")
    decimal: Literal[".", ","] | None = Field(None, description="Decimal mark, when numbers are ambiguous.")
    where: Conditions = Field((), description="Keep rows with COLUMN=VALUE; A|B allows either. Repeatable.")
    group: Name | None = Field(None, description="Column whose values must stay on one side of the split.")
    control_key: Name | None = Field(None, description="Column that names what a probe could memorise.")
    by: Names = Field((), description="Break scores down by columns, arc_length, pieces or frequency.")
    role: Literal["system", "user", "assistant", "tool"] | None = Field(
        None, description="Pool over the last turn with this role, not the last turn of all."
    )
    seed: int = Field(0, ge=0, description="Seed for splits, controls and intervals.")
