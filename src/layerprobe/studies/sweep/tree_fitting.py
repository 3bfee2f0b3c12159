"""Fitting one site to the real trees, the control trees and the words' depths."""

import numpy as np
import torch
from torch import Tensor

from layerprobe.devices import choose_device, free_memory
from layerprobe.evidence.tree_task import TreeFit, TreeTask, score_guesses
from layerprobe.probes.design import Design, Features
from layerprobe.probes.probe import AffineProbe
from layerprobe.probes.structural import fit_structural, squared_distances
from layerprobe.seeds import stable_hash


def design_places(sentences: list[np.ndarray]) -> list[Tensor]:
    """Where each word stands in a design that holds these sentences one after another."""
    sizes = [rows.size for rows in sentences]
    places = torch.arange(sum(sizes)).split(sizes)
    return [flat.view(rows.shape) for flat, rows in zip(places, sentences, strict=True)]


def fit_trees(
    features: Features, task: TreeTask, rank: int, epochs: int, seed: int, device_name: str
) -> TreeFit:
    device, train = choose_device(device_name), task.sentences["train"]
    design = Design(
        features, np.concatenate([rows.flatten() for rows in train]), device, free_memory(device) // 2
    )
    places = design_places(train)

    def fit(gold: list[np.ndarray]) -> AffineProbe:
        truth = [torch.from_numpy(values) for values in gold]
        return fit_structural(design, places, truth, rank, epochs, stable_hash(seed, "structure"))

    distance_probes = [
        fit([task.distances(labelling, rows) for rows in train])
        for labelling in range(1 + len(task.control_points))
    ]
    depth = fit([task.depths(rows) for rows in train])

    def guess(rows: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        states = depth.scaling(features[rows.flatten()], device)
        *projected, deep = (
            probe.on_standardised(states).view(*rows.shape, -1) for probe in (*distance_probes, depth)
        )
        distances = torch.stack([squared_distances(words) for words in projected])
        return list(distances.cpu().numpy()), deep.square().sum(2).cpu().numpy()

    return score_guesses(task, guess, {"distance": distance_probes[0], "depth": depth})
