"""The first steps of a sweep on their own, for data that need have no labels."""

from typing import Any

from layerprobe.activations.states import States
from layerprobe.data.reading import read
from layerprobe.data.targets.selection import unlabelled_passages
from layerprobe.errors import LayerprobeError
from layerprobe.models.alignment import Encoding, encode
from layerprobe.models.loading import load_model
from layerprobe.models.model import Model
from layerprobe.progress import log
from layerprobe.results.provenance import Alignment
from layerprobe.settings.data import TargetSettings
from layerprobe.settings.model import LoadSettings
from layerprobe.settings.sweep import AlignSettings, ExtractSettings, StatesSettings
from layerprobe.studies.inputs.extraction import Extraction, run_extractions


def align(model: Any, data: Any, settings: AlignSettings) -> Alignment:
    return _encoded(model, data, settings, settings.show)[1].summary


def extract(model: Any, data: Any, settings: StatesSettings) -> States:
    loaded, encoding, name = _encoded(model, data, settings, 0)
    sites, summary = loaded.choose_sites(settings.layers, settings.site), encoding.summary
    if summary.vanished + summary.cut == summary.words:
        raise LayerprobeError(f"Nothing in {name} has a token that {loaded.name} can read.")
    if summary.vanished or summary.cut:
        log.warning(
            "%d words or texts have no row: %d have no token, and %d lie beyond the model's length. "
            "Keep your labels in step with `kept` in Python, or the file's skipped_rows.",
            *(summary.vanished + summary.cut, summary.vanished, summary.cut),
        )
    return run_extractions([Extraction(loaded, encoding, sites, settings, name)])[0]


def _encoded(model: Any, data: Any, settings: ExtractSettings, samples: int) -> tuple[Model, Encoding, str]:
    corpus = read(data, settings)
    for note in corpus.notes:
        log.info("%s", note)
    for warning in (*corpus.warnings, *(f"Left out: {n:,} ({why})." for why, n in corpus.dropped.items())):
        log.warning("%s", warning)
    unit, passages = unlabelled_passages(corpus, settings.part(TargetSettings))
    loaded = load_model(model, settings.part(LoadSettings))
    return loaded, encode(loaded, passages, unit, settings, samples=samples), corpus.name
