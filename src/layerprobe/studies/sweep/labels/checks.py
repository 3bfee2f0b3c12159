"""Refusing options that do not suit the labels, the sites or the machine, before any slow work."""

from collections.abc import Mapping

import numpy as np

from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError, listing
from layerprobe.probes.kind import ProbeKind
from layerprobe.probes.scaling import LARGEST_NUMBER
from layerprobe.settings.sweep import ProbeSettings
from layerprobe.site import Site


def check_labels(targets: Targets, kind: ProbeKind, settings: ProbeSettings) -> None:
    if not targets.is_regression:
        if not kind.predicts_classes:
            raise LayerprobeError(
                f"{targets.label} has classes, which the probe {kind.name} does not predict. Choose a classifier, "
                "or add `--regression` if it is a quantity."
            )
        return
    for_classes = {
        f"`--probe {kind.name}`": not kind.predicts_numbers,
        "`--rank`": settings.rank,
        "`--balance`": settings.balance,
        "`--mdl`": settings.mdl,
        "`--conditional`": settings.conditional,
        "`--capacity`": settings.capacity,
    }
    if asked := [name for name, given in for_classes.items() if given]:
        raise LayerprobeError(
            f"{targets.label} is a number, fitted by ridge regression. Drop {listing(asked)}."
        )
    if (
        np.abs(targets.labels).max() > LARGEST_NUMBER
        or np.ptp(targets.labels, axis=0).min() < 1 / LARGEST_NUMBER
    ):
        raise LayerprobeError(
            f"The values of {targets.label} are too large or too close to be squared: keep their size and spread "
            "between 1e-150 and 1e150. Rescale them, which changes no score."
        )


def check_split(targets: Targets, settings: ProbeSettings) -> None:
    """A few documents are split by sentence. Where each has one label, a probe need only recognise them."""
    if settings.folds or (targets.split_unit, targets.group_unit) != ("sentence", "document"):
        return
    _, firsts, documents = np.unique(targets.groups, return_index=True, return_inverse=True)
    is_parted = (targets.split != targets.split[firsts][documents]).any()
    if is_parted and (targets.labels == targets.labels[firsts][documents]).all():
        count = len(firsts)
        remedy = f"Keep them whole with `--folds {min(count, 5)}`" if count >= 3 else "Add more documents"
        raise LayerprobeError(
            f"Each of the {count:,} documents has one value of {targets.label}, and they cannot be kept whole in "
            f"one split, so a probe could score by recognising them. {remedy}, or name independent units with "
            "`--group`."
        )


def check_sites(widths: Mapping[Site, int], settings: ProbeSettings) -> None:
    layers = sorted({site.layer for site in widths})
    if settings.capacity_layer not in (None, *layers):
        raise LayerprobeError(f"`--capacity-layer` must be one of the swept layers: {listing(layers)}.")
    narrowest = min(widths, key=widths.__getitem__)
    if settings.sparse and max(settings.sparse) > widths[narrowest]:
        raise LayerprobeError(
            f"`--sparse` asks for {max(settings.sparse):,} features, and {narrowest.label} has only "
            f"{widths[narrowest]:,}. Ask for fewer."
        )
