"""The function that patches."""

from typing import Any, Unpack

from layerprobe.run.run import Run
from layerprobe.settings.accepted import IntegersLike, ModelSource, NamesLike
from layerprobe.settings.describing import entry_point
from layerprobe.settings.keywords import PatchOptions
from layerprobe.settings.patch import PatchSettings
from layerprobe.studies.patch import patching


@entry_point(PatchSettings)
def patch(
    model: ModelSource,
    pairs: Any,
    *,
    layers: IntegersLike | None = None,
    site: str = "residual",
    method: NamesLike = ("mean",),
    limit: int | None = None,
    seed: int = 0,
    device: str = "auto",
    **options: Unpack[PatchOptions],
) -> Run:
    """Give each text its counterpart's state, at every layer and region, and measure how the odds move.

    Args:
        model: A causal language model: a Hugging Face name, a folder, or a loaded (model, tokenizer) pair.
        pairs: A file or rows with `base`, `source`, `base_next`, `source_next` and optionally `group`; or a
            SyntaxGym suite. Keywords of those names say which other columns stand for them.
    """
    settings = PatchSettings.of_call(
        options, layers=layers, site=site, method=method, limit=limit, seed=seed, device=device
    )
    return Run(patching.patch(model, pairs, settings))
