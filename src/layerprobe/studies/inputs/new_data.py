"""Reading further data the way that a run read its own."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from layerprobe.data.corpus import Corpus
from layerprobe.data.readers.locations import SAMPLE, names_a_file
from layerprobe.data.reading import read
from layerprobe.errors import LayerprobeError, listing
from layerprobe.models.model import Model
from layerprobe.models.pretrained import Pretrained
from layerprobe.passage import Passage
from layerprobe.progress import log
from layerprobe.results.result import Result
from layerprobe.settings.base import Settings
from layerprobe.settings.data import ReadSettings
from layerprobe.settings.reuse import NewTextSettings
from layerprobe.settings.sweep import SweepSettings
from layerprobe.studies.inputs.saved_run import settings_of

_TEXT_OPTIONS = {"text", "contrast", "user", "assistant"}


def settings_for_new_texts(result: Result, given: NewTextSettings) -> SweepSettings:
    """The run's options, with those that may be chosen anew."""
    anew = given.model_dump(include={"long", "role", "special_tokens", "line_breaks"}, exclude_none=True)
    return settings_of(result, given).model_copy(update=anew)


def model_for_new_texts(model: Pretrained, trained: SweepSettings) -> Pretrained:
    """One that is already loaded, reading special tokens and line breaks as these settings say."""
    wanted = trained.model_dump(include={"special_tokens", "line_breaks"})
    if not isinstance(model, Model) or all(getattr(model, name) == value for name, value in wanted.items()):
        return model
    return replace(model, **wanted)


def text_or_path(given: str, file_format: str | None) -> list[str] | str:
    """A string as data to read: the path that it spells, or else a list that holds it as a text."""
    path = os.path.expanduser(given)  # noqa: PTH111 - unlike Path's, these never raise on a long text
    is_there = os.path.isfile(path) or (os.sep in path and os.path.isdir(path))  # noqa: PTH112, PTH113
    if is_there or given == SAMPLE or re.fullmatch(r"ud:[\w-]+", given):
        return given
    if file_format == "lines":
        return [given]
    as_a_text = "If it is a text to label, add `--format lines`."
    if os.path.isdir(path):  # noqa: PTH112
        raise LayerprobeError(f"{given!r} is also a folder's name. To read that, write {given}/. {as_a_text}")
    is_in_a_folder = len(given.split()) == 1 and os.path.isdir(os.path.dirname(path))  # noqa: PTH112, PTH120
    if names_a_file(given) or is_in_a_folder:
        raise LayerprobeError(f"No such file or folder: {given}. {as_a_text}")
    return [given]


def announce_inputs(corpus: Corpus, *, may_skip: bool = False) -> Corpus:
    """Say what a sweep would of the reading. Where each input gets its own result, an empty one is refused."""
    if (empty := corpus.empty_rows) and not may_skip:
        others = f", as it is in {len(empty) - 1:,} more" if empty[1:] else ""
        raise LayerprobeError(
            f"{empty[0]}: the {corpus.medium or 'text'} is missing or empty{others}. Leaving it out would put the "
            "results out of step with the inputs. Fill it in, or remove the row."
        )
    for note in corpus.notes:
        log.info("%s", note)
    if corpus.dropped:
        counts = "; ".join(f"{count:,} ({reason})" for reason, count in corpus.dropped.items())
        log.warning("Left out: %s.", counts)
    for warning in corpus.warnings:
        log.warning("%s", warning)
    return corpus


def require_trained_turns(passages: Sequence[Passage], result: Result, named_role: str | None) -> None:
    """A probe of replies would silently score a question, where a conversation ends in one."""
    if named_role or not result.data.roles:
        return
    for passage in passages:
        if passage.messages and (role := passage.messages[passage.turn].role) not in result.data.roles:
            raise LayerprobeError(
                f"This run's probes read {listing(result.data.roles)} turns, and {passage.origin} ends in a "
                f"turn of the {role}. Name the turn to read with `--role`."
            )


def read_like_run(data: Any, given: Settings, trained: SweepSettings, result: Result) -> Corpus:
    """With the run's own columns, unless the user names others."""
    own = given.part(ReadSettings).model_dump(exclude_defaults=True)
    medium = result.method.medium
    data = list(data) if isinstance(data, Iterator) else data  # it may be read twice
    if medium and isinstance(data, list | tuple) and all(isinstance(one, str | os.PathLike) for one in data):
        data = [{"file_name": os.fspath(path)} for path in data]
    if isinstance(data, Corpus):
        corpus = read(data, ReadSettings.of(own), as_files=medium is not None)
    else:
        if "split" not in given.options():  # every row is read, whatever set it is in
            own["split"] = "none"
        corpus = _with_runs_columns(
            data,
            trained.model_dump(include={"chat", "white_level"}) | own,
            trained,
            as_files=medium is not None,
        )
    if corpus.medium != medium:
        raise LayerprobeError(
            f"This run's probes were trained on {medium or 'text'}s, but {corpus.name} holds "
            f"{corpus.medium or 'text'}s. Give data of the same kind."
        )
    for text in corpus.texts:
        if bool(text.messages) != result.data.conversations:
            kinds = ("plain texts", "a conversation") if text.messages else ("conversations", "a plain text")
            raise LayerprobeError(
                f"This run's probes were trained on {kinds[0]}, but {text.origin} is {kinds[1]}. "
                "Give data of the same kind (`--chat` wraps a plain text as a user turn)."
            )
    return corpus


def _with_runs_columns(data: Any, own: dict[str, Any], trained: SweepSettings, *, as_files: bool) -> Corpus:
    columns = trained.model_dump(include={*_TEXT_OPTIONS, "system"})
    inherited = {} if _TEXT_OPTIONS & set(own) else {name: value for name, value in columns.items() if value}
    try:
        return read(data, ReadSettings.of(inherited | own), as_files=as_files)
    except LayerprobeError as error:
        if not inherited:
            raise
        failure = error
    try:
        corpus = read(data, ReadSettings.of(own), as_files=as_files)
    except LayerprobeError:
        raise failure from None
    if _has_one_reading(corpus, inherited):
        return corpus
    spelt = (f"{name}: {_spelt(value)}" for name, value in inherited.items())
    raise LayerprobeError(
        f"{failure} The run was trained on those columns ({'; '.join(spelt)}), and no other is read in their "
        "place unless you name it. Name it with `--text`, or with `--user` and `--assistant` for a conversation."
    ) from None


def _has_one_reading(corpus: Corpus, inherited: dict[str, Any]) -> bool:
    """Whether data that lacks the run's columns has no other column that might be mistaken for them."""
    header = {column.lower() for text in corpus.texts[:1] for column in text.header}
    wanted = {column.lower() for value in inherited.values() for column in _spelt(value).split(",")}
    if all(column.isdecimal() for column in header):  # bare texts
        return True
    if wanted & header:
        return False
    is_whole_chat = corpus.texts[0].messages and not corpus.settings.chat and "text" not in inherited
    return bool(is_whole_chat) or set(inherited) == {"contrast"}  # whose columns are the classes


def _spelt(columns: str | tuple[str, ...]) -> str:
    return columns if isinstance(columns, str) else ",".join(columns)
