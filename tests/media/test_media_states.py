"""The states of images and clips equal those of a plain transformers pass over each file alone."""

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import layerprobe as lp
from tests import tiny
from tests.media import files, networks

SECONDS = (0.5, 0.0503, 0.31, 0.5, 0.505, 0.98)  # two are equal, and another has as many frames as they have


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    sizes = [(20, 24), (3, 40), (50, 3), (1, 1), (16, 16), (31, 17), (64, 48)]
    for number, size in enumerate(sizes):
        files.save_image(files.noise(number, *size), folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for number, seconds in enumerate(SECONDS):
        sound = np.random.default_rng(number).normal(0, 0.03 * (1 + number), round(16_000 * seconds))
        files.save_sound(sound, folder / f"{number}.wav")
    return folder


@torch.no_grad()
def plain_pass(trunk, inputs):
    """Each layer [positions, width], or [channels, height, width]."""
    output = trunk(**inputs, output_hidden_states=True)
    return [states[0] for states in (*output.hidden_states[:-1], output.last_hidden_state)]


def image_passes(trunk, processor, folder):
    paths = sorted(folder.iterdir())
    return [plain_pass(trunk, processor(Image.open(path), return_tensors="pt")) for path in paths]


def sound_passes(trunk, processor, folder):
    """Whisper's are cut to the frames that hold sound."""
    passes = []
    for path in sorted(folder.iterdir()):
        samples, rate = soundfile.read(path, dtype="float32")
        layers = plain_pass(trunk, processor(samples, sampling_rate=rate, return_tensors="pt"))
        real = int(np.ceil(len(samples) / 320)) if trunk.config.model_type == "whisper" else None
        passes.append([states[:real] for states in layers])
    return passes


def assert_pooled(states, passes, pool, tolerance=2e-5):
    assert list(states) == list(range(len(passes[0])))
    for layer in states:
        expected = torch.stack([pool(layers[layer]) for layers in passes]).numpy()
        np.testing.assert_allclose(states[layer], expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("family", "first_patch"), [("vit", 1), ("dinov2", 1), ("registers", 4), ("clip", 1)]
)
def test_vision_transformers_pool_cls_or_patches_and_no_registers(family, first_patch, pictures, tmp_path):
    model, processor = pair = networks.network(family)
    passes = image_passes(getattr(model, "vision_model", model), processor, pictures)
    assert len(passes[0][0]) == first_patch + 4
    assert_pooled(
        lp.extract(networks.saved(pair, tmp_path), pictures), passes, lambda s: s[first_patch:].mean(0)
    )
    assert_pooled(lp.extract(pair, pictures, pool="first"), passes, lambda s: s[0])
    assert_pooled(lp.extract(pair, pictures, pool="max"), passes, lambda s: s[first_patch:].amax(0))


def test_a_resnets_stages_have_their_own_widths(pictures, tmp_path):
    pair = networks.network("resnet")
    states = lp.extract(networks.saved(pair, tmp_path), pictures)
    assert [states[layer].shape[1] for layer in states] == [8, 12, 20, 32]
    assert_pooled(states, image_passes(*pair, pictures), lambda maps: maps.mean((1, 2)))


@pytest.mark.parametrize("family", networks.SOUND_FAMILIES)
def test_clips_pool_their_real_frames_whatever_shares_their_batch(family, clips, tmp_path):
    model, processor = pair = networks.network(family)
    passes = sound_passes(model.encoder if family == "whisper" else model, processor, clips)
    assert_pooled(lp.extract(networks.saved(pair, tmp_path), clips), passes, lambda s: s.mean(0))
    assert_pooled(lp.extract(pair, clips, pool="max", batch_tokens=10_000), passes, lambda s: s.amax(0))


@pytest.mark.parametrize("family", ["vit", "clip", "resnet", "whisper", "wav2vec2"])
def test_a_classifiers_checkpoint_gives_its_trunks_states(family, pictures, clips, tmp_path):
    pair = networks.network(family, classes=["a", "b"])
    data = pictures if family in networks.IMAGE_FAMILIES else clips
    loaded, given = lp.extract(networks.saved(pair, tmp_path), data), lp.extract(pair, data)
    np.testing.assert_allclose(loaded[2], given[2], atol=1e-5)


@pytest.mark.parametrize("family", ["dinov2", "whisper"])
def test_the_parts_of_a_block_add_up_to_its_layer(family, pictures, clips):
    pair, data = networks.network(family), pictures if family == "dinov2" else clips
    layers, attention, mlp = (lp.extract(pair, data, site=site) for site in ("residual", "attention", "mlp"))
    total = layers[0] + attention["layer_1.attention"] + mlp["layer_1.mlp"]
    np.testing.assert_allclose(total, layers[1], atol=1e-5)
    assert lp.extract(pair, data, site="heads")["layer_2.head_1"].shape == (len(layers[0]), 8)


def test_the_store_goes_by_content_and_by_the_processor(tmp_path):
    model, processor = networks.network("vit")
    path = files.save_image(files.noise(0), tmp_path / "one" / "a.png")
    first = lp.extract((model, processor), path.parent)
    copy = files.save_image(files.noise(0), tmp_path / "two" / "b.bmp")
    assert lp.extract((model, processor), copy.parent).source.shards.folder == first.source.shards.folder
    folder = networks.saved((model, processor), tmp_path / "model")
    before = lp.extract(folder, path.parent)[1]
    processor.image_mean = (0.1, 0.2, 0.3)
    assert not np.allclose(lp.extract(networks.saved((model, processor), folder), path.parent)[1], before)
    files.save_image(files.noise(1), path)
    assert not np.allclose(lp.extract(networks.network("vit"), path.parent)[1], first[1])


def test_a_weight_that_only_training_uses_need_not_be_saved(clips, tmp_path):
    model, _ = pair = networks.network("wav2vec2")
    del model.masked_spec_embed
    first, again = (lp.extract(networks.saved(pair, tmp_path), clips) for _ in range(2))
    assert first.source.shards.folder == again.source.shards.folder
    del model.encoder.layer_norm.weight
    with pytest.raises(lp.LayerprobeError, match="lacks weights"):
        lp.extract(networks.saved(pair, tmp_path), clips)


def test_clips_beyond_whispers_window_are_refused_cut_or_dropped(tmp_path):
    pair, sound = networks.network("whisper"), files.tone(440, 1.5)
    files.save_sound(sound, tmp_path / "long.wav")
    files.save_sound(sound[:16_000], tmp_path / "start.wav")
    with pytest.raises(lp.LayerprobeError, match=r"long\.wav lasts 1\.5 seconds.*at most 1\."):
        lp.extract(pair, tmp_path)
    cut, start = lp.extract(pair, tmp_path, long="truncate")[2]
    np.testing.assert_allclose(cut, start, atol=1e-6)
    assert lp.extract(pair, tmp_path, long="drop").kept.tolist() == [False, True]


def test_a_clip_with_no_frame_is_named(tmp_path):
    files.save_sound(files.tone(440, 399 / 16_000), tmp_path / "click.wav")
    with pytest.raises(lp.LayerprobeError, match=r"click\.wav lasts 25 ms, too short"):
        lp.extract(networks.network("wav2vec2"), tmp_path)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("resnet", {"pool": "first"}, "mean over space"),
        ("resnet", {"site": "heads"}, "stages are convolutions"),
        ("vit", {"pool": "last"}, "the CLS token"),
        ("vit", {"align": "last"}, "is for texts"),
        ("vit", {"unit": "word"}, "a whole image"),
        ("vit", {"chat": True}, "images, not texts"),
        ("wav2vec2", {"pool": "first"}, "mean of the frames"),
        ("whisper", {"long": "window"}, "is for texts"),
    ],
)
def test_options_that_cannot_apply_are_refused(family, options, message, pictures, clips):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.extract(
            networks.network(family), pictures if family in networks.IMAGE_FAMILIES else clips, **options
        )


def test_a_model_and_data_of_different_kinds_are_told_apart(pictures, clips, tiny_gpt2, tmp_path):
    vit = networks.network("vit")
    other = transformers.ConvNextModel(transformers.ConvNextConfig(hidden_sizes=[4] * 4, depths=[1] * 4))
    for model, data, message in [
        (networks.saved(vit, tmp_path / "vit"), ["A text."], "reads images, not text. Give it a folder"),
        (vit, ["A text."], "reads images, not text. Give it a folder"),
        (tmp_path / "vit", clips, "reads images, not sound"),
        (tiny_gpt2, pictures, "reads text, not images"),
        (tiny.model("bert"), clips, "reads text, not sound"),
        (networks.saved([other], tmp_path / "other"), pictures, "families known.*capture"),
        (networks.saved(vit[:1], tmp_path / "bare"), pictures, "no preprocessor_config.json"),
    ]:
        with pytest.raises(lp.LayerprobeError, match=message):
            lp.extract(model, data)


@pytest.mark.checkpoint
def test_dinov2_small(tmp_path):
    name = "facebook/dinov2-small"
    for number, size in enumerate([(300, 200), (40, 90)]):
        files.save_image(files.noise(number, *size), tmp_path / f"{number}.png")
    pair = transformers.AutoModel.from_pretrained(name), transformers.AutoImageProcessor.from_pretrained(name)
    assert_pooled(lp.extract(name, tmp_path), image_passes(*pair, tmp_path), lambda s: s[1:].mean(0), 1e-4)


@pytest.mark.checkpoint
def test_whisper_tiny(tmp_path):
    name = "openai/whisper-tiny"
    for number, seconds in enumerate([0.41, 2.0]):
        files.save_sound(files.tone(300 * (1 + number), seconds), tmp_path / f"{number}.wav")
    encoder = transformers.AutoModel.from_pretrained(name).encoder
    passes = sound_passes(encoder, transformers.AutoFeatureExtractor.from_pretrained(name), tmp_path)
    assert_pooled(lp.extract(name, tmp_path), passes, lambda s: s.mean(0), 1e-4)


@pytest.mark.parametrize("family", [*networks.IMAGE_FAMILIES, *networks.SOUND_FAMILIES])
def test_a_checkpoint_in_half_precision_runs_in_it_as_on_a_gpu(
    family, pictures, clips, tmp_path, monkeypatch
):
    model, processor = networks.network(family)
    folder = networks.saved((model.bfloat16(), processor), tmp_path)
    monkeypatch.setattr("layerprobe.network.loading.sizing.computes_in", lambda *_: True)
    data = pictures if family in networks.IMAGE_FAMILIES else clips
    exact, halved = (lp.extract(folder, data, device="cpu", dtype=dtype)[1] for dtype in (None, "auto"))
    assert 1e-4 < np.linalg.norm(halved - exact) / np.linalg.norm(exact) < 0.05
