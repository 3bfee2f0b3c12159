"""The first steps of a sweep on their own, for data that need have no labels."""

from typing import Any, Unpack

from layerprobe.data.corpus import Corpus
from layerprobe.data.rows.selection import build_rows
from layerprobe.errors import LayerprobeError
from layerprobe.inputs.preparation import at_each_position, read_for
from layerprobe.inputs.saved_run import announce_inputs
from layerprobe.network.loading.sources import encode_inputs, load_network
from layerprobe.network.network import Network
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
from layerprobe.states.states import States


@entry_point(AlignSettings)
def align(
    model: ModelSource, data: Any, *, show: int = 5, limit: int | None = None, **options: Unpack[AlignOptions]
) -> Alignment:
    """Some words beside their pieces, and counts of the split, shared, unknown and vanished ones.

    Args:
        model: A Hugging Face name, a folder, or a loaded (model, tokenizer) pair.
        data: Anything that `read` takes.
    """
    settings = AlignSettings.of_call(options, show=show, limit=limit)
    corpus = read_for(model, data, settings)
    if corpus.medium:
        raise LayerprobeError(f"align shows how words meet tokens, and {corpus.name} holds {corpus.medium}s.")
    return _encoded(model, corpus, settings, settings.show)[1].summary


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

    Args:
        model: A Hugging Face name, a folder, or a loaded (model, tokenizer) pair.
        data: Anything that `read` takes.
    """
    settings = StatesSettings.of_call(options, layers=layers, site=site, limit=limit, device=device)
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


def _encoded(model: Any, corpus: Corpus, settings: ExtractSettings, samples: int) -> tuple[Network, Encoding]:
    announce_inputs(corpus, may_skip=True)
    choices, loading = settings.part(TargetSettings), settings.part(LoadSettings)
    if settings.unit == "position" and corpus.medium:  # only the model knows how many there are
        loaded = load_network(model, corpus.medium, loading)
        rows = build_rows(at_each_position(corpus, loaded), choices)
    else:
        rows = build_rows(corpus, choices)
        loaded = load_network(model, corpus.medium, loading)
    encoding = encode_inputs(loaded, rows.passages, rows.unit, settings, samples=samples)
    encoding.warn()
    return loaded, encoding
