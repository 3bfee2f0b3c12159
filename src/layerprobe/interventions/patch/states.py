"""Each side's unedited state at the last token of each of its regions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from layerprobe.devices import free_memory
from layerprobe.errors import LayerprobeError
from layerprobe.interventions.patch.passes import Engine
from layerprobe.interventions.patch.questions import EncodedPairs
from layerprobe.models.runner import plain_runner
from layerprobe.progress import progress
from layerprobe.site import Site


def region_states(engine: Engine, pairs: EncodedPairs, sites: Sequence[Site]) -> dict[Site, Tensor]:
    """Float32 [sides, regions, heads, width] on the CPU. A site without heads counts as one head.

    Where a pair has nothing to exchange, its two sides get exactly the same state.
    """
    model = engine.model
    _require_room(4 * pairs.ends.size * sum(map(model.width, sites)))
    states = {site: torch.empty(*pairs.ends.shape, model.width(site)) for site in sites}
    with progress("Reading the pairs", len(pairs.texts)) as advance:
        for batch, captured in plain_runner(model, engine.batch_tokens).states(pairs.texts, sites):
            places = np.stack(
                [at[pairs.ends[side]] for side, at in zip(batch.members, batch.places, strict=True)]
            )
            for site in sites:
                states[site][batch.members] = captured[site][places].float().cpu()
            advance(len(batch.members))
    same = torch.from_numpy(~pairs.differing)
    for found in states.values():
        require_finite(found, engine)
        found[1::2][same] = found[0::2][same]
    return {
        site: found.unflatten(-1, (len(model.sites.sites_at(site.layer, site.component)), -1))
        for site, found in states.items()
    }


def require_finite(values: Tensor, engine: Engine) -> None:
    if not values.isfinite().all():
        model = engine.model
        remedy = "Check its weights." if model.dtype == "float32" else "Try `--dtype float32`."
        raise LayerprobeError(f"{model.name} gives non-finite values on these pairs. {remedy}")


def _require_room(needed: int) -> None:
    if needed > free_memory(torch.device("cpu")) / 2:
        raise LayerprobeError(
            f"The states of these pairs would take {needed / 1e9:.1f} GB, over half of the free memory. "
            "Ask for less with `--limit`, `--layers` or `--positions`."
        )
