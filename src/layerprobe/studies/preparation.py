"""The quick steps before any slow one: read, choose rows, load, align. Most mistakes are caught here."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from layerprobe.activations.states import States, StoredFeatures
from layerprobe.data.corpus import Corpus
from layerprobe.data.reading import read
from layerprobe.data.selection import build_targets, check_targets
from layerprobe.data.targets import Targets
from layerprobe.errors import LayerprobeError
from layerprobe.models.alignment import Encoding, encode
from layerprobe.models.kernels import with_fast_activations
from layerprobe.models.loading import HeadWanted, load_model
from layerprobe.models.model import Model
from layerprobe.progress import log
from layerprobe.results.result import Result
from layerprobe.settings.data import ReadSettings, TargetSettings
from layerprobe.settings.model import LoadSettings, ModelSettings
from layerprobe.settings.reuse import ReopenSettings
from layerprobe.settings.sweep import ExtractSettings, SweepSettings
from layerprobe.studies.records import data_fingerprint

TOO_LONG = "in a text longer than the model allows"
VANISHED = "no token: the tokenizer removes its characters"


@dataclass(frozen=True, repr=False)
class Prepared:
    corpus: Corpus
    targets: Targets
    model: Model
    encoding: Encoding

    def features(self, states: States, layer: int) -> StoredFeatures:
        rows = states.span_rows[self.targets.spans]
        return StoredFeatures(states.shards, layer, rows, compare=self.targets.unit == "text_pair")


def prepare(model: Any, data: Any, settings: ExtractSettings) -> Prepared:
    corpus = read(data, settings)
    targets = build_targets(corpus, settings.part(TargetSettings))
    loaded = load_model(model, settings.part(LoadSettings))
    loaded.choose_layers(settings.layers)
    prepared = align_targets(corpus, targets, loaded, settings)
    if len(prepared.targets) < len(targets):
        check_targets(prepared.targets)
    return prepared


def align_targets(corpus: Corpus, targets: Targets, model: Model, settings: ExtractSettings) -> Prepared:
    """Rows without pieces are left out together with their labels, and counted."""
    encoding = encode(model, targets.passages, targets.unit, settings.part(ModelSettings))
    pieces = encoding.piece_counts
    targets = targets.without(encoding.cut[targets.spans].any(1), TOO_LONG)
    targets = targets.without((pieces[targets.spans] == 0).any(1), VANISHED)
    if not len(targets):
        raise LayerprobeError(f"No row of {corpus.name} is left: {dropped_text(targets)}.")
    if "pieces" in settings.by:
        counts = pieces[targets.spans].sum(1)
        lows = np.where(counts < 5, counts, 2 ** np.floor(np.log2(np.maximum(counts - 1, 1))) + 1).astype(int)
        names = np.array([str(low) if low < 5 else f"{low}-{2 * low - 2}" for low in lows], dtype=object)
        targets = replace(targets, breakdowns={**targets.breakdowns, "pieces": names})
    return Prepared(corpus, targets, model, encoding)


def announce(targets: Targets) -> None:
    """Say what was chosen, while there is still time to stop."""
    for note in targets.notes:
        log.info("%s", note)
    sizes = ", ".join(f"{len(targets.rows_of(split)):,} {split}" for split in ("train", "dev", "test"))
    log.info("Rows: %s. %s", sizes, targets.split_text)
    if targets.dropped:
        log.info("Left out: %s.", dropped_text(targets))
    for warning in targets.warnings:
        log.warning("%s", warning)


def dropped_text(targets: Targets) -> str:
    return "; ".join(f"{count:,} ({reason})" for reason, count in targets.dropped.items())


def settings_of(result: Result, now: ReopenSettings) -> SweepSettings:
    """The options that a sweep ran with.

    The device is chosen afresh. So is trust in remote code: a results file may be someone else's.
    """
    if result.method.study != "sweep":
        raise LayerprobeError("This run holds structural probes. This command needs a run made by sweep.")
    return SweepSettings.of(result.method.settings | now.model_dump(include=set(ReopenSettings.model_fields)))


def require_editable(result: Result) -> None:
    if result.method.study == "sweep" and result.method.unit in ("pair", "text_pair"):
        raise LayerprobeError(
            "This run probes pairs, whose label belongs to no single token. Erasing and steering need a run "
            "on words, spans or sentences."
        )


def model_of(result: Result, model: Any, settings: SweepSettings, *, with_head: HeadWanted = False) -> Model:
    """The run's model again, or the one given in its place; refused unless it is the same model."""
    record = result.model
    if record.fingerprint is None:
        raise LayerprobeError("This run was made from arrays, so it has no model to run on text.")
    if model is None and not record.reloadable:
        raise LayerprobeError(
            f"This run was made with a loaded model ({record.name}). Give it again with --model, "
            "or model=(model, tokenizer) in Python."
        )
    if model is None or model == record.name:
        origin = {"revision": record.revision or settings.revision, "device_map": settings.device_map}
    else:
        origin = {}
    options = settings.model_dump(include=set(ReopenSettings.model_fields)) | origin | {"dtype": record.dtype}
    loaded = load_model(
        record.name if model is None else model, LoadSettings.of(options), with_head=with_head
    )
    if loaded.fingerprint != record.fingerprint:
        raise LayerprobeError(
            f"{loaded.name} is not the model that this run probed ({record.name}): its weights or vocabulary "
            "differ. Give the original with --model, or sweep again."
        )
    return loaded


def reopen(result: Result, model: Any, data: Any, now: ReopenSettings, *, with_head: HeadWanted) -> Prepared:
    """A run's rows and model again, refused if either has changed."""
    settings = settings_of(result, now)
    loaded = model_of(result, model, settings, with_head=with_head)
    if data is None and result.data.source is None:
        raise LayerprobeError("This run's data came as Python objects. Give it again with data=.")
    try:
        source = result.data.source if data is None else data
        corpus = source if isinstance(source, Corpus) else read(source, settings.part(ReadSettings))
        prepared = align_targets(
            corpus, build_targets(corpus, settings.part(TargetSettings)), loaded, settings
        )
    except LayerprobeError as error:
        raise LayerprobeError(
            f"Cannot read this run's data again (if it moved, give --data): {error}"
        ) from error
    if data_fingerprint(prepared.targets) != result.data.fingerprint:
        raise LayerprobeError(
            f"{corpus.name} has changed since this run was made: its texts, labels or split differ. "
            "Give the original with --data, or sweep again."
        )
    return replace(prepared, model=with_fast_activations(loaded))
