"""Getting a finished run's settings, probes, model and data back, and refusing any that changed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from layerprobe.data.corpus import Corpus
from layerprobe.data.readers.surface_text import with_single_spaces
from layerprobe.data.reading import read
from layerprobe.data.splits.folds import dealt_folds, make_folds, split_as
from layerprobe.errors import LayerprobeError
from layerprobe.models.backbones import load_backbone
from layerprobe.models.chat import special_tokens
from layerprobe.models.chat_date import uses_date
from layerprobe.models.fast.kernels import with_fast_kernels
from layerprobe.models.heads import head_of
from layerprobe.models.loading import HeadWanted
from layerprobe.models.model import Model
from layerprobe.models.pretrained import Pretrained
from layerprobe.progress import log
from layerprobe.results.result import Result
from layerprobe.settings.data import ReadSettings
from layerprobe.settings.model import LoadSettings
from layerprobe.settings.reuse import ReopenSettings
from layerprobe.settings.sweep import TOKEN_PROBES, SweepSettings
from layerprobe.studies.inputs.preparation import Prepared, align_targets, choose_rows
from layerprobe.studies.sweep.records import data_fingerprint

_SIGNATURE_TOLERANCE = {"float32": 0.01}  # room for another device; half precisions get 0.2


def settings_of(result: Result, now: ReopenSettings) -> SweepSettings:
    """The options that a sweep ran with.

    The device is chosen afresh. So is trust in remote code: a results file may be someone else's.
    """
    if result.method.study != "sweep":
        raise LayerprobeError("This run holds structural probes. This command needs a run made by sweep.")
    known = {name: value for name, value in result.method.settings.items() if name in SweepSettings.options()}
    return SweepSettings.of(known | now.model_dump(include=set(ReopenSettings.model_fields)))


def require_editable(result: Result) -> None:
    if result.method.rule in TOKEN_PROBES:
        raise LayerprobeError(
            f"This run's {result.method.rule} probe reads a few tokens of each text, and edits are fitted on pooled "
            "states, which may not hold what it found. To erase or steer, sweep again with the linear probe."
        )
    if result.method.study == "sweep" and result.method.unit in ("pair", "text_pair"):
        raise LayerprobeError(
            "This run probes pairs, whose label belongs to no single token. Erasing and steering need a run "
            "on words, spans or sentences."
        )


def model_of(
    result: Result,
    model: Any,
    settings: SweepSettings,
    *,
    with_head: HeadWanted = False,
    allow_other: bool | None = None,
) -> Pretrained:
    """The run's model again, or the one given in its place; refused unless it is the same model.

    `allow_other` lets in another of the same shape. It is None for a command that has no such option.
    """
    record = result.model
    if record.fingerprint is None:
        raise LayerprobeError("This run was made from arrays, so it has no model to run on text.")
    if model is None and not record.reloadable:
        raise LayerprobeError(
            f"This run was made with a loaded model ({record.name}). Give it again with `--model`, "
            "or model=(model, tokenizer) in Python."
        )
    if model is None or model == record.name:
        origin = {"revision": record.revision or settings.revision, "device_map": settings.device_map}
    else:
        origin = {}
    options = settings.model_dump(include=set(ReopenSettings.model_fields)) | origin
    options |= {
        "dtype": record.dtype,
        "chat_date": settings.chat_date,
        "special_tokens": settings.special_tokens,
    }
    options["line_breaks"] = "keep" if settings.line_breaks == "keep" else "strip"  # as the probe was trained
    loaded = load_backbone(
        record.name if model is None else model,
        result.method.medium,
        LoadSettings.of(options),
        with_head=with_head,
    )
    if (
        loaded.fingerprint != record.fingerprint
        and loaded.trunk.config.model_type == f"{record.architecture}_text"
    ):
        raise LayerprobeError(
            f"This run probed a whole {record.architecture} model, and {loaded.name} is loaded without its vision "
            "side, so the two cannot be matched. Load it with AutoModelForImageTextToText, or give its name."
        )
    if loaded.fingerprint != record.fingerprint or not _behaves_alike(loaded, result):
        _check_other_model(loaded, result, allow_other)
    if (
        isinstance(loaded, Model)
        and result.data.conversations
        and "chat_date" not in result.method.settings
        and uses_date(loaded.tokenizer)
    ):
        log.warning(
            "This model's chat template prints the date, and the run did not record the one that it saw. "
            "Its probes now get slightly other inputs than they were trained on: sweep again."
        )
    if isinstance(loaded, Model) and _spelt_tokens_out(loaded, result):
        log.warning(
            "This run read the special tokens in its texts letter by letter, and so do its probes. Sweep again."
        )
        return replace(loaded, special_tokens="text")
    return loaded


def _spelt_tokens_out(model: Model, result: Result) -> bool:
    """Whether the run is from before special tokens were read, and each sample of its plain texts holds one."""
    if "special_tokens" in result.method.settings or result.data.conversations or not result.alignment:
        return False
    texts, names = [" ".join(one.words) for one in result.alignment.samples], special_tokens(model.tokenizer)
    return bool(texts) and all(any(name in text for name in names) for text in texts)


def reopen_for_passes(result: Result, model: Any, data: Any, now: ReopenSettings) -> Prepared:
    """With the model's head, which it must have, and its fastest kernels."""
    prepared = reopen(result, model, data, now, with_head=True)
    head_of(prepared.model)
    if not isinstance(prepared.model, Model):
        return prepared
    return replace(prepared, model=with_fast_kernels(prepared.model))


def reopen(result: Result, model: Any, data: Any, now: ReopenSettings, *, with_head: HeadWanted) -> Prepared:
    """A run's rows and model again, refused if either has changed."""
    settings = settings_of(result, now)
    loaded = model_of(result, model, settings, with_head=with_head)
    if data is None and result.data.source is None:
        raise LayerprobeError("This run's data came as Python objects. Give it again with data=.")
    try:
        source = result.data.source if data is None else data
        reading = None if isinstance(source, Corpus) else _read_settings(settings, source)
        corpus = read(source, reading, as_files=result.method.medium is not None)
        prepared = _prepared_again(result, corpus, loaded, settings)
        if result.migrated_from == 1 and data_fingerprint(prepared.targets) != result.data.fingerprint:
            prepared = _prepared_again(result, with_single_spaces(corpus), loaded, settings)
    except LayerprobeError as error:
        raise LayerprobeError(
            f"Cannot read this run's data again (if it moved, give `--data`): {error}"
        ) from error
    if data_fingerprint(prepared.targets) != result.data.fingerprint:
        raise LayerprobeError(
            f"{corpus.name} has changed since this run was made: its texts, labels or split differ. "
            "Give the original with `--data`, or sweep again."
        )
    return prepared


def _prepared_again(result: Result, corpus: Corpus, model: Pretrained, settings: SweepSettings) -> Prepared:
    """With the split that the run's saved probes were trained on, so that its test rows are new to them."""
    if not settings.task:  # whether the labels are numbers was settled when the run was made
        settings = settings.model_copy(update={"regression": bool(result.data.outputs)})
    rows = choose_rows(corpus, settings, settled=True)
    prepared = align_targets(corpus, rows, model, settings, mask=settings.mask)
    if result.cross_validation is None or settings.folds is None:
        return prepared
    for folding in (make_folds, dealt_folds):  # 0.2.0 trained on the second, where the two differ
        saved = folding(prepared.targets, settings.folds, settings.seed)[result.cross_validation.saved_fold]
        targets = split_as(prepared.targets, saved, settings.folds, settings.seed)
        if data_fingerprint(targets) == result.data.fingerprint:
            break
    return replace(prepared, targets=targets)


def _check_other_model(loaded: Pretrained, result: Result, allow_other: bool | None) -> None:
    record = result.model
    problem = f"{loaded.name} is not the model that this run probed ({record.name})"
    is_alike = (loaded.sites.depth, max(loaded.sites.widths)) == (record.depth, record.width)
    if allow_other and is_alike:
        log.warning("%s, so the probe's test scores and threshold may not hold for it.", problem)
        return
    differing = (
        f"weights, config or {'processor' if loaded.medium else 'tokenizer'}"
        if is_alike
        else "depth or width"
    )
    hint = " If it is meant, like a fine-tuned copy, add `--allow-other-model`."
    raise LayerprobeError(
        f"{problem}: its {differing} differ. Give the original with `--model`, or sweep again."
        + (hint if allow_other is False and is_alike else "")
    )


def _behaves_alike(loaded: Pretrained, result: Result) -> bool:
    record = result.model
    if result.data.conversations and loaded.record().chat_template != record.chat_template:
        return False
    distance = np.linalg.norm(np.subtract(loaded.signature, record.signature))
    return bool(distance <= _SIGNATURE_TOLERANCE.get(loaded.dtype, 0.2) * np.linalg.norm(record.signature))


def _read_settings(settings: SweepSettings, data: Any) -> ReadSettings:
    """A dev or test file that is gone is looked for beside the data."""
    options = settings.part(ReadSettings).model_dump()
    for split in ("dev", "test"):
        if options[split] and isinstance(data, str | Path) and not Path(options[split]).exists():
            beside = Path(data).parent / Path(options[split]).name
            options[split] = str(beside) if beside.exists() else options[split]
    return ReadSettings.of(options)
