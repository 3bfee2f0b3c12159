"""The structural probe across layers, beside the chain, layer 0, the untrained model and control trees."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.torch

from layerprobe.data.reading import read
from layerprobe.data.targets.selection import check_targets, tree_targets
from layerprobe.data.targets.targets import Targets
from layerprobe.errors import LayerprobeError
from layerprobe.evidence import tree_task, trees
from layerprobe.evidence.baselines import random_vectors
from layerprobe.evidence.bootstrap import Resampler
from layerprobe.evidence.controls import control_seeds
from layerprobe.evidence.measures import against_untrained, best_on_dev, comparisons, estimate, find_peaks
from layerprobe.evidence.tree_task import TreeFit, TreeTask
from layerprobe.evidence.verdict import further_findings, judge
from layerprobe.models.loading import load_model
from layerprobe.probes.design import Features
from layerprobe.probes.structural import default_epochs
from layerprobe.progress import log
from layerprobe.results.examples import TreeExample
from layerprobe.results.layers import LayerResult
from layerprobe.results.outcome import Outcome, Table
from layerprobe.results.result import Result
from layerprobe.seeds import generator
from layerprobe.settings.data import TargetSettings
from layerprobe.settings.model import LoadSettings
from layerprobe.settings.sweep import StructureSettings
from layerprobe.studies.inputs.extraction import Extraction, run_extractions
from layerprobe.studies.inputs.preparation import Prepared, align_targets, announce
from layerprobe.studies.sweep.records import (
    command_line,
    common_warnings,
    data_record,
    method_record,
    probe_path,
)
from layerprobe.studies.workers import run_jobs

_LABEL = "the dependency tree"
_TREES_SHOWN = 8
_SHOWN_LENGTHS = range(6, 19)


def prepare_trees(model: Any, data: Any, settings: StructureSettings) -> tuple[Prepared, TreeTask]:
    corpus = read(data, settings)
    whole, heads, is_punctuation = tree_targets(corpus, settings.part(TargetSettings))
    loaded = load_model(model, settings.part(LoadSettings))
    loaded.choose_layers(settings.layers)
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
    """Layer 0 is a baseline, so it is always there."""
    layers = sorted({0, *prepared.model.choose_layers(settings.layers)})
    return [
        Extraction(prepared.model, prepared.encoding, layers, settings, prepared.corpus.name, seed)
        for seed in [None, *[settings.seed] * settings.untrained]
    ]


def structure(
    model: Any, data: Any, settings: StructureSettings, executor: Executor | None = None
) -> Outcome:
    prepared, task = prepare_trees(model, data, settings)
    targets = prepared.targets
    announce(targets)
    states, *twins = run_extractions(structure_extractions(prepared, settings), executor)
    epochs = settings.epochs or default_epochs(len(task.first_rows("train")))

    def fit(description: str, features: Mapping[int, Features], task: TreeTask) -> dict[int, TreeFit]:
        jobs = [
            (rows, task, settings.rank, epochs, settings.seed, settings.device) for rows in features.values()
        ]
        return dict(zip(features, run_jobs(description, tree_task.fit_trees, jobs, executor), strict=True))

    fits = fit("Fitting", {layer: prepared.features(states, layer) for layer in states}, task)
    vectors = random_vectors(targets, max(prepared.model.sites.widths), settings.seed)
    rivals = {
        "chain": tree_task.chain(task),
        "random_vectors": fit("Fitting the floor", {0: vectors}, task)[0],
    }
    twin_features = {layer: prepared.features(twin, layer) for twin in twins for layer in twin}
    twin_fits = fit("Fitting the untrained model", twin_features, replace(task, control_points=[]))

    firsts = task.first_rows("test")
    resampler = Resampler.over(
        targets.groups[firsts], targets.sentences[firsts], targets.group_unit, settings.seed
    )
    scored, untrained = (
        {k: tree_task.scored(f, resampler) for k, f in some.items()} for some in (fits, twin_fits)
    )
    rivals |= {"untrained": twin_fits[best_on_dev(untrained)]} if untrained else {}
    baselines = {name: tree_task.scored(rival, resampler) for name, rival in rivals.items()}
    layers = {}
    for layer, layer_fit in fits.items():
        fields = comparisons(layer, scored, baselines) | tree_task.further_measures(layer_fit, resampler)
        fields |= against_untrained(scored[layer], untrained[layer]) if untrained else {}
        if (fresh := ~targets.in_train[firsts]).any() and not fresh.all():
            fields["without_overlap"] = estimate(
                tree_task.uuas(resampler, *(layer_fit.attachments[0] * fresh))
            )
        layers[layer] = LayerResult(**fields, uuas=fields["score"], converged=True, steps=epochs)
    recorded = {
        name: baselines[name].baseline().model_copy(update=tree_task.further_measures(rival, resampler))
        for name, rival in rivals.items()
    }
    peaks, best_baseline = find_peaks(scored), best_on_dev(baselines)
    command = command_line("structure", prepared.model.name, data, prepared.corpus, settings)
    warnings = common_warnings(targets, resampler, prepared.encoding.summary, settings.long)
    for warning in warnings:
        log.warning("%s", warning)
    result = Result(
        metric="uuas",
        model=prepared.model.record(),
        method=method_record(
            targets,
            prepared.corpus,
            settings,
            resampler,
            study="structure",
            label=_LABEL,
            probe="structural",
            l2=None,
            steps=epochs,
            rule=prepared.encoding.rule,
            bos=prepared.encoding.has_bos,
            control_seeds=control_seeds(settings.seed, settings.controls),
            command=command,
        ),
        data=data_record(prepared.corpus.name, targets, prepared.corpus),
        baselines=recorded,
        best_baseline=best_baseline,
        layers=list(layers.values()),
        peaks=peaks,
        verdict=judge(_LABEL, "uuas", layers, recorded, best_baseline, peaks, 0),
        findings=further_findings(layers[peaks.score.layer]),
        alignment=prepared.encoding.summary,
        trees=_shown_trees(targets, task, fits, settings.seed),
        notes=list(targets.notes),
        warnings=[*targets.warnings, *warnings],
    )
    files = {
        probe_path(layer): safetensors.torch.save(
            {
                f"{kind}.{name}": tensor.clone()
                for kind, probe in f.probes.items()
                for name, tensor in probe.tensors().items()
            }
        )
        for layer, f in fits.items()
    }
    return Outcome(result, _sentence_table(targets, firsts, fits), files)


def _sentence_table(targets: Targets, firsts: np.ndarray, fits: Mapping[int, TreeFit]) -> Table:
    """Each test sentence's number of gold edges, and how many of them each layer found."""
    texts = [targets.passages[index].text for index in targets.span_owners()[targets.spans[firsts, 0], 0]]
    columns = {"id": targets.ids[firsts], "text": np.array(texts, dtype=object)}
    columns |= {
        "group": targets.groups[firsts],
        "sentence": targets.sentences[firsts],
        "gold": fits[0].attachments[0][1],
    }
    columns |= {f"layer_{layer}": fit.attachments[0][0] for layer, fit in fits.items()}
    in_file_order = (values[np.argsort(firsts)].tolist() for values in columns.values())
    return list(columns), [list(row) for row in zip(*in_file_order, strict=True)]


def _shown_trees(
    targets: Targets, task: TreeTask, fits: Mapping[int, TreeFit], seed: int
) -> list[TreeExample]:
    sentences = [rows for same_length in task.sentences["test"] for rows in same_length]
    drawn = generator(seed, "trees").permutation(len(sentences)).tolist()
    shown = []
    for index in sorted(drawn, key=lambda index: len(sentences[index]) not in _SHOWN_LENGTHS)[:_TREES_SHOWN]:
        rows = sentences[index]
        gold = trees.spanning_parents(task.distances(0, rows[None]), task.is_word[rows[None]])[0]
        predicted = [trees.edges_of(fit.parents[index]) for fit in fits.values()]
        shown.append(
            TreeExample(
                words=list(np.asarray(targets.keys)[rows]), gold=trees.edges_of(gold), predicted=predicted
            )
        )
    return shown
