"""An accelerator gives the CPU's answers."""

import pytest
import torch

import layerprobe as lp

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="needs a CUDA or MPS device"
)


@pytest.mark.parametrize("options", [{"l2": 0.01, "mdl": True}, {"l2": 0.01, "rank": 4}, {"probe": "mean"}])
def test_a_sweep_agrees_with_the_cpu(tiny_gpt2, options, tmp_path, monkeypatch):
    scores = []
    for device in ("cpu", "auto"):
        monkeypatch.setenv("LAYERPROBE_CACHE", str(tmp_path / device))
        run = lp.sweep(tiny_gpt2, lp.sample(), label="upos", device=device, folds=1, **options)
        scores.append(
            [value for layer in run.result.layers for value in (layer.score.value, layer.control.value)]
        )
    assert scores[1] == pytest.approx(scores[0], abs=0.01)


def test_interventions_agree_with_the_cpu(tiny_gpt2):
    run = lp.sweep(tiny_gpt2, lp.sample(), label="upos", layers=1, l2=0.01, folds=1)
    effects = []
    for device in ("cpu", "auto"):
        lp.erase(run, device=device)
        lp.steer(run, source="NOUN", target="VERB", device=device)
        effects.append(
            [run.result.erasure[-1].increase.value, run.result.steering[-1].doses[-1].effect.value]
        )
    assert effects[1] == pytest.approx(effects[0], abs=0.01)
