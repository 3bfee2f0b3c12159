"""The first steps of a sweep on their own, for data that need have no labels."""

from typing import Any, Unpack

from layerprobe.data.corpus import Corpus
from layerprobe.data.rows.selection import build_rows
from layerprobe.errors import LayerprobeError
from layerprobe.inputs.preparation import read_for
from layerprobe.network.loading.sources import encode_inputs, load_network
from layerprobe.network.pretrained import Pretrained
from layerprobe.network.text.alignment import Encoding
from layerprobe.progress import log
from layerprobe.results.provenance import Alignment
from layerprobe.settings.base import IntegersLike, ModelSource
from layerprobe.settings.data import TargetSettings
from layerprobe.settings.describing import entry_point
from layerprobe.settings.keywords import AlignOptions, ExtractOptions
from layerprobe.settings.model import LoadSettings
from layerprobe.settings.sweep import AlignSettings, ExtractSettings, StatesSettings
from layerprobe.states.extraction import Extraction, run_extractions
from layerprobe.states.stored import States


@entry_point(AlignSettings)
def align(
    model: ModelSource, data: Any, *, show: int = 5, limit: int | None = None, **options: Unpack[AlignOptions]
) -> Alignment:
    """Some words beside their pieces, and counts of the split, shared, unknown and vanished ones."""
    from layerprobe.questions.inspect import _alignment

    return _alignment(model, data, AlignSettings.of_call(options, show=show, limit=limit))


@entry_point(StatesSettings)
def extract(
    model: ModelSource,
    data: Any,
    *,
    layers: IntegersLike | None = None,
    site: str = "residual",
    limit: int | None = None,
    device: str = "auto",
    **options: Unpack[ExtractOptions],
) -> States:
    """Hidden states: `states[layer]` has a row for each word, or for each text where there are no words.

    The parts of a block go by their key, as in `states["layer_3.head_5"]` or `states["layer_3.neurons"]`.
    """
    from layerprobe.questions.inspect import _states

    settings = StatesSettings.of_call(options, layers=layers, site=site, limit=limit, device=device)
    return _states(model, data, settings)


def _alignment(model: Any, data: Any, settings: AlignSettings) -> Alignment:
    corpus = read_for(model, data, settings)
    if corpus.medium:
        raise LayerprobeError(f"align shows how words meet tokens, and {corpus.name} holds {corpus.medium}s.")
    return _encoded(model, corpus, settings, settings.show)[1].summary


def _states(model: Any, data: Any, settings: StatesSettings) -> States:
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
    rows = build_rows(corpus, settings.part(TargetSettings))
    loaded = load_network(model, corpus.medium, settings.part(LoadSettings))
    encoding = encode_inputs(loaded, rows.passages, rows.unit, settings, samples=samples)
    encoding.warn()
    return loaded, encoding
