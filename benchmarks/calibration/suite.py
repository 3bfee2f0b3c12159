"""Every world, by name. A module of worlds joins the suite with one line here."""

import logging
from collections.abc import Iterable

import torch
from threadpoolctl import threadpool_limits

from benchmarks.calibration import (
    causal,
    confounds,
    folds,
    many_classes,
    models,
    regression,
    two_classes,
    unasked,
    words,
)
from benchmarks.calibration.world import Study

WORLDS = {
    world.name: world
    for world in (
        *two_classes.WORLDS,
        *many_classes.WORLDS,
        *regression.WORLDS,
        *folds.WORLDS,
        *words.WORLDS,
        *models.WORLDS,
        *confounds.WORLDS,
        *unasked.WORLDS,
        *causal.WORLDS,
    )
}


def start_worker() -> None:
    """Keep this process to one core, and quiet."""
    torch.set_num_threads(1)
    threadpool_limits(1)
    logging.getLogger("layerprobe").setLevel(logging.ERROR)


def studies_in(name: str, numbers: Iterable[int]) -> list[Study]:
    studies = []
    for number in numbers:
        try:
            studies.append(WORLDS[name].study(number))
        except Exception as error:
            error.add_note(f"To repeat it: --world {name} --first-seed {number} --studies 1")
            raise
    return studies
