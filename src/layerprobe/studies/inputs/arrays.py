"""States that come as arrays: which site each one is, and whether it can be probed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from layerprobe.activations.states import States
from layerprobe.errors import LayerprobeError, listing
from layerprobe.probes.design import ArrayFeatures, Features, read_in_parts
from layerprobe.probes.scaling import LARGEST_NUMBER, is_rounding_noise, moments
from layerprobe.site import Site


def array_sites(states: Any, order: Sequence[str] = ()) -> dict[Site, Any]:
    """Each array's site, with its key in `states`.

    Numbers and keys like `layer_3.head_5` say where they stand. Other names are only counted, in the order
    that they come or in the user's `order`.
    """
    if not isinstance(states, Mapping) or not states:
        raise LayerprobeError("The states must be a mapping from each layer to an array of rows x width.")
    by_name = {str(key): key for key in states}
    if order:
        if sorted(order) != sorted(by_name):
            raise LayerprobeError(f"--order must name each array once. The states have {listing(by_name)}.")
        return {Site(number, name=name): by_name[name] for number, name in enumerate(order)}
    placed = {site: key for key in states if (site := Site.from_key(key)) is not None}
    if len(placed) == len(states):
        return dict(sorted(placed.items()))
    return {Site(number, name=str(key)): key for number, key in enumerate(states)}


def checked_features(states: Any, key: Any, rows: int) -> Features:
    features: Features
    if isinstance(states, States):
        site = dict(zip(states, states.sites, strict=True))[key]
        features = states.features(site, states.span_rows[states.kept][:, None])
    else:
        features = ArrayFeatures(_matrix(states[key], key))
    if features.shape[0] != rows:
        hint = " Select the labels with states.kept." if isinstance(states, States) else ""
        raise LayerprobeError(
            f"Layer {key} has {features.shape[0]:,} rows, and there are {rows:,} labels.{hint}"
        )
    done = 0
    for part in read_in_parts(features, np.arange(rows)):
        largest = part.abs().amax(1).double()
        if len(bad := (~(largest <= LARGEST_NUMBER)).nonzero()):
            row = int(bad[0])
            fault = (
                "states beyond 1e150" if largest[row].isfinite() else "non-finite states (NaN or infinity)"
            )
            raise LayerprobeError(f"Layer {key} has {fault} in row {done + row}.")
        done += len(part)
    return features


def precision_warnings(features: Features, key: Any) -> list[str]:
    """Most of an array may vary so little beside its offset that its type cannot hold the differences."""
    some_rows = np.linspace(0, features.shape[0] - 1, min(features.shape[0], 256)).astype(int)
    mean, deviation, precision = moments([features[some_rows]])
    if (is_rounding_noise(mean, deviation, precision) & (deviation > 0)).float().mean() <= 0.5:
        return []
    return [
        f"Most features of layer {key} vary by no more than the rounding of their values, and count as constant. "
        "If they are meant to differ, subtract their offset, or give them as float64."
    ]


def _matrix(given: Any, key: Any) -> Any:
    array = given if isinstance(given, torch.Tensor) else np.asarray(given)
    is_numeric = isinstance(array, torch.Tensor) or array.dtype.kind in "fiub"
    if array.ndim != 2 or not array.shape[1] or not is_numeric:
        raise LayerprobeError(
            f"Layer {key} must be numbers of shape rows x width, not {array.dtype} {tuple(array.shape)}. "
            "Pool or flatten it first."
        )
    return array
