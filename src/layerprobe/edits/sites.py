"""Which sites a command edits, given its options and what the run probed."""

from collections.abc import Sequence

from layerprobe.errors import LayerprobeError
from layerprobe.network.network import Network
from layerprobe.progress import log
from layerprobe.results.layers import LayerResult
from layerprobe.results.result import Result
from layerprobe.seeds import stable_hash
from layerprobe.settings.reuse import InterventionSettings
from layerprobe.site import Site

Sites = tuple[Site, ...]

_BEST_HEADS = 4
_LONGEST_NAME = 8


def require_unmasked(result: Result) -> None:
    if result.method.settings.get("mask"):
        raise LayerprobeError(
            "This run read a mask in place of each word, and an edit works on the words themselves. "
            "Sweep without --mask to erase or steer."
        )


def site_option(result: Result, settings: InterventionSettings) -> str:
    """The value of --site: the one given, the one that naming heads implies, or the run's."""
    if settings.heads or settings.head:
        return "heads"
    return settings.site or ("heads" if result.verdict.site == "head" else result.verdict.site)


def probed_layers(result: Result, site: str) -> list[int]:
    """The run's layers that have this site, the best on dev first. Layer 0 has no parts."""
    layers = dict.fromkeys(entry.layer for entry in _best_first(result))
    if usable := [layer for layer in layers if layer or site == "residual"]:
        return usable
    raise LayerprobeError(f"This run probed only layer 0, which has no {site}. Give `--layers`.")


def chosen_sites(
    model: Network, result: Result, settings: InterventionSettings, layers: Sequence[int] | None
) -> Sites:
    """The sites at `layers`, from the input upward; by default at the run's. Of heads, only the best few."""
    site = site_option(result, settings)
    if settings.head:
        return _named_heads(model, settings.head)
    available = tuple(model.choose_sites(layers or sorted(probed_layers(result, site)), site))
    if site != "heads":
        return available
    ranked = [head for head in probed_heads(result) if head in available]
    if not ranked:
        raise LayerprobeError(
            "This run has probed no heads there, so none is known to be best. Name them, like `--head 5.3`, "
            "or sweep with --site heads."
        )
    if settings.heads and settings.heads > len(ranked):
        raise LayerprobeError(
            f"`--heads` asks for {settings.heads} heads, and there are {len(ranked)} to choose from."
        )
    count = settings.heads or _BEST_HEADS
    _warn_of_a_tie(result, ranked[:count], ranked[count:])
    return tuple(sorted(ranked[:count]))


def probed_heads(result: Result) -> list[Site]:
    """The best on dev first."""
    return [entry.place for entry in _best_first(result) if entry.site == "head"]


def site_groups(sites: Sites, *, together: bool) -> list[Sites]:
    """The sites that each intervention changes at once."""
    return [sites] if together else [(site,) for site in sites]


def group_name(sites: Sites) -> str:
    """For an id, which also names files and so must stay short: `3`, `2_3-mlp`, `5.3_6.0-heads`."""
    names = [str(site.layer) if site.index is None else f"{site.layer}.{site.index}" for site in sites]
    name = "_".join(names)
    if len(names) > _LONGEST_NAME:
        name = f"{names[0]}_to_{names[-1]}_{stable_hash(name) % 16**6:06x}"
    component = sites[0].component
    return name + {"residual": "", "head": "-heads"}.get(component, f"-{component}")


def _warn_of_a_tie(result: Result, chosen: Sequence[Site], others: Sequence[Site]) -> None:
    on_dev = {entry.place: entry.dev_score for entry in result.layers}
    if tied := sum(on_dev[head] == on_dev[chosen[-1]] for head in others):
        log.warning(
            "Heads that score as well on dev as the last one chosen were left out (%d of them), so the choice "
            "is partly arbitrary. Name the heads with `--head`, or ask for more with `--heads`.",
            tied,
        )


def _named_heads(model: Network, named: Sequence[tuple[int, int]]) -> Sites:
    heads = tuple(Site(layer, "head", index) for layer, index in named)
    for head in heads:
        model.layout.check(head)
    return heads


def _best_first(result: Result) -> list[LayerResult]:
    """Those read at the word itself, where edits land. The verdict's site leads, as it was chosen on dev too."""
    own = [entry for entry in result.layers if not entry.offset]
    return sorted(own, key=lambda entry: (entry.place != result.verdict.place, -entry.dev_score))
