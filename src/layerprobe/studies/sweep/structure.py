"""The structural probe across layers, beside the chain, layer 0, the untrained model and control trees."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from layerprobe.data.corpus import Corpus
from layerprobe.data.reading import read
from layerprobe.data.targets.selection import check_targets, tree_targets
from layerprobe.data.targets.targets import Targets, announce
from layerprobe.errors import LayerprobeError
from layerprobe.evidence import tree_task, trees
from layerprobe.evidence.controls import control_seeds
from layerprobe.evidence.tree_task import TreeTask
from layerprobe.models.loading import load_model
from layerprobe.models.model import Model
from layerprobe.results.outcome import Outcome
from layerprobe.results.plan import SweepPlan
from layerprobe.settings.data import TargetSettings
from layerprobe.settings.model import LoadSettings
from layerprobe.settings.sweep import StructureSettings
from layerprobe.site import Site
from layerprobe.studies.inputs.extraction import Extraction
from layerprobe.studies.inputs.preparation import Prepared, align_targets
from layerprobe.studies.sweep.loop import run_sweep
from layerprobe.studies.sweep.model_states import Wanted
from layerprobe.studies.sweep.model_subject import model_subject
from layerprobe.studies.sweep.planning import load_as_planned, plan_sweep
from layerprobe.studies.sweep.tree_experiment import TreeExperiment


def prepare_trees(model: Any, data: Any, settings: StructureSettings) -> tuple[Prepared, TreeTask]:
    corpus = read(data, settings)
    gold = tree_targets(corpus, settings.part(TargetSettings))
    return _aligned_trees(corpus, gold, load_model(model, settings.part(LoadSettings)), settings)


def _aligned_trees(
    corpus: Corpus, gold: tuple[Targets, np.ndarray, np.ndarray], loaded: Model, settings: StructureSettings
) -> tuple[Prepared, TreeTask]:
    whole, heads, is_punctuation = gold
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
    return _wanted(prepared, settings).extractions()


def structure_plan(model: Any, data: Any, settings: StructureSettings) -> SweepPlan:
    """What `structure` would do. Only the data and the model's config are read."""
    targets, *_ = tree_targets(read(data, settings), settings.part(TargetSettings))
    return plan_sweep(model, targets, settings, with_twin=settings.untrained)


def structure(
    model: Any, data: Any, settings: StructureSettings, executor: Executor | None = None
) -> Outcome:
    corpus = read(data, settings)
    gold = tree_targets(corpus, settings.part(TargetSettings))
    plan = plan_sweep(model, gold[0], settings, with_twin=settings.untrained)
    prepared, task = _aligned_trees(corpus, gold, load_as_planned(model, settings, plan), settings)
    announce(prepared.targets)
    experiment = TreeExperiment(prepared.targets, task, settings, executor)
    with model_subject("structure", data, _wanted(prepared, settings), plan, experiment, executor) as subject:
        return run_sweep(subject, experiment, settings)


def _wanted(prepared: Prepared, settings: StructureSettings) -> Wanted:
    """Layer 0 is a baseline of the residual stream, so it is always there."""
    sites = prepared.model.choose_sites(settings.layers, settings.site)
    with_base = sorted({Site(0), *sites} if settings.site == "residual" else sites)
    return Wanted(prepared, settings, with_base, settings.untrained)
