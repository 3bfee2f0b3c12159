"""Studies, comparisons, `predict` and `evaluate` on runs at heads, offsets, folds and arrays."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import layerprobe as lp
from tests import planted

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"

pytestmark = pytest.mark.usefixtures("quick_reports")

STUDY = f"""
models = ['{FORMAT_1 / "model"}']
data = ['{FORMAT_1 / "words.jsonl"}']
label = "read"
layers = 1
limit = 80
controls = 1
settings = [
    {{ name = "heads", site = "heads", offsets = "-1..0" }},
    {{ name = "svm", probe = "sklearn.svm.LinearSVC(C=0.1)", offsets = [-1] }},
    {{ name = "folds", folds = 3, sparse = [1] }},
    {{ name = "mlp folds", folds = 2, site = "mlp" }},
]
"""


def test_a_study_over_sites_probes_and_folds(tmp_path, cli, empty_cache):
    study, out = tmp_path / "study.toml", tmp_path / "out"
    study.write_text(STUDY)
    planned = sum(plan.bytes for plan in lp.study(study, out, dry_run=True))
    comparison = lp.study(study, out)
    assert not comparison.failures
    assert planned == pytest.approx(sum(path.stat().st_size for path in empty_cache.rglob("*.bin")), rel=0.01)
    assert {plan.state for plan in lp.study(study, out, dry_run=True)} == {"done"}
    scores = {run.name: run.result.judged.score.value for run in comparison.runs}
    assert [(pair.first, pair.second) for pair in comparison.differences] == [
        ("model / heads", "model / svm"),
        ("model / folds", "model / mlp folds"),
    ]
    for pair in comparison.differences:
        assert pair.score.value == pytest.approx(scores[pair.first] - scores[pair.second])

    folder = (out / comparison.runs[0].link).parent
    expected = lp.load(folder).probe(1, head=1, offset=-1).predict("w1 w2 w7")
    assert expected != lp.load(folder).probe(1, head=0, offset=-1).predict("w1 w2 w7")
    for site in (["--layer", "layer_1.head_1.offset_-1"], ["--head", "1", "--offset", "-1"]):
        printed = json.loads(cli("predict", folder, "w1 w2 w7", *site, "--json")[1])
        assert [row["probabilities"] for row in printed] == [row.probabilities for row in expected]
    assert "It probed layer_1.head_0" in cli("predict", folder, "w1", "--head", "9")[2]


def test_extract_names_its_tensors(tmp_path, cli):
    options = ["--site", "heads", "--layers", "2", "--limit", "5", "--json", "--out", tmp_path / "heads"]
    printed = json.loads(cli("extract", FORMAT_1 / "model", FORMAT_1 / "words.jsonl", *options)[1])
    assert (printed["layers"], printed["tensors"]) == ([2], ["layer_2.head_0", "layer_2.head_1"])


def test_evaluate_takes_arrays_in_python_and_in_files(tmp_path, cli):
    words = planted.words(rows=600, types=30, width=8)
    run = lp.sweep_arrays({3: words.context[:400]}, words.labels[:400], l2=0.1, folds=1)
    folder = run.save(tmp_path / "run")
    states, labels = words.context[400:], words.labels[400:]
    accuracy = np.mean(run.probe(3)(states).argmax(1) == labels)
    lp.evaluate(run, {3: states}, labels=labels, groups=words.groups[400:])
    np.savez(tmp_path / "new.npz", layer_3=states, tag=labels)
    (tmp_path / "rows.csv").write_text("id,kind\n" + "".join(f"x,{label}\n" for label in labels))
    assert cli("evaluate", folder, tmp_path / "new.npz", "--label", "tag")[0] == 0
    options = ["--table", tmp_path / "rows.csv", "--label", "kind", "--name", "by table"]
    assert cli("evaluate", folder, tmp_path / "new.npz", *options)[0] == 0
    scores = [entry.layers[0].score.value for entry in lp.load(folder).result.evaluations]
    assert scores == pytest.approx([accuracy] * 3)

    with pytest.raises(lp.LayerprobeError, match="Give `labels`"):
        lp.evaluate(run, {3: states})
    assert "--table does not apply to texts" in cli("evaluate", folder, "sample:", "--table", "rows.csv")[2]


def test_a_warning_about_an_old_run_is_shown_once(tmp_path, cli):
    folder = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    stored = json.loads((folder / "results.json").read_text())
    stored["model"]["architecture"] = "lfm2"
    (folder / "results.json").write_text(json.dumps(stored))
    assert cli("report", folder)[2].count(lp.load(folder).result.warnings[-1]) == 1
    assert len(lp.load(folder).result.warnings) > len(stored["warnings"])
