"""What the further methods cost: code length, a structural probe, and a damage curve."""

import numpy as np
import torch
from layerprobe.evidence.fitting import fit_layer

import layerprobe as lp
from benchmarks.timing import EWT, SMALL_TRAIN, cold_store, print_ratio, require, timed
from layerprobe.evidence import tree_task
from layerprobe.evidence.task import make_task
from layerprobe.interventions.measures import PredictionQuality
from layerprobe.interventions.trials import Trial, run_trials
from layerprobe.models.fast.kernels import with_fast_kernels
from layerprobe.models.loading import load_model
from layerprobe.probes.design import Design
from layerprobe.probes.structural import default_epochs, fit_structural
from layerprobe.settings.model import LoadSettings
from layerprobe.settings.sweep import StructureSettings, SweepSettings
from layerprobe.studies.inputs.extraction import run_extractions
from layerprobe.studies.inputs.preparation import prepare
from layerprobe.studies.sweep.structure import prepare_trees, structure_extractions
from layerprobe.studies.sweep.sweep import sweep_extractions


def code_length():
    plain, coded = (SweepSettings.of({"label": "upos", "layers": 6, "mdl": mdl}) for mdl in (False, True))
    with cold_store():
        prepared = prepare("gpt2", SMALL_TRAIN, plain)
        (states,) = run_extractions(sweep_extractions(prepared, plain))
        features, task = prepared.features(states, 6), make_task(prepared.targets, coded)
        seconds = [
            [timed(fit_layer, features, task, settings, 0.01)[0] for settings in (plain, coded)]
            for _ in range(3)
        ]
    print_ratio("Cost of a fit with --mdl (the peer) over a plain one", *zip(*seconds, strict=True))


def structural_probe():
    """Uses the ordinary store: these states take minutes to extract, and that is not what is timed."""
    settings = StructureSettings.of({"layers": 7, "untrained": False})
    prepared, task = prepare_trees("bert-base-multilingual-cased", EWT, settings)
    (states,) = run_extractions(structure_extractions(prepared, settings))
    features, train = prepared.features(states, 7), task.sentences["train"]

    def fit():
        design = Design(features, np.concatenate([rows.flatten() for rows in train]))
        gold = [torch.from_numpy(task.distances(0, rows)) for rows in train]
        return fit_structural(
            design, tree_task.design_places(train), gold, 128, default_epochs(sum(map(len, train))), 0
        )

    seconds, probe = timed(fit)
    print(f"One distance probe on full EWT, rank 128, {probe.steps} epochs: {seconds:.1f} s", flush=True)


def damage_curve():
    model = with_fast_kernels(load_model("gpt2", LoadSettings(), with_head=True))
    sequences = [
        [model.tokenizer.bos_token_id, *model.tokenizer(t.text).input_ids]
        for t in lp.read(SMALL_TRAIN).texts[::125]
    ]
    trials = [Trial(ids, list(range(len(ids))), list(range(len(ids) - 1))) for ids in sequences]
    push = {
        "norm_limit": 1e9,
        "method": "probe",
        "source": "a",
        "target": "b",
        "vector": torch.arange(768) / 768,
    }
    edits = {
        (layer, dose): [lp.Direction(layer=layer, **push).at_dose(dose)]
        for layer in range(13)
        for dose in (1, 2)
    }
    runs = [
        [
            timed(run_trials, model, trials, edits, PredictionQuality(), "", resume=resume)
            for resume in (True, False)
        ]
        for _ in range(2)
    ]
    print_ratio(
        "A damage curve, against a whole pass for each edit",
        *([pair[side][0] for pair in runs] for side in (0, 1)),
    )
    resumed, whole = (answer.edited for _, answer in runs[0])
    require(
        all(np.allclose(resumed[key], whole[key], atol=1e-4) for key in edits), "the measures are the same"
    )


if __name__ == "__main__":
    code_length()
    structural_probe()
    damage_curve()
