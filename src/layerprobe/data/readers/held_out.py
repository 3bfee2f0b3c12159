"""A dev or test file, or such a part of a dict, is that set whole."""

from dataclasses import replace

from layerprobe.data.corpus import Split, Text
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.settings.data import ReadSettings

HELD_OUT: tuple[Split, ...] = ("dev", "test")


def settings_for(split: Split | None, settings: ReadSettings) -> ReadSettings:
    """The column that --split names need not be in a part whose split is settled."""
    return settings.model_copy(update={"split": "none"}) if settings.split and split in HELD_OUT else settings


def in_split(texts: list[Text], split: Split | None, reading_log: ReadingLog) -> list[Text]:
    """The texts of a part named for `split`. Only in train does a split column outrank that name."""
    if split not in HELD_OUT:
        return [text if text.split or not split else replace(text, split=split) for text in texts]
    if others := [text for text in texts if text.split not in (None, split)]:
        reading_log.warnings.append(
            f"All of the {split} data is the {split} set, though its split column marks "
            f"{len(others):,} texts otherwise (first at {others[0].origin})."
        )
    return [replace(text, split=split) for text in texts]
