"""Contrasts, edge targets and word indices, through the commands that read a run's data again."""

import json

import layerprobe as lp

QUICK = {"layers": 1, "untrained": False, "controls": 1}


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def answers(start, count):
    sentences = [text.text for text in lp.sample().texts[start : start + count]]
    return [{"question": sentence, "kind": "Thank you.", "rude": "Go away!"} for sentence in sentences]


def test_a_contrast_in_a_study_is_read_again_by_erase_and_evaluate(tiny_gpt2, tmp_path, cli):
    write_rows(tmp_path / "answers.jsonl", answers(0, 40))
    (tmp_path / "study.toml").write_text(
        f"models = [{json.dumps(tiny_gpt2)}]\nlayers = 1\nfolds = 1\nuntrained = false\npool = 'last'\n"
        "[[data]]\npath = 'answers.jsonl'\ncontrast = ['kind', 'rude']\n"
    )
    status, _, errors = cli("run", tmp_path / "study.toml", "--out", tmp_path / "study")
    assert status == 0, errors
    (results,) = (tmp_path / "study").rglob("results.json")
    run = lp.load(results.parent)
    assert (run.result.data.classes, run.result.at(1).score.value) == (["kind", "rude"], 1)
    lp.erase(run, draws=2, measure_tokens=40)
    assert len(run.result.erasure) == 1
    lp.evaluate(run, write_rows(tmp_path / "new.jsonl", answers(40, 9)), contrast="kind,rude")
    assert run.result.evaluations[0].rows == 18


def test_span_pairs_are_probed_and_predicted(tiny_gpt2):
    def targets(*labels):
        return [
            {"span1": [1, 2], "span2": span, "label": label}
            for span, label in zip(([0, 1], [2, 4]), labels, strict=True)
        ]

    rows = [{"text": f"Otters chase {n} fish", "targets": targets("agent", "theme")} for n in range(30)]
    run = lp.sweep(tiny_gpt2, rows, folds=1, **QUICK)
    said = run.probe().predict([{"text": "Otters chase 77 fish", "targets": targets(None, None)}])
    assert [(row.text, row.label) for row in said] == [
        ("chase | Otters", "agent"),
        ("chase | 77 fish", "theme"),
    ]
