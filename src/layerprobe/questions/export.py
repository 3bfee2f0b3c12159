"""Writing one part of a run as a file that stands alone."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from layerprobe.edits.saved import Direction
from layerprobe.errors import LayerprobeError, listing, marked
from layerprobe.folders import check_new_file, output_file, user_path
from layerprobe.progress import log
from layerprobe.results.interventions import Steering
from layerprobe.results.provenance import ModelRecord
from layerprobe.results.record import Moment
from layerprobe.run.run import Run, load
from layerprobe.settings.base import ModelSource, NameLike, PathArgument
from layerprobe.settings.describing import entry_point

_ARCHITECTURE = "controlvector"
_FIRST_LAYER = 2


@entry_point()
def export(
    run: Run | PathArgument,
    out: PathArgument,
    *,
    layer: int | str | None = None,
    head: int | None = None,
    offset: int = 0,
    alarm_on: NameLike | None = None,
    false_alarms: float | None = None,
    warm_up: int | None = None,
    at: Moment | None = None,
    min_recall: float | None = None,
    model: ModelSource | None = None,
    data: Any = None,
    source: NameLike | None = None,
    target: NameLike | None = None,
    direction: str | None = None,
    id: str | None = None,
    dose: float | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a probe to a .safetensors file, or a steering direction to a .gguf file for llama.cpp.

    Args:
        run: A run, or its folder.
        out: The file to write. Its ending says what goes into it.
        layer, head, offset: The site, as in `Run.probe`.
        alarm_on, false_alarms, warm_up, at, min_recall: A probe's alarm, as in `Probe.calibrate`.
        model, data: The run's own, which setting the alarm needs, where it cannot load them again by name.
        source, target, direction, id: The steering, where the run has several. `direction` is
            "mean_difference", the default, or "probe".
        dose: What the direction is multiplied by: 1 by default.
        overwrite: Replace a file that is already there.
    """
    path = user_path(out)
    of_probes = {"head": head, "offset": offset or None, "model": model, "data": data}
    of_alarm: dict[str, Any] = {
        "false_alarms": false_alarms,
        "warm_up": warm_up,
        "at": at,
        "min_recall": min_recall,
    }
    of_probes |= {"alarm_on": alarm_on, **of_alarm}
    choice = {"source": source, "target": target, "direction": direction, "id": id}
    unused = {".safetensors": {**choice, "dose": dose}, ".gguf": of_probes}.get(path.suffix.lower())
    if unused is None:
        raise LayerprobeError(
            f"{path.name} says nothing of what to write. End it in .safetensors for a probe, or in .gguf for a "
            "steering direction."
        )
    if given := [marked(name) for name, value in unused.items() if value is not None]:
        raise LayerprobeError(f"A {path.suffix} file has no use for {listing(given)}. Leave that out.")
    check_new_file(path, overwrite)
    opened = run if isinstance(run, Run) else load(run)
    opened.result.require_probes()
    if path.suffix.lower() == ".gguf":
        _export_direction(opened, path, layer, choice, 1.0 if dose is None else dose)
        return path
    probe = opened.probe(layer, head=head, offset=offset, model=model, data=data)
    if any(value is not None for value in (alarm_on, *of_alarm.values())):
        probe.calibrate(on=alarm_on, **of_alarm)
    return probe.save(path)


def _export_direction(
    run: Run, path: Path, layer: int | str | None, choice: dict[str, Any], dose: float
) -> None:
    entry = _chosen_steering(run, None if layer is None else run.result.at(layer).layer, choice)
    directions = [run.direction(own, id=entry.id) for own in entry.layers]
    _write_control_vector(path, directions, run.result.model, dose)
    if entry.positions != "all":
        log.warning(
            "llama.cpp adds the vector at every token, and its effect was measured with positions %r. "
            "Steer with all positions to see what to expect.",
            entry.positions,
        )


def _chosen_steering(run: Run, layer: int | None, choice: dict[str, Any]) -> Steering:
    entries = run.result.steering
    if not entries:
        raise LayerprobeError("This run has no steering direction to export. Run steer first.")
    wanted = {name: str(value) for name, value in choice.items() if value is not None}
    if "id" not in wanted:
        wanted.setdefault("direction", "mean_difference")
    matching = [
        entry
        for entry in entries
        if layer in (None, *entry.layers)
        and all(getattr(entry, name) == value for name, value in wanted.items())
    ]
    if len(matching) != 1:
        problem = "Several of this run's directions fit" if matching else "None of this run's directions fits"
        raise LayerprobeError(
            f"{problem}. Choose with `--id`: {listing(entry.id for entry in matching or entries)}."
        )
    return matching[0]


def _write_control_vector(
    path: Path, directions: Sequence[Direction], model: ModelRecord, dose: float
) -> None:
    """llama.cpp adds the tensor `direction.N` to the output of block N, counted from 0, which is our layer N + 1.

    It has no tensor for block 0, and adds the last block's before the final norm, where our last layer lies after it.
    """
    if not math.isfinite(dose):
        raise LayerprobeError(f"`--dose` must be a finite number, not {dose}.")
    for direction in directions:
        _check_site(direction, model)
    try:
        import gguf
    except ImportError:
        raise LayerprobeError(
            "Writing a .gguf file needs the gguf package: install layerprobe[gguf]."
        ) from None
    with output_file(path) as scratch:
        writer = gguf.GGUFWriter(scratch, _ARCHITECTURE)
        writer.add_string(f"{_ARCHITECTURE}.model_hint", model.architecture or "unknown")
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(directions))
        for direction in directions:
            writer.add_tensor(f"direction.{direction.layer - 1}", (dose * direction.vector).float().numpy())
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _check_site(direction: Direction, model: ModelRecord) -> None:
    site, last = direction.site, (model.depth or 0) - 1
    if not model.causal:
        raise LayerprobeError(f"A control vector steers a model that generates, and {model.name} does not.")
    if site.component != "residual":
        raise LayerprobeError(
            f"llama.cpp adds a control vector to a block's output, and this direction is for {site.label}. "
            "Sweep and steer with --site residual."
        )
    if not _FIRST_LAYER <= site.layer <= last:
        raise LayerprobeError(
            f"llama.cpp has no place for a control vector at {site.label}: it can steer only from layer "
            f"{_FIRST_LAYER} to the one before the last, here {last}. Steer with other `--layers`."
        )
