"""The structural probe across layers, beside the chain, layer 0, the untrained model and control trees."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from layerprobe.data.reading import read
from layerprobe.data.targets.selection import check_targets, tree_targets
from layerprobe.errors import LayerprobeError
from layerprobe.evidence import tree_task, trees
from layerprobe.evidence.controls import control_seeds
from layerprobe.evidence.tree_task import TreeTask
from layerprobe.models.loading import load_model
from layerprobe.results.outcome import Outcome
from layerprobe.settings.data import TargetSettings
from layerprobe.settings.model import LoadSettings
from layerprobe.settings.sweep import StructureSettings
from layerprobe.site import Site
from layerprobe.studies.inputs.extraction import Extraction, run_extractions
from layerprobe.studies.inputs.preparation import Prepared, align_targets, announce
from layerprobe.studies.sweep.loop import run_sweep
from layerprobe.studies.sweep.model_subject import model_subject, planned_extractions
from layerprobe.studies.sweep.tree_experiment import TreeExperiment


def prepare_trees(model: Any, data: Any, settings: StructureSettings) -> tuple[Prepared, TreeTask]:
    corpus = read(data, settings)
    whole, heads, is_punctuation = tree_targets(corpus, settings.part(TargetSettings))
    loaded = load_model(model, settings.part(LoadSettings))
    loaded.choose_sites(settings.layers, settings.site)
    prepared = align_targets(corpus, whole, loaded, settings)
    owners = whole.span_owners()[:, 0]
    broken = owners[np.setdiff1d(whole.spans[:, 0], prepared.targets.spans[:, 0])]
    targets = prepared.targets.without(
        np.isin(owners[prepared.targets.spans[:, 0]], broken), "in a tree that lost a word"
    )
    check_targets(targets)
    kept = np.isin(whole.spans[:, 0], targets.spans[:, 0])
    _, firsts, lengths = np.unique(owners[targets.spans[:, 0]], return_index=True, return_counts=True)
    sides = {split: targets.split[firsts] == split for split in ("train", "dev", "test")}
    task = TreeTask(
        sentences={split: tree_task.by_length(firsts[side], lengths[side]) for split, side in sides.items()},
        parents=heads[kept] - 1,
        is_word=~is_punctuation[kept],
        control_points=[
            trees.control_points(np.asarray(targets.keys), seed)
            for seed in control_seeds(settings.seed, settings.controls)
        ],
    )
    if not any((task.is_word[rows].sum(1) > 1).any() for rows in task.sentences["test"]):
        raise LayerprobeError(
            "No test sentence has two words, so there is no edge to predict. Add longer ones."
        )
    return replace(prepared, targets=targets), task


def structure_extractions(prepared: Prepared, settings: StructureSettings) -> list[Extraction]:
    return planned_extractions(prepared, settings, _sites(prepared, settings), settings.untrained)


def structure(
    model: Any, data: Any, settings: StructureSettings, executor: Executor | None = None
) -> Outcome:
    prepared, task = prepare_trees(model, data, settings)
    announce(prepared.targets)
    states, *twins = run_extractions(structure_extractions(prepared, settings), executor)
    subject = model_subject("structure", prepared, data, settings, states.sites, states, twins, executor)
    return run_sweep(subject, TreeExperiment(prepared.targets, task, settings, executor), settings)


def _sites(prepared: Prepared, settings: StructureSettings) -> list[Site]:
    """Layer 0 is a baseline of the residual stream, so it is always there."""
    sites = prepared.model.choose_sites(settings.layers, settings.site)
    return sorted({Site(0), *sites} if settings.site == "residual" else sites)
