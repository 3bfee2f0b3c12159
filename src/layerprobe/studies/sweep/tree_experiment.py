"""The question "can the dependency tree be read?", as the sweep's loop asks it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.torch

from layerprobe.activations.sources import GivenFeatures, StateSource
from layerprobe.data.splits.folds import make_folds, without_leaks
from layerprobe.data.targets.targets import Targets
from layerprobe.evidence import tree_task, trees
from layerprobe.evidence.bootstrap import Resampler
from layerprobe.evidence.comparisons import Scored
from layerprobe.evidence.controls import control_seeds
from layerprobe.evidence.tree_task import TreeFit, TreeTask
from layerprobe.probes.structural import default_epochs
from layerprobe.results.examples import TreeExample
from layerprobe.results.outcome import Sheet
from layerprobe.seeds import generator
from layerprobe.settings.sweep import StructureSettings
from layerprobe.site import Site
from layerprobe.studies.inputs.saved_probes import probe_path
from layerprobe.studies.sweep.experiment import Candidate, Choice, Experiment, Extras
from layerprobe.studies.sweep.journal import Journal
from layerprobe.studies.sweep.labels.baselines import random_vectors
from layerprobe.studies.sweep.tree_fitting import fit_trees

_TREES_SHOWN = 8
_SHOWN_LENGTHS = range(6, 19)

Fits = Mapping[Site, Sequence[TreeFit]]


class TreeExperiment(Experiment[TreeFit]):
    """It has one fold."""

    metric = "uuas"

    def __init__(
        self, targets: Targets, task: TreeTask, settings: StructureSettings, executor: Executor | None
    ) -> None:
        self.folds = without_leaks(targets, make_folds(targets, None, settings.seed))
        task = task.within(self.folds[0])
        self.targets, self.task, self.settings, self.executor = targets, task, settings, executor
        self.epochs = settings.epochs or default_epochs(len(task.first_rows("train")))
        self.first_rows = task.first_rows("test")
        self.resampler = Resampler(targets.groups[self.first_rows], settings.seed, targets.group_unit)
        self.journal = Journal()

    def question(self) -> list[Any]:
        task = self.task
        sentences = [(split, rows) for split, by_length in task.sentences.items() for rows in by_length]
        return [sentences, task.parents, task.is_word, task.control_points, self.targets.keys]

    def fit_sites(self, states: StateSource) -> Fits:
        return self._fit("Fitting", "model", states, self.task)

    def fit_untrained(self, states: StateSource, number: int) -> Fits:
        task = replace(self.task, control_points=[])
        return self._fit("Fitting the untrained model", f"twin {number}", states, task)

    def fit_baselines(self, width: int) -> dict[str, dict[int, Sequence[TreeFit]]]:
        vectors = GivenFeatures({Site(0): random_vectors(self.targets, width, self.settings.seed)})
        floor = self._fit("Fitting the floor", "floor", vectors, self.task)[Site(0)]
        return {"chain": {0: [tree_task.chain(self.task)]}, "random_vectors": {0: floor}}

    def choose(self, candidates: Mapping[Candidate, Sequence[TreeFit]]) -> list[Candidate]:
        return [max(candidates, key=lambda candidate: candidates[candidate][0].dev_scores[0])]

    def scored(self, fits: Sequence[TreeFit]) -> Scored:
        return tree_task.scored(fits[0], self.resampler)

    def baseline_details(self, fits: Sequence[TreeFit]) -> dict[str, Any]:
        return tree_task.further_measures(fits[0], self.resampler)

    def details(self, fits: Sequence[TreeFit], choice: Choice) -> dict[str, Any]:
        fields = self.baseline_details(fits) | {"converged": True, "steps": self.epochs}
        fields["uuas"] = self.scored(fits).score.estimate()
        if len(self.folds[0].test) < len(self.targets.rows_of("test")):
            fields["without_overlap"] = fields["uuas"]
        return fields

    def extras(self, states: StateSource, fits: Fits, choice: Choice) -> Extras:
        settings, by_site = self.settings, {site: fit for site, (fit,) in fits.items()}
        probes = f"Hewitt and Manning's (2019) distance and depth probes of rank {settings.rank}"
        return Extras(
            targets=self.targets,
            folds=self.folds,
            predictions=_sentence_sheet(self.targets, self.first_rows, by_site),
            files={probe_path(site): _probe_file(fit) for site, fit in by_site.items()},
            method={
                "study": "structure",
                "label": "the dependency tree",
                "probe": "structural",
                "probe_description": f"At each layer we fitted {probes}.",
                "l2": None,
                "steps": self.epochs,
                "control_seeds": control_seeds(settings.seed, settings.controls),
            },
            data={},
            result={"trees": _shown_trees(self.targets, self.task, by_site, settings.seed)},
        )

    def _fit(self, description: str, owner: str, states: StateSource, task: TreeTask) -> Fits:
        settings = self.settings

        def job(site: Site) -> tuple:
            return states.features(site), task, settings.rank, self.epochs, settings.seed, settings.device

        fits: dict[Site, TreeFit] = {}
        for stage in states.stages():
            names = {site: f"{owner}, {site.key}" for site in stage.sites}
            fits |= self.journal.run(description, fit_trees, names, job, self.executor)
        return {site: [fits[site]] for site in states.sites}


def _probe_file(fit: TreeFit) -> bytes:
    tensors = {
        f"{kind}.{name}": tensor.clone()
        for kind, probe in fit.probes.items()
        for name, tensor in probe.tensors().items()
    }
    return safetensors.torch.save(tensors)


def _sentence_sheet(targets: Targets, firsts: np.ndarray, fits: Mapping[Site, TreeFit]) -> Sheet:
    """Each test sentence's number of gold edges, and how many of them each site found."""
    texts = [targets.passages[index].text for index in targets.span_owners()[targets.spans[firsts, 0], 0]]
    columns = {"id": targets.ids[firsts], "text": np.array(texts, dtype=object)}
    columns |= {
        "group": targets.groups[firsts],
        "sentence": targets.sentences[firsts],
        "gold": next(iter(fits.values())).attachments[0][1],
    }
    columns |= {site.key: fit.attachments[0][0] for site, fit in fits.items()}
    in_file_order = (values[np.argsort(firsts)].tolist() for values in columns.values())
    return list(columns), [list(row) for row in zip(*in_file_order, strict=True)]


def _shown_trees(
    targets: Targets, task: TreeTask, fits: Mapping[Site, TreeFit], seed: int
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
