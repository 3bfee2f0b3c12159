"""Where an erasure or a steering keeps its files. Each is named by its entry, so none replaces another's."""

from collections.abc import Mapping, Sequence

from layerprobe.errors import LayerprobeError, listing
from layerprobe.results.interventions import Erasure, Steering
from layerprobe.results.result import Outcome
from layerprobe.site import Site

_USUAL_ERASER = {"scrub": False, "method": "leace"}  # for a request that leaves these open, if the run has it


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
    fitting = [
        (entry, site)
        for entry in entries
        if all(getattr(entry, name) == value for name, value in wanted.items())
        for site in entry.places
        if layer in (None, site.layer, site.key) and head in (None, site.index)
    ]
    asked = _request(layer, head, wanted)
    if not fitting:
        command = "erase" if noun == "eraser" else "steer"
        hint = f"It has {listing(e.id for e in entries)}." if entries else f"Run {command} first."
        raise LayerprobeError(f"This run has no {noun}{asked}. {hint}")
    if layer is None:  # the verdict's, if the run has one there
        best = result.verdict
        fitting = [(e, site) for e, site in fitting if site.layer == best.layer] or fitting
        fitting = [(e, s) for e, s in fitting if (s.layer, s.index) == (best.layer, best.index)] or fitting
    if noun == "eraser" and len({site for _, site in fitting}) == 1:
        for name, usual in _USUAL_ERASER.items():
            fitting = [(entry, site) for entry, site in fitting if getattr(entry, name) == usual] or fitting
    found = {outcome.files[edit_path(entry, site)] for entry, site in fitting}
    if len(found) > 1:
        raise LayerprobeError(f"This run has several {noun}s{asked}. Choose with {_choice(fitting)}.")
    return found.pop()


def _request(layer: int | str | None, head: int | None, wanted: Mapping[str, object]) -> str:
    place = [f"layer {layer}" if isinstance(layer, int) else layer, None if head is None else f"head {head}"]
    parts = {
        "at": ", ".join(filter(None, place)),
        "with": listing(f"{name} {value!r}" for name, value in wanted.items()) if wanted else "",
    }
    return "".join(f" {word} {text}" for word, text in parts.items() if text)


def _choice(fitting: Sequence[tuple[Erasure | Steering, Site]]) -> str:
    """The keyword that tells them apart, with its values."""
    layers = sorted({site.layer for _, site in fitting})
    heads = sorted({site.index for _, site in fitting if site.index is not None})
    if len(layers) > 1:
        return f"layer=: {listing(layers)}"
    return f"head=: {listing(heads)}" if len(heads) > 1 else f"id=: {listing(e.id for e, _ in fitting)}"
