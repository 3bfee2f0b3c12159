"""Minimal pairs to measure a model on: BLiMP's files, or rows of prompt, good and bad."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from layerprobe.data.readers.folder import data_files
from layerprobe.data.readers.formats import read_tables
from layerprobe.data.readers.locations import locate
from layerprobe.data.readers.objects import object_tables
from layerprobe.data.readers.pair_spacing import Joint, spacing_warnings
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.table import Row, Table, name_key
from layerprobe.errors import LayerprobeError
from layerprobe.settings.data import ReadSettings

_GOOD = ("good", "sentencegood", "goodsentence")
_BAD = ("bad", "sentencebad", "badsentence")
_BLIMP_PREFIX = ("oneprefixprefix", "oneprefixwordgood", "oneprefixwordbad")
_SHAPE = 'Give a BLiMP file, or rows like {"prompt": "The dogs", "good": " are", "bad": " is"}.'


@dataclass(frozen=True)
class MinimalPair:
    origin: str
    prompt: str  # empty for a pair of whole sentences
    continued: tuple[str, str]  # the good and the bad text, as far as a causal model is scored on them
    sentences: tuple[str, str]  # the same with whatever follows, which a masked model can use
    group: str  # pairs that are not independent share one
    slices: Mapping[str, str]  # its value in each --by column


@dataclass(frozen=True)
class MinimalPairs:
    name: str
    pairs: list[MinimalPair]
    warnings: list[str]


def read_pairs(source: Any, by: Sequence[str] = ()) -> MinimalPairs:
    """A file, a folder of files, or rows in memory. `by` names columns to keep; `file` is the file's name."""
    reading_log = ReadingLog()
    name, tables = _tables(source, reading_log)
    pairs = [pair for table in tables for pair in _pairs_of(table, by)]
    if not pairs:
        raise LayerprobeError(f"{name} holds no pairs. {_SHAPE}")
    reading_log.warnings += spacing_warnings([pair.origin for pair in pairs], list(map(_joints, pairs)))
    return MinimalPairs(name, pairs, reading_log.warnings)


def _tables(source: Any, reading_log: ReadingLog) -> tuple[str, list[Table]]:
    settings = ReadSettings(header=True)
    if not isinstance(source, str | os.PathLike):
        return "pairs", list(object_tables(source, "pairs", settings, reading_log).values())
    location = locate(source)
    paths = [location.path]
    if location.path.is_dir():
        paths = [
            file.path for files in data_files(location.path, settings, reading_log).values() for file in files
        ]
    read = (read_tables(path, path.name, settings, reading_log) for path in paths)
    return location.name, [table for by_split in read for table in by_split.values()]


def _pairs_of(table: Table, by: Sequence[str]) -> list[MinimalPair]:
    if table.rows and not (table.named(*_GOOD) and table.named(*_BAD)):
        raise LayerprobeError(f"{table.name} has no good and bad columns. {table.offer()} {_SHAPE}")
    by_file = not table.named("file")
    columns = {name: None if name == "file" and by_file else table.find(name, "--by") for name in by}
    pairs = []
    for row in table.rows:
        slices = {
            name: str(row.cells[column]).strip() if column else table.name for name, column in columns.items()
        }
        pairs.append(_pair(row, slices))
    return pairs


def _pair(row: Row, slices: dict[str, str]) -> MinimalPair:
    cells = {name_key(column): cell for column, cell in row.cells.items()}

    def text(*keys: str) -> str:
        cell = next((cells[key] for key in keys if cells.get(key)), "")
        if not isinstance(cell, str):
            raise LayerprobeError(f"{row.origin}: {keys[0]} must be one string, not a list. {_SHAPE}")
        return cell

    prompt, good, bad = text("prompt"), text(*_GOOD), text(*_BAD)
    if not good.strip() or not bad.strip():
        raise LayerprobeError(f"{row.origin} lacks its {'bad' if good.strip() else 'good'} side. {_SHAPE}")
    if good == bad:
        raise LayerprobeError(
            f"{row.origin}: the good and the bad side are the same. Mend or remove the pair."
        )
    continued = sentences = (prompt + good, prompt + bad)
    prefix, good_word, bad_word = (text(key).strip() for key in _BLIMP_PREFIX)
    if not prompt and prefix and good_word and bad_word and good_word != bad_word:
        prompt, continued = prefix, (f"{prefix} {good_word}", f"{prefix} {bad_word}")
    named = text("group").strip()
    group = f"group {named}" if named else f"text {prompt or good}"
    return MinimalPair(row.origin, prompt, continued, sentences, group, slices)


def _joints(pair: MinimalPair) -> tuple[Joint, Joint]:
    good, bad = (Joint(pair.prompt, text[len(pair.prompt) :]) for text in pair.continued)
    return good, bad
