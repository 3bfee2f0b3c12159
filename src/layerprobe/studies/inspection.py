"""The first steps of a sweep on their own, for data that need have no labels."""

from typing import Any

from layerprobe.activations.states import States
from layerprobe.data.corpus import Corpus
from layerprobe.data.targets.selection import unlabelled_passages
from layerprobe.errors import LayerprobeError
from layerprobe.models.alignment import Encoding
from layerprobe.models.backbones import encode_inputs, load_backbone
from layerprobe.models.pretrained import Pretrained
from layerprobe.progress import log
from layerprobe.results.provenance import Alignment
from layerprobe.settings.data import TargetSettings
from layerprobe.settings.model import LoadSettings
from layerprobe.settings.sweep import AlignSettings, ExtractSettings, StatesSettings
from layerprobe.studies.inputs.extraction import Extraction, run_extractions
from layerprobe.studies.inputs.preparation import read_for


def align(model: Any, data: Any, settings: AlignSettings) -> Alignment:
    corpus = read_for(model, data, settings)
    if corpus.medium:
        raise LayerprobeError(f"align shows how words meet tokens, and {corpus.name} holds {corpus.medium}s.")
    return _encoded(model, corpus, settings, settings.show)[1].summary


def extract(model: Any, data: Any, settings: StatesSettings) -> States:
    corpus = read_for(model, data, settings)
    loaded, encoding = _encoded(model, corpus, settings, 0)
    sites, summary = loaded.choose_sites(settings.layers, settings.site), encoding.summary
    if summary.vanished + summary.cut == summary.words:
        raise LayerprobeError(f"Nothing in {corpus.name} has a token that {loaded.name} can read.")
    if summary.vanished or summary.cut:
        log.warning(
            "%d words or texts have no row: %d have no token, and %d lie beyond the model's length. "
            "Keep your labels in step with `kept` in Python, or the file's skipped_rows.",
            *(summary.vanished + summary.cut, summary.vanished, summary.cut),
        )
    return run_extractions([Extraction(loaded, encoding, sites, settings, corpus.name)])[0]


def _encoded(
    model: Any, corpus: Corpus, settings: ExtractSettings, samples: int
) -> tuple[Pretrained, Encoding]:
    for note in corpus.notes:
        log.info("%s", note)
    for warning in (*corpus.warnings, *(f"Left out: {n:,} ({why})." for why, n in corpus.dropped.items())):
        log.warning("%s", warning)
    unit, passages = unlabelled_passages(corpus, settings.part(TargetSettings))
    loaded = load_backbone(model, corpus.medium, settings.part(LoadSettings))
    encoding = encode_inputs(loaded, passages, unit, settings, samples=samples)
    encoding.warn()
    return loaded, encoding
