"""The quick steps before any slow one: read, choose rows, load, align. Most mistakes are caught here."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from layerprobe.activations.states import States, StoredFeatures
from layerprobe.data.corpus import Corpus
from layerprobe.data.reading import read
from layerprobe.data.targets.selection import build_targets, check_targets
from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError
from layerprobe.models.alignment import Encoding, encode
from layerprobe.models.loading import load_model
from layerprobe.models.model import Model
from layerprobe.progress import log
from layerprobe.settings.data import TargetSettings
from layerprobe.settings.model import LoadSettings, ModelSettings
from layerprobe.settings.sweep import ExtractSettings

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
    log.info("Rows: %s. %s", sizes, targets.split_text if len(targets.rows_of("train")) else "")
    if targets.dropped:
        log.info("Left out: %s.", dropped_text(targets))
    for warning in targets.warnings:
        log.warning("%s", warning)


def dropped_text(targets: Targets) -> str:
    return "; ".join(f"{count:,} ({reason})" for reason, count in targets.dropped.items())
