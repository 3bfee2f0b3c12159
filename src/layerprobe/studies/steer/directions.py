"""The directions from one class to another, at each layer."""

from torch.nn.functional import normalize

from layerprobe.errors import LayerprobeError
from layerprobe.interventions.edits import Direction
from layerprobe.interventions.samples import Walk, norm_limit
from layerprobe.progress import progress
from layerprobe.results.outcome import Outcome
from layerprobe.settings.reuse import SteerSettings
from layerprobe.studies.inputs.preparation import Prepared
from layerprobe.studies.inputs.saved_run import stored_probe
from layerprobe.studies.sweep.records import probe_path


def find_directions(
    walk: Walk,
    prepared: Prepared,
    outcome: Outcome,
    settings: SteerSettings,
    layers: tuple[int, ...],
    positions: str,
) -> tuple[dict[tuple[int, str], Direction], int]:
    """By layer and kind; and the most outlying tokens that any layer had. `walk` holds both classes' rows."""
    source, target, classes = settings.source, settings.target, outcome.result.data.classes
    directions, outliers = {}, 0
    with progress("Finding directions", len(layers)) as advance:
        for layer in layers:
            states = walk.rise_to(layer)
            limit = norm_limit(states)
            usual = walk.usual(states, limit)
            outliers = max(outliers, int((~usual).sum()))
            rows, pooled = walk.pool(states, usual, prepared.encoding.rule)
            is_target = prepared.targets.labels[rows] == target
            if is_target.all() or not is_target.any():
                lacking = source if is_target.any() else target
                raise LayerprobeError(f"The sample to fit on lacks {lacking!r}. Raise --fit-words.")
            gap = pooled[is_target].mean(0) - pooled[~is_target].mean(0)
            vectors = {"mean_difference": gap}
            if probe_path(layer) in outcome.files and outcome.result.method.probe != "mlp":
                weights = stored_probe(outcome, layer).raw_weights()
                unit = normalize(weights[classes.index(target)] - weights[classes.index(source)], dim=0)
                vectors["probe"] = (gap @ unit) * unit
            for kind, vector in vectors.items():
                directions[layer, kind] = Direction(
                    layer=layer,
                    norm_limit=limit,
                    method=kind,
                    source=source,
                    target=target,
                    vector=vector,
                    positions="prompt" if positions == "turn" else positions,
                )
            advance(1)
    return directions, outliers
