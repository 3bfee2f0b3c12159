"""Where an erasure or a steering keeps its files. Each is named by its entry, so none replaces another's."""

from collections.abc import Mapping, Sequence

from layerprobe.errors import LayerprobeError, listing
from layerprobe.results.interventions import Erasure, Steering
from layerprobe.results.outcome import Outcome
from layerprobe.site import Site


def edit_path(entry: Erasure | Steering, site: Site) -> str:
    """The eraser or direction that the entry applied at one of its sites."""
    folder = "erasers" if isinstance(entry, Erasure) else "directions"
    place = f"-at{site.layer}" + ("" if site.index is None else f".{site.index}")
    return f"{folder}/{entry.id}{place if len(entry.places) > 1 else ''}.safetensors"


def generations_path(entry: Steering) -> str:
    return f"generations/{entry.id}.jsonl"


def paths_of(entry: Erasure | Steering) -> list[str]:
    """Every file that the entry may have."""
    edits = [edit_path(entry, site) for site in entry.places]
    return edits if isinstance(entry, Erasure) else [*edits, generations_path(entry)]


def saved_edit(
    outcome: Outcome, noun: str, layer: int | str | None, head: int | None, wanted: Mapping[str, object]
) -> bytes:
    """The one "eraser" or "direction" that fits. Where several differ, any default could be the wrong one.

    `layer` is a number or a site's key, and `wanted` gives values of the entry's fields.
    """
    result = outcome.result
    entries: Sequence[Erasure | Steering] = result.erasure if noun == "eraser" else result.steering
    matching = [e for e in entries if all(getattr(e, name) == value for name, value in wanted.items())]
    if layer is None and "id" in wanted and matching and len(matching[0].places) == 1:
        layer = matching[0].places[0].key
    elif layer is None:
        layer, head = result.verdict.layer, result.verdict.index if head is None else head
    found = {
        (entry.id, site): outcome.files[edit_path(entry, site)]
        for entry in matching
        for site in entry.places
        if layer in (site.layer, site.key) and head in (None, site.index)
    }
    place = (f"layer {layer}" if isinstance(layer, int) else layer) + (
        "" if head is None else f", head {head}"
    )
    asked = f"at {place} with {listing(f'{name} {value!r}' for name, value in wanted.items())}"
    if not found:
        command = "erase" if noun == "eraser" else "steer"
        hint = f"It has {listing(e.id for e in entries)}." if entries else f"Run {command} first."
        raise LayerprobeError(f"This run has no {noun} {asked}. {hint}")
    if len(set(found.values())) > 1:
        heads = sorted({site.index for _, site in found if site.index is not None})
        choice = f"head=: {listing(heads)}" if len(heads) > 1 else f"id=: {listing(id for id, _ in found)}"
        raise LayerprobeError(f"This run has several {noun}s {asked}. Choose with {choice}.")
    return next(iter(found.values()))
