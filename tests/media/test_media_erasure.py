"""Erasure on a classifier of images or sound, against its own loss under hooks written here."""

from functools import partial

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import layerprobe as lp
from tests.media import files, networks


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for seed, (split, count) in enumerate({"train": 30, "dev": 5, "test": 20}.items()):
        files.coloured(folder / split, count, seed)
    return folder


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    source = np.random.default_rng(0)
    for split, count in {"train": 12, "dev": 3, "test": 11}.items():
        for name, pitch in files.PITCHES.items():
            for take in range(count):
                sound = files.tone(pitch, 0.1 + 0.1 * (take % 2))
                files.save_sound(
                    sound + source.normal(0, 0.02, len(sound)), folder / split / name / f"{take}.wav"
                )
    return folder


def inputs_of(path, processor):
    if path.suffix == ".png":
        return processor(Image.open(path), return_tensors="pt")
    return processor(soundfile.read(path, dtype="float32")[0], sampling_rate=16_000, return_tensors="pt")


@torch.no_grad()
def classifier(family, folder):
    """A random trunk under a head that reads the difference of the two classes' means."""
    classes = sorted(path.name for path in (folder / "train").iterdir())
    model, processor = networks.network(family, classes=classes)
    head = model.classifier[-1] if family == "resnet" else model.classifier
    read = []
    with head.register_forward_pre_hook(lambda _, given: read.append(given[0][0])):
        for path in sorted(folder.glob("train/*/*")):
            model(**inputs_of(path, processor))
    first, second = torch.stack(read).unflatten(0, (2, -1)).mean(1)
    direction = 8 * (second - first) / (second - first).square().sum()
    head.weight.copy_(torch.stack([0 * direction, direction]))
    head.bias.copy_(torch.tensor([0, -direction @ (first + second) / 2]))
    return model, processor


@torch.no_grad()
def own_loss(pair, folder, hooks=lambda path: []):
    """The mean over the test files, each alone, under the hooks that are registered for it."""
    model, processor = pair
    losses = []
    for path in folder.glob("test/*/*"):
        handles = hooks(path)
        gold = next(number for number, name in model.config.id2label.items() if name == path.parent.name)
        losses.append(-model(**inputs_of(path, processor)).logits.log_softmax(1)[0, gold])
        for handle in handles:
            handle.remove()
    return float(np.mean(losses))


def erased(pair, folder, layers, sweep=None, **options):
    run = lp.sweep(pair, folder, l2=0.1, untrained=False, folds=1, **(sweep or {}))
    return lp.erase(run, model=pair, layers=layers, draws=4, **options)


def at_positions(eraser, positions, _, given):
    states = given[0].clone()
    states[:, positions] = eraser(states[:, positions])
    return (states, *given[1:])


def on_the_mean(eraser, _, given):
    mean = given[0].mean((2, 3))
    return given[0] + (eraser(mean) - mean)[..., None, None]


def test_a_vit_uses_the_colour_in_its_cls_token(pictures, tmp_path):
    pair = classifier("vit", pictures)
    run = lp.sweep(networks.saved(pair, tmp_path), pictures, pool="first", l2=0.1, untrained=False, folds=1)
    result = lp.erase(run, layers=[0, 2]).result
    constant, last = result.erasure
    assert (last.metric, last.base_accuracy, result.verdict.causal) == ("task_loss", 1, "used")
    assert last.base == pytest.approx(own_loss(pair, pictures), abs=1e-5)
    assert last.beats_controls and last.probe_before == 1 and last.probe_after < 0.8
    assert not constant.beats_controls and constant.increase.value == pytest.approx(0, abs=1e-5)


def test_registers_are_not_edited(pictures):
    pair = classifier("registers", pictures)
    run = erased(pair, pictures, [1])
    hook = partial(at_positions, run.eraser(1), [0, 4, 5, 6, 7])
    block = pair[0].base_model.encoder.layer[1]
    expected = own_loss(pair, pictures, lambda _: [block.register_forward_pre_hook(hook)])
    (entry,) = run.result.erasure
    assert entry.base + entry.increase.value == pytest.approx(expected, abs=1e-5)
    with pytest.raises(lp.LayerprobeError, match="follows the tokens of a text"):
        run.eraser(1).applied(pair[0])


@pytest.mark.parametrize("family", ["whisper", "wav2vec2"])
def test_only_real_frames_are_edited(family, clips):
    pair = classifier(family, clips)
    run = erased(pair, clips, [1])
    block = (pair[0] if family == "whisper" else pair[0].wav2vec2).encoder.layers[1]

    def hooks(path):
        real = slice(-(-soundfile.info(path).frames // 320))
        return [block.register_forward_pre_hook(partial(at_positions, run.eraser(1), real))]

    (entry,) = run.result.erasure
    assert entry.metric == "task_loss" and entry.increase.value > 0.1
    assert entry.base + entry.increase.value == pytest.approx(own_loss(pair, clips, hooks), abs=1e-4)


def test_a_resnets_scrub_fits_each_stage_on_what_the_erasers_below_left(pictures):
    pair = model, processor = classifier("resnet", pictures)
    run = erased(pair, pictures, [0, 1, 2], scrub=True)
    stages = model.resnet.encoder.stages

    def hooks(_, layers=(0, 1, 2)):
        return [
            stages[n].register_forward_pre_hook(partial(on_the_mean, run.eraser(n, scrub=True)))
            for n in layers
        ]

    (entry,) = run.result.erasure
    assert entry.base + entry.increase.value == pytest.approx(own_loss(pair, pictures, hooks), abs=1e-4)
    hooks(None, layers=(0, 1))
    with torch.no_grad():
        passes = (
            model(**inputs_of(path, processor), output_hidden_states=True)
            for path in pictures.glob("train/*/*")
        )
        reaching = torch.cat([output.hidden_states[2] for output in passes]).mean((0, 2, 3))
    torch.testing.assert_close(run.eraser(2, scrub=True).mean, reaching, atol=1e-4, rtol=1e-4)


def test_a_head_that_sums_the_layers_is_refused(clips):
    pair = networks.network("wav2vec2", classes=["high", "low"], use_weighted_layer_sum=True)
    with pytest.raises(lp.LayerprobeError, match="sums all the layers"):
        erased(pair, clips, [1])
