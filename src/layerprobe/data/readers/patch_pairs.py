"""The pairs that `patch` reads: rows of base, source, base_next and source_next, or a SyntaxGym suite."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from layerprobe.data.counterfactuals import Counterfactual, Counterfactuals, Side
from layerprobe.data.readers.decoding import decode
from layerprobe.data.readers.formats import read_tables
from layerprobe.data.readers.guess.file_format import format_by_name
from layerprobe.data.readers.large_files import bytes_that_fit
from layerprobe.data.readers.locations import locate
from layerprobe.data.readers.objects import object_tables
from layerprobe.data.readers.pair_spacing import Joint, spacing_warnings
from layerprobe.data.readers.reading_log import ReadingLog
from layerprobe.data.readers.syntaxgym import is_suite, suite_pairs
from layerprobe.data.readers.table import Row, Table, name_key
from layerprobe.data.readers.written_lists import read_lists, refuse_unread_lists
from layerprobe.errors import LayerprobeError, listing
from layerprobe.seeds import generator
from layerprobe.settings.data import ReadSettings
from layerprobe.settings.patch import PatchSettings

_COLUMNS = ("base", "source", "base_next", "source_next")
_SHAPE = (
    'Give a SyntaxGym suite, or rows like {"base": "The dog", "source": "The dogs", "base_next": " is", '
    '"source_next": " are"}.'
)


def read_counterfactuals(given: Any, settings: PatchSettings) -> Counterfactuals:
    """A file, or rows or a suite in memory."""
    reading_log = ReadingLog()
    location = locate(given) if isinstance(given, str | os.PathLike) else None
    name = location.name if location else "pairs"
    reading = ReadSettings(
        header=True, format=settings.format, encoding=settings.encoding, delimiter=settings.delimiter
    )
    if location and location.path.is_dir():
        raise LayerprobeError(f"{location.path} is a folder. Give one file of pairs, all of one property.")
    whole = _json_value(location.path, reading) if location else given
    if is_suite(whole):
        pairs, group_unit = suite_pairs(whole, name, settings.limit, settings.seed, reading_log)
    else:
        if location:
            tables = read_tables(location.path, name, reading, reading_log)
        else:
            tables = object_tables(given, name, reading, reading_log)
        pairs, group_unit = _grouped_rows(tables.values(), name, reading_log)
        pairs = _limited(pairs, settings.limit, settings.seed)
    pairs = _with_equal_regions(pairs, reading_log)
    return Counterfactuals(
        name,
        location.source if location else None,
        pairs,
        group_unit,
        dict(reading_log.dropped),
        reading_log.worded_notes(),
        reading_log.warnings + _doubts(pairs),
    )


def _json_value(path: Path, reading: ReadSettings) -> Any:
    """None unless the file is one JSON value. Whatever is wrong with it, the table reader will say."""
    if (reading.format or format_by_name(path)) != "json":
        return None
    raw, _ = bytes_that_fit(path, "json", None)
    try:
        return json.loads(decode(raw, path.name, reading.encoding, ReadingLog()))
    except (ValueError, RecursionError):
        return None


def _grouped_rows(
    tables: Iterable[Table], name: str, reading_log: ReadingLog
) -> tuple[list[Counterfactual], str]:
    pairs = [pair for table in tables for pair in _pairs_of(table)]
    if not pairs:
        raise LayerprobeError(f"{name} holds no pairs. {_SHAPE}")
    ungrouped = [pair for pair in pairs if not pair.group]
    if not ungrouped:
        _check_groups_are_apart(pairs, reading_log)
        return pairs, "group"
    if len(ungrouped) < len(pairs):
        raise LayerprobeError(f"{ungrouped[0].origin} has no group, and other rows have. Give every row one.")
    pairs = _grouped_by_shared_texts(pairs)
    if len({pair.group for pair in pairs}) == len(pairs):
        return pairs, "pair"
    reading_log.note(name, "there is no group column, so pairs that share a text were kept together.")
    return pairs, "linked set"


def _pairs_of(table: Table) -> list[Counterfactual]:
    if not table.rows:
        return []
    if missing := [column for column in _COLUMNS if not table.named(name_key(column))]:
        raise LayerprobeError(f"{table.name} lacks {listing(missing)}. {table.offer()} {_SHAPE}")
    texts = table.named("base", "source")
    read_lists(replace(table, columns=texts))
    for column in texts:
        if not table.holds_lists(column):
            refuse_unread_lists(table, column)
    return [_pair(row) for row in table.rows]


def _pair(row: Row) -> Counterfactual:
    cells = {name_key(column): cell for column, cell in row.cells.items()}
    base, source = (_side(row.origin, name, cells[name], cells[f"{name}next"]) for name in _COLUMNS[:2])
    if len(base.regions) != len(source.regions):
        raise LayerprobeError(
            f"{row.origin}: the two sides do not align. The base has {len(base.regions)} regions and the "
            f"source has {len(source.regions)}; in a plain text, each word is one. Give equally long lists of "
            'regions, like ["The", "taxi driver"], with "" where a side has nothing.'
        )
    if base.continuation == source.continuation:
        raise LayerprobeError(
            f"{row.origin}: the continuation is the same on both sides ({base.continuation!r}), so no swap "
            "could change its odds. Give each side the continuation that is right for it alone."
        )
    if base.text == source.text:
        raise LayerprobeError(f"{row.origin}: base and source are the same text. Mend or remove the pair.")
    return Counterfactual(row.origin, base, source, str(cells.get("group", "")).strip())


def _side(origin: str, name: str, cell: Any, continuation: Any) -> Side:
    if not isinstance(continuation, str) or not continuation:
        raise LayerprobeError(f"{origin}: {name}_next must be one string, and not empty. {_SHAPE}")
    if isinstance(cell, str):
        side = Side.of_text(cell, continuation)
    elif isinstance(cell, list) and all(isinstance(region, str) for region in cell):
        side = Side.of_regions(cell, continuation)
    else:
        raise LayerprobeError(f"{origin}: {name} must be a text, or a list of texts. {_SHAPE}")
    if not side.text.strip():
        raise LayerprobeError(f"{origin}: {name} is empty. Mend or remove the pair.")
    return side


def _grouped_by_shared_texts(pairs: Sequence[Counterfactual]) -> list[Counterfactual]:
    linked = DisjointSet(side.text for pair in pairs for side in pair.sides)
    for pair in pairs:
        linked.merge(pair.base.text, pair.source.text)
    numbers: dict[str, int] = {}
    return [
        replace(pair, group=str(numbers.setdefault(linked[pair.base.text], len(numbers) + 1)))
        for pair in pairs
    ]


def _check_groups_are_apart(pairs: Sequence[Counterfactual], reading_log: ReadingLog) -> None:
    memberships = dict.fromkeys((side.text, pair.group) for pair in pairs for side in pair.sides)
    if shared := [text for text, count in Counter(text for text, _ in memberships).items() if count > 1]:
        reading_log.warnings.append(
            f"Some texts ({len(shared):,}) are in several groups, like {shared[0][:60]!r}, so a direction may "
            "be tested on a text that it was fitted on. Give the pairs that share a text one group."
        )


def _limited(pairs: list[Counterfactual], limit: int | None, seed: int) -> list[Counterfactual]:
    """A sample that takes from each group in turn, in the file's order."""
    if limit is None or limit >= len(pairs):
        return pairs
    by_group = defaultdict(list)
    for number in generator(seed, "limit").permutation(len(pairs)):
        by_group[pairs[number].group].append(number)
    ranked = sorted(
        ((turn, number) for numbers in by_group.values() for turn, number in enumerate(numbers)),
        key=lambda entry: entry[0],
    )
    return [pairs[number] for number in sorted(number for _, number in ranked[:limit])]


def _with_equal_regions(pairs: list[Counterfactual], reading_log: ReadingLog) -> list[Counterfactual]:
    """Shorter pairs get empty regions before their last, since that is where the prediction is made."""
    counts = {len(pair.base.regions) for pair in pairs}
    if len(counts) == 1:
        return pairs
    reading_log.warnings.append(
        f"The pairs do not align with one another: they have from {min(counts)} to {max(counts)} regions. "
        "Their last regions share the last position, and the others are counted from the start, so one "
        "position may mix different parts of the sentence. To line them up, give equally long lists of regions."
    )

    def padded(side: Side) -> Side:
        blanks = [None] * (max(counts) - len(side.regions))
        return replace(side, regions=(*side.regions[:-1], *blanks, side.regions[-1]))

    return [replace(pair, base=padded(pair.base), source=padded(pair.source)) for pair in pairs]


def _doubts(pairs: Sequence[Counterfactual]) -> list[str]:
    joints = [(_joint(pair.base), _joint(pair.source)) for pair in pairs]
    return spacing_warnings([pair.origin for pair in pairs], joints) + _mixed_classes(pairs)


def _joint(side: Side) -> Joint:
    return Joint(side.text, side.continuation)


def _mixed_classes(pairs: Sequence[Counterfactual]) -> list[str]:
    origins: dict[tuple[str, str], str] = {}
    for pair in pairs:
        if opposite := origins.get((pair.source.continuation, pair.base.continuation)):
            return [
                f"{pair.origin} has the continuations of {opposite} the other way round. Directions cancel "
                "out unless every base is of one class and every source of the other. Each pair is run both "
                "ways, so it needs no reversed copy."
            ]
        origins.setdefault((pair.base.continuation, pair.source.continuation), pair.origin)
    return []
