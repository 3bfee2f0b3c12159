"""Sweeps of images and clips, and what can be done with their runs."""

import base64
import csv
import io
import json
import pickle
import shutil
from concurrent.futures import Executor, Future

import numpy as np
import pytest
from PIL import Image

import layerprobe as lp
from tests.internals import ReopenSettings, methods_paragraph, picker_data, reopen
from tests.media import files, networks

QUICK = {"l2": 0.1, "untrained": False}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """In the test set, two images of each class have the other's colour."""
    folder = tmp_path_factory.mktemp("data") / "pictures"
    for seed, (split, count) in enumerate({"train": 20, "dev": 6, "test": 15}.items()):
        files.coloured(folder / split, count, seed, mislabelled=2 * (split == "test"))
    return folder


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    return networks.saved(networks.network("dinov2"), tmp_path_factory.mktemp("models") / "dinov2")


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return networks.saved(networks.network("whisper"), tmp_path_factory.mktemp("models") / "whisper")


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return files.spoken(tmp_path_factory.mktemp("clips"), takes=5)


@pytest.fixture(scope="module")
def image_run(dinov2, pictures):
    return lp.sweep(dinov2, pictures, l2=0.1, twins=1, folds=1)


def test_the_model_decides_whether_a_table_gives_its_files_or_its_transcripts(whisper, tiny_gpt2, clips):
    header, *rows = csv.reader(clips.read_text().splitlines())
    said = [[*row, f"Take {number} is {row[1]}."] for number, row in enumerate(rows)]
    table = files.write_table(clips.with_name("said.csv"), [[*header, "sentence"], *said])
    options = QUICK | {"label": "pitch", "layers": [1]}

    on_text = lp.sweep(tiny_gpt2, table, **{"folds": 1} | options).result
    assert on_text.method.unit == "sentence"
    assert (
        on_text.layers == lp.sweep(tiny_gpt2, table, text="sentence", **{"folds": 1} | options).result.layers
    )

    run = lp.sweep(whisper, table, **{"folds": 1} | options)
    assert run.result.layers == lp.sweep(whisper, clips, **{"folds": 1} | options).result.layers
    assert [one.text for one in run.probe().predict(table)] == [row[0] for row in rows]
    assert reopen(run.result, None, None, ReopenSettings(), with_head=False).corpus.medium == "clip"
    from_corpus = lp.extract(networks.network("whisper"), lp.read(table, limit=10), layers=[1])
    np.testing.assert_allclose(from_corpus[1], lp.extract(whisper, clips, limit=10, layers=[1])[1], atol=1e-3)


def test_a_new_image_is_scaled_as_the_runs_were(dinov2, tmp_path):
    for number in range(40):
        levels = files.noise(number)[..., 0].astype(np.uint16) * 4 + 3000 * (number % 2)
        files.save_image(levels, tmp_path / ("dark", "bright")[number % 2] / f"{number}.png")
    probe = lp.sweep(dinov2, tmp_path, white_level=4095, layers=[1], **{"folds": 1} | QUICK).probe()
    alone = [probe.predict(tmp_path / name)[0] for name in ("dark/0.png", "bright/1.png")]
    assert [prediction.label for prediction in alone] == ["dark", "bright"]


def test_images_have_pixels_and_an_untrained_network_for_baselines(image_run):
    result = image_run.result
    assert (result.method.unit, result.verdict.level) == ("image", "decodable")
    assert list(result.baselines) == ["majority", "pixels", "untrained"]
    assert result.judged.score.value == result.baselines["pixels"].score.value == pytest.approx(26 / 30)
    assert "mean of its patches" in methods_paragraph(result)


def test_the_report_shows_each_error_with_its_own_picture(image_run):
    result = image_run.result
    at = result.layers.index(result.at(result.verdict.place))
    errors = [one for one in result.examples if one.rows[0].predicted[at] != one.rows[0].gold]
    assert sorted(one.text for one in errors) == [f"{c}/00{n}.png" for c in files.COLOURS for n in (0, 1)]
    for error in errors:
        red, _, blue = np.asarray(Image.open(io.BytesIO(base64.b64decode(error.thumbnail)))).mean((0, 1))
        assert error.rows[0].predicted[at] == ("red" if red > blue else "blue")
    assert picker_data(result)["examples"][0]["thumbnail"] == result.examples[0].thumbnail


def test_the_commands_on_a_folder_of_images(cli, dinov2, pictures, tmp_path, quick_reports):
    run = tmp_path / "run"
    assert (
        cli("sweep", dinov2, pictures, "--no-untrained", "--pool", "first", "--out", run, "--folds", 1)[0]
        == 0
    )
    result = lp.load(run).result
    assert result.at(0).score.value == 0.5  # CLS has yet to see the image
    with (run / "predictions.csv").open(encoding="utf-8-sig") as sheet:
        swept = [row[result.verdict.place.key] for row in csv.DictReader(sheet)]
    predicted = json.loads(cli("predict", run, pictures / "test", "--json")[1])
    assert [one["label"] for one in predicted] == swept
    alone = json.loads(cli("predict", run, pictures / "test/red/014.png", "--json")[1])
    assert alone[0]["probabilities"] == pytest.approx(predicted[-1]["probabilities"], abs=1e-4)
    assert cli("evaluate", run, pictures)[0] == 0
    (evaluation,) = lp.load(run).result.evaluations
    assert [entry.score.value for entry in evaluation.layers] == [
        entry.score.value for entry in result.layers
    ]


def test_evaluate_knows_a_training_image_under_another_name(image_run, pictures, tmp_path):
    other = files.coloured(tmp_path / "other", 3, seed=9)
    shutil.copy(pictures / "train/red/007.png", other / "red/new.png")
    (evaluation,) = lp.evaluate(image_run, other).result.evaluations
    assert (evaluation.rows, evaluation.shared_texts, evaluation.layers[1].score.value) == (6, 1, 1)


def test_a_saved_probe_labels_a_list_of_files(image_run, pictures, tmp_path):
    probe = lp.Probe.load(image_run.probe().save(tmp_path / "colour.safetensors"))
    paths = [pictures / "dev/red/000.png", str(pictures / "dev/blue/000.png")]
    assert [one.label for one in probe.predict(paths)] == ["red", "blue"]
    assert probe.predict(paths[1])[0].label == "blue"


def test_clips_by_speaker_in_folds(cli, whisper, clips, tmp_path, quick_reports):
    options = ["--label", "pitch", "--group", "speaker", "--folds", 6, "--l2", 0.1, "--twins", 1]
    assert cli("sweep", whisper, clips, *options, "--out", tmp_path / "run")[0] == 0
    result = lp.load(tmp_path / "run").result
    assert [fold.test_rows for fold in result.cross_validation.folds] == [10] * 6
    assert list(result.baselines) == ["majority", "log_mel", "duration", "untrained"]
    assert result.judged.score.value == result.baselines["log_mel"].score.value == 1
    assert result.baselines["duration"].score.value < 0.7
    assert lp.load(tmp_path / "run").probe().predict(clips.parent / "wav/high_0_0.wav")[0].label == "high"


def test_the_speaker_gives_a_control_task(whisper, clips):
    result = lp.sweep(whisper, clips, label="pitch", control_key="speaker", folds=3, **QUICK).result
    assert result.baselines["ceiling"].score.value == 1
    assert result.judged.selectivity.value == pytest.approx(
        result.judged.score.value - result.judged.control.value
    )
    assert "spelling" not in result.baselines
    assert "word" not in result.verdict.text + methods_paragraph(result)


def test_resnet_stages_and_a_transformers_heads_are_swept(dinov2, pictures):
    stages = lp.sweep(networks.network("resnet"), pictures, l2=0.1, twins=1, conditional=True, folds=1).result
    assert [entry.layer for entry in stages.layers] == [0, 1, 2, 3]
    assert stages.judged.score.value == pytest.approx(26 / 30)
    heads = lp.sweep(dinov2, pictures, site="heads", sparse=[2], **{"folds": 1} | QUICK).result
    assert [(entry.layer, entry.index) for entry in heads.layers] == [(1, 0), (1, 1), (2, 0), (2, 1)]


class _Elsewhere(Executor):
    """Jobs get only what survives pickling, as on a cluster."""

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*pickle.loads(pickle.dumps(arguments))))
        return future


def test_workers_load_the_same_backbone(image_run, dinov2, pictures, empty_cache):
    from tests.internals import SweepSettings, sweep_outcome

    result = sweep_outcome(dinov2, pictures, SweepSettings(l2=0.1, twins=1, folds=1), _Elsewhere()).result
    assert [entry.untrained for entry in result.layers] == [
        entry.untrained for entry in image_run.result.layers
    ]


def test_a_study_file_takes_images(dinov2, pictures, tmp_path, quick_reports):
    study = tmp_path / "study.toml"
    study.write_text(
        f'models = ["{dinov2}"]\ndata = ["{pictures}"]\nlayers = "2"\nfolds = 1\nuntrained = false\n'
        'settings = [{ pool = "first" }, { pool = "mean" }]'
    )
    lp.study(study, out=tmp_path / "out")
    runs = [lp.load(path.parent).result for path in (tmp_path / "out").rglob("results.json")]
    assert sorted(run.method.rule for run in runs) == ["first", "mean"]


def test_another_processor_or_other_pixels_are_noticed(image_run, dinov2, pictures, tmp_path):
    model, processor = networks.network("dinov2")
    assert image_run.probe(model=(model, processor)).predict(pictures / "dev/red/000.png")[0].label == "red"
    processor.image_std = (1, 1, 1)
    with pytest.raises(lp.LayerprobeError, match="not the model that this run probed"):
        lp.evaluate(image_run, pictures, model=(model, processor))
    changed = shutil.copytree(pictures, tmp_path / "changed")
    files.save_image(files.noise(99), changed / "test/red/005.png")
    classifier = networks.network("vit", classes=files.COLOURS)
    with pytest.raises(lp.LayerprobeError, match="has changed since this run"):
        lp.erase(
            lp.sweep(classifier, pictures, layers=[2], **{"folds": 1} | QUICK), model=classifier, data=changed
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": "-1..1"}, "images have none"),
        ({"mask": True}, "images have none"),
        ({"stream": True}, "models of text"),
        ({"probe": "attention"}, "each row here is an image"),
        ({"task": "length"}, "a whole image"),
        ({"span": "label"}, "a whole image"),
    ],
)
def test_a_sweep_refuses_what_is_for_texts(options, message, dinov2, pictures):
    with pytest.raises(lp.LayerprobeError, match=message):
        lp.sweep(dinov2, pictures, **{"folds": 1} | options)


def test_other_commands_refuse_what_is_for_texts(image_run, dinov2, pictures, clips):
    model, _ = networks.network("dinov2")
    for action, message in [
        (lambda: lp.align(dinov2, pictures), "holds images"),
        (lambda: lp.structure(dinov2, pictures), "needs a treebank"),
        (lambda: lp.steer(image_run, source="red", target="blue"), "on images"),
        (lambda: lp.erase(image_run), "no classification head"),
        (lambda: lp.erase(image_run, on=[{"prompt": "a", "good": "b", "bad": "c"}]), "a model of text"),
        (lambda: lp.evaluate(image_run, clips), "trained on images"),
        (lambda: lp.evaluate(image_run, [("A text.", "red")]), "trained on images"),
        (lambda: image_run.probe().predict("A text."), "No such file"),
        (lambda: image_run.probe().token_scores(pictures), "images have none"),
        (lambda: image_run.probe().watching(model).__enter__(), "cannot watch"),
    ]:
        with pytest.raises(lp.LayerprobeError, match=message):
            action()
