import csv
import html
import re

import pytest

import layerprobe as lp
from tests.internals import (
    Compared,
    baselines,
    comparison_figures,
    render_token_scores,
    wording,
    write_comparison,
)
from tests.report import synthetic

pytestmark = pytest.mark.filterwarnings("error")


def records(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_report_folder_holds_the_page_the_table_and_only_current_figures(tmp_path):
    result = synthetic.sweep()
    run = synthetic.run(result)
    run.save(tmp_path)
    for name in ("erasure.png", "my-own.png"):
        (tmp_path / "figures" / name).touch()
    run.save(tmp_path)
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == synthetic.page(result)
    expected = {
        f"{name}.{kind}"
        for name in ("overview", "selectivity", "scores", "slices")
        for kind in ("png", "svg", "pdf")
    }
    assert {path.name for path in (tmp_path / "figures").iterdir()} == expected | {"my-own.png"}
    row = records(tmp_path / "layers.csv")[6]
    assert (row["layer"], float(row["selectivity_low"])) == ("6", result.at(6).selectivity.low)


@pytest.mark.parametrize(
    ("kind", "sections", "phrase"),
    [
        (
            synthetic.everything,
            "slices picker untrained capacity code_length conditional erasure steering alignment",
            "were",
        ),
        (synthetic.sentences, "slices picker detection evaluations alignment", "no word type to memorise"),
        (synthetic.regression, "slices picker alignment", "R² over the training mean"),
        (synthetic.arrays, "slices picker", "4 (encoder.stages.4)"),
        (synthetic.structure, "picker structure alignment", "Left-to-right chain"),
        (synthetic.tiny, "slices picker alignment", "too small for intervals"),
    ],
)
def test_each_kind_of_run_gets_its_own_sections(kind, sections, phrase, report):
    page = report(kind()).page
    assert re.findall(r'<section id="(\w+)"', page) == ["layers", *sections.split(), "data", "methods"]
    assert phrase in page
    assert not re.search(r"\bNone\b", page)


@pytest.mark.parametrize(
    ("kind", "level", "causal", "expected"),
    [
        (synthetic.sweep, "selective", "used", ["yes", "yes", "yes"]),
        (synthetic.sweep, "decodable", "no_effect_found", ["yes", "not shown", "no effect found"]),
        (synthetic.sweep, "none", "untested", ["not shown", "not shown", "not tested"]),
        (synthetic.sweep, "inconclusive", "untested", ["inconclusive", "inconclusive", "not tested"]),
        (synthetic.sentences, "decodable", "untested", ["yes", "not tested", "not tested"]),
    ],
)
def test_no_answer_is_stronger_than_the_verdict(kind, level, causal, expected, report):
    result = synthetic.revised(kind(), verdict={"level": level, "causal": causal})
    assert report(result).texts(r'<dd class="answer">(.*?)</dd>') == expected


def test_a_small_effect_is_not_rounded_to_nothing():
    assert [wording.number(value) for value in (0.0002, -0.00002, -1e-12)] == ["0.0002", "-2e-05", "0.000"]


def test_the_methods_paragraph_states_what_ran(report):
    paragraph = report(synthetic.sweep()).methods
    facts = ["layers 0-12 of gpt2", "penalty of 0.01", "41 iterations", "last piece", "BOS token prepended"]
    facts += ["own splits", "(7, 8, 9)", "by document", "conditional on the training set", "torch 2.13.0"]
    assert [fact for fact in facts if fact not in paragraph] == []
    assert "control task" not in report(synthetic.sentences()).methods
    assert "piece" not in report(synthetic.arrays()).methods


def test_a_thousand_classes_keep_a_small_matrix_and_every_class_score(report):
    layer = report(synthetic.sweep(layers=[0], classes=[f"c{at}" for at in range(1000)])).picker["layers"][0]
    assert (len(layer["matrix"]), len(layer["scores"]), layer["mistakeKinds"]) == (20, 1000, 1000)
    assert layer["matrix"][3][3:6] == [90, 10, 0]


def test_overlapping_rows_repeat_no_text(report):
    spans = [(2, 5), (2, 5), (6, 10)]
    rows = [{"start": start, "end": end, "gold": "DET", "predicted": ["DET"]} for start, end in spans]
    result = synthetic.sweep(layers=[0], examples=[{"text": "😀 zum Haus.", "rows": rows}])
    segments = report(result).picker["examples"][0]["segments"]
    expected = [("😀 ", 0), ("zum", 2), (" ", 0), ("Haus", 1), (".", 0)]
    assert [(segment["text"], len(segment["rows"])) for segment in segments] == expected


def test_a_notebook_gets_one_sandboxed_frame():
    frame = synthetic.run(synthetic.tiny())._repr_html_()
    assert re.findall(r"<(/?\w+)", frame) == ["iframe", "/iframe"]
    assert 'sandbox="allow-scripts"' in frame
    assert html.unescape(re.search(r'srcdoc="([^"]*)"', frame)[1]).startswith("<!doctype html>")


def test_token_scores_darken_with_the_score_and_stay_text():
    page = render_token_scores([[("<b>", None), (" low", 0.1), (" <i>", 0.9)]], title="<u>", legend="<s>")
    spans = re.findall(r'background:#(\w{6})[^>]*title="([\d.]+)">([^<]*)', page)
    assert [span[1:] for span in spans] == [("0.100", " low"), ("0.900", " &lt;i&gt;")]
    assert sum(bytes.fromhex(spans[0][0])) > sum(bytes.fromhex(spans[1][0]))
    assert not re.search("<[bius]>", page)


def test_a_comparison_writes_its_page_tables_and_figures(tmp_path):
    page = write_comparison(synthetic.comparison("=a_b & 5% $x$ \\input{y}"), tmp_path).read_text(
        encoding="utf-8"
    )
    for phrase in ('href="run%20%231/report.html"', "could not be loaded", "causal model", "[0.013, 0.029]"):
        assert phrase in page
    assert len(list((tmp_path / "figures").iterdir())) == 9
    tex = (tmp_path / "peaks.tex").read_text(encoding="utf-8")
    assert r"=a\_b \& 5\% \$x\$ \textbackslash{}input\{y\} & 6 & $0.936$" in tex
    rows = records(tmp_path / "comparison.csv")
    (row,) = (
        row for row in rows if row["run"][:2] == "'=" and (row["layer"], row["measure"]) == ("3", "score")
    )
    assert (row["relative_depth"], row["value"]) == ("0.5", "0.928")


def test_a_grid_whose_cells_all_failed_still_has_a_page(tmp_path):
    page = write_comparison(lp.Comparison(runs=[], failures={"cell 1": "No such model."}), tmp_path)
    assert "cell 1: No such model." in page.read_text(encoding="utf-8")


def test_arrays_have_no_relative_depth(tmp_path):
    runs = [
        Compared(name="arrays", result=synthetic.arrays()),
        Compared(name="text", result=synthetic.tiny()),
    ]
    by_depth = comparison_figures(lp.Comparison(runs=runs))["by_depth"]
    assert [len(panel.curves) for panel in by_depth] == [1, 1]
    page = write_comparison(lp.Comparison(runs=runs[:1]), tmp_path).read_text(encoding="utf-8")
    assert "by relative depth" not in page
    assert {row["relative_depth"] for row in records(tmp_path / "comparison.csv")} == {""}


def test_a_threshold_has_no_interval_and_is_not_compared(tmp_path, report):
    result = synthetic.revised(
        synthetic.sentences(), lambda entry: {"detection": entry["detection"] | {"threshold": 1.5}}
    )
    assert [name for name in report(result).table("layers")[0] if "threshold" in name] == ["threshold"]
    write_comparison(lp.Comparison(runs=[Compared(name="a", result=result)]), tmp_path)
    assert "threshold" not in {row["measure"] for row in records(tmp_path / "comparison.csv")}


def test_the_ceiling_is_a_score_on_the_control():
    (row,) = (row for row in baselines(synthetic.sweep()) if row["Baseline"] == "Control ceiling")
    assert (row["Accuracy"], row["Control"].value) == (None, 0.84)


@pytest.mark.parametrize("medium", ["image", "clip"])
def test_a_page_on_files_speaks_of_files(medium):
    swap = {"swap_increase": synthetic.estimate(1), "swap_control_increase": synthetic.estimate(0)}
    erasure = synthetic.erasure([6]) | swap | {"metric": "task_loss", "text": ""}
    result = synthetic.revised(
        synthetic.sentences(),
        method={"unit": medium},
        verdict={"text": ""},
        baselines={"majority": {"score": synthetic.estimate(0.5)}},
        best_baseline="majority",
        no_selectivity_reason=None,
        erasure=[erasure],
    )
    page = re.sub(r"<(script|style).*?</\1>|<[^>]*>", " ", synthetic.page(result), flags=re.DOTALL)
    assert f"Swapping it between {medium}s at layer 6" in page
    assert re.findall(r".{20}\b(?:token|text|word|piece)s?\b", page, re.IGNORECASE) == []
