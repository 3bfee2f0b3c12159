import io
from xml.etree import ElementTree

import matplotlib
import pytest

import layerprobe as lp
from tests.internals import figures
from tests.report import synthetic

pytestmark = pytest.mark.filterwarnings("error")


def plotted(axes):
    """Each legend entry, with the heights of the line that it names."""
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    return {label: list(line.get_ydata()) for label, line in zip(labels, axes.lines, strict=False)}


def test_the_overview_plots_the_results_own_numbers():
    result = synthetic.sweep()
    scores, selectivity = map(plotted, synthetic.plot(result).axes)
    assert scores["Task"] == [entry.score.value for entry in result.layers]
    assert scores["Control task"] == [entry.control.value for entry in result.layers]
    assert scores["Control ceiling"] == [0.84, 0.84]
    assert selectivity["Selectivity"] == [entry.selectivity.value for entry in result.layers]
    assert selectivity["Floor: random word vectors"] == [-0.03, -0.03]


def test_the_band_spans_the_intervals():
    result = synthetic.sweep()
    outline = synthetic.plot(result, "selectivity").axes[0].collections[0].get_paths()[0].vertices
    assert set(outline[outline[:, 0] == 6, 1]) == {
        result.at(6).selectivity.low,
        result.at(6).selectivity.high,
    }


def test_the_margin_stands_in_for_a_null_selectivity():
    result = synthetic.sentences()
    margins = [entry.margin.value for entry in result.layers]
    assert plotted(synthetic.plot(result).axes[1])["Margin over bag of words"] == margins


def test_damage_lies_under_selectivity_and_mixes_no_methods():
    _, selectivity, _, damage = synthetic.plot(synthetic.everything()).axes
    assert damage.get_position().x0 == selectivity.get_position().x0
    assert damage.get_xlim() == selectivity.get_xlim()
    assert plotted(damage)["LEACE"] == pytest.approx([0.38, 0.34, 0.30])
    assert plotted(damage)["Eraser of control labels"] == [0.16] * 3
    assert plotted(damage)["Random subspace"] == [0.06] * 3


def test_erasures_measured_differently_get_separate_curves():
    other = synthetic.erasure([6]) | {"settings": {"seed": 1}}
    result = synthetic.revised(synthetic.sweep(), erasure=[synthetic.erasure([2]), other])
    assert [len(panel.curves[0].points) for panel in figures(result)["erasure"]] == [1, 1, 1, 1]


def test_steering_at_several_layers_is_summarised_at_dose_one():
    entries = [synthetic.steering([at], kind) for at in (2, 6, 10) for kind in ("probe", "mean_difference")]
    summary = plotted(
        synthetic.plot(synthetic.revised(synthetic.sweep(), steering=entries), "steering").axes[0]
    )
    assert (summary["Probe"], summary["Mean difference"]) == ([4] * 3, [8] * 3)


def test_steering_on_other_prompts_gets_its_own_chart():
    entries = [synthetic.steering([2], "probe"), synthetic.steering([2], "probe") | {"base": -1.0}]
    panels = figures(synthetic.revised(synthetic.sweep(), steering=entries))["steering"]
    assert [len(panel.curves[0].points) for panel in panels] == [4, 4, 4, 4]


def test_every_evaluation_set_is_on_one_chart():
    lines = plotted(synthetic.plot(synthetic.sentences(), "evaluations").axes[0])
    assert list(lines) == [
        "Original test set",
        "neg_cities",
        "_larger_than",
        "Training majority",
        "Best layer on dev",
    ]


@pytest.mark.parametrize(
    ("name", "cause"), [("scorse", "Did you mean 'scores'"), ("erasure", "nothing to draw")]
)
def test_a_wrong_name_lists_the_figures_available(name, cause):
    with pytest.raises(lp.LayerprobeError, match=cause) as caught:
        synthetic.plot(synthetic.sweep(), name)
    assert "overview, selectivity, scores, slices." in str(caught.value)


def test_a_figure_saved_by_the_user_keeps_text_and_fonts_and_changes_no_setting():
    before = matplotlib.rcParams.copy()
    figure = synthetic.plot(synthetic.sentences(classes=("$\\frac{$ 名词 \x1b", "فعل")), "detection")
    saved = {kind: io.BytesIO() for kind in ("svg", "pdf", "png")}
    for kind, buffer in saved.items():
        figure.savefig(buffer, format=kind, bbox_inches="tight")
    assert "Class $\\frac{$ 名词 \\x1b" in ElementTree.fromstring(saved["svg"].getvalue()).itertext()
    assert b"/FontFile2" in saved["pdf"].getvalue()
    assert b"/Type3" not in saved["pdf"].getvalue()
    assert matplotlib.rcParams.copy() == before


def test_two_of_a_users_metrics_with_one_name_stay_apart():
    entries = [
        synthetic.erasure([at]) | {"metric": "lambda", "kl": None, "base": base}
        for base in (1.0, 2.0)
        for at in (2, 6)
    ]
    result = synthetic.revised(synthetic.sweep(), erasure=entries)
    assert [len(panel.curves[0].points) for panel in figures(result)["erasure"]] == [2, 2, 2, 2]
