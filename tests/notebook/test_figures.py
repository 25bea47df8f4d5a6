import json
import sys
from types import ModuleType
from xml.etree import ElementTree

import pytest

pytest.importorskip("vl_convert", reason="needs the book extra")
pytest.importorskip("ipywidgets", reason="needs the book extra")

import altair as alt
import torch
import vl_convert
from markdown_it import MarkdownIt

from trainstep import notebook as nb
from trainstep.notebook.charts import CHART_TYPE, VEGA_LITE_VERSION, _chart_spec
from trainstep.notebook.style import METHOD_COLORS

AWKWARD = '<b>"a, b"</b>\n& c'


def drawn_text(chart):
    """The text marks that Vega itself draws."""
    scene = vl_convert.vegalite_to_scenegraph(_chart_spec([chart], 100, False), VEGA_LITE_VERSION)
    (marks,) = (m for m in scene["scenegraph"]["items"][0]["items"] if m["role"] == "mark")
    return [item["text"] for item in marks["items"]]


def test_markup_in_a_table_stays_text(shown):
    nb.show_table([{"text": "<script>alert(1)</script> | *a* [b](c) $x$\nnext"}])
    page = MarkdownIt("commonmark").enable("table").render(shown[0]["text/markdown"])
    assert "<td>&lt;script&gt;alert(1)&lt;/script&gt; | *a* [b](c) $x$ next</td>" in page


def test_a_charts_text_and_numbers_survive_their_compact_form():
    rows = nb.chart([{"text": AWKWARD, "x": torch.tensor(1 / 3)}, {"text": "007", "x": 12345}])
    assert drawn_text(rows.mark_text().encode(text="text:N")) == [AWKWARD, "007"]
    assert drawn_text(rows.mark_text().encode(text="x:Q")) == ["0.3333", "12345"]


@pytest.mark.parametrize(
    ("values", "value", "kind"),
    [
        ([0.1 * n for n in range(1, 5)], 0.1 * 3, "range"),
        ([1e-5, 0.01, 1 / 3], 1 / 3, "radio"),
        ([None, 1.0], 1.0, "radio"),
        ([True, False], False, "radio"),
        ({"none": None, AWKWARD: 2}, 2, "radio"),
        ([2**n for n in range(9)], 64, "select"),
    ],
)
def test_a_control_shows_the_result_of_its_setting_alone(values, value, kind):
    control = nb.Control("A setting", values, value)
    chart = nb.explore(lambda setting: [{"got": f"got {setting!r}"}], setting=control)
    assert drawn_text(chart.mark_text().encode(text="got:N")) == [f"got {value!r}"]
    assert chart.mark_text().to_dict()["params"][0]["bind"]["input"] == kind


@pytest.mark.parametrize("name", ["width", "case"])
def test_a_name_that_would_break_the_chart_is_refused(name):
    with pytest.raises(ValueError, match=name):
        nb.Control("A setting", [1, 2]).param(name)


@pytest.mark.parametrize("layered", [False, True])
def test_a_value_far_beyond_a_fixed_axis_does_not_stretch_the_chart(layered):
    def spec_with(top):
        rows = nb.chart([{"x": 0, "y": top}, {"x": 1, "y": 0}, {"x": 2, "y": torch.nan}])
        marks = rows.mark_line() + rows.mark_point() if layered else rows.mark_line()
        return _chart_spec([marks.encode(x="x:Q", y=alt.Y("y:Q").scale(domain=[0, 1]))], 100, False)

    def height(spec):
        return vl_convert.vegalite_to_scenegraph(spec, VEGA_LITE_VERSION)["height"]

    assert height(spec_with(50)) == pytest.approx(height(spec_with(1)), abs=5)
    assert "clip" not in json.dumps(spec_with(1))  # which would halve the dots on the edge


def test_a_method_keeps_its_colour_whatever_stands_beside_it():
    def colors(*methods):
        chart = nb.chart([{"method": name} for name in methods]).mark_point()
        scale = _chart_spec([chart.encode(color="method:N")], 9, False)["encoding"]["color"][
            "scale"
        ]
        return dict(zip(scale["domain"], scale["range"], strict=True))

    assert colors("SGD")["SGD"] == colors("LARS", "mine", "SGD")["SGD"] == METHOD_COLORS["SGD"]
    assert len(set(colors("mine", "LARS", "SGD").values())) == 3


def test_equal_axes_give_a_unit_one_length():
    points = nb.chart([{"x": 0, "y": 0}]).mark_point()
    ranged = points.encode(alt.X("x:Q").scale(domain=[-1, 5]), alt.Y("y:Q").scale(domain=[0, 2]))
    spec = _chart_spec([ranged], 260, equal_axes=True)
    assert spec["width"] / 6 == pytest.approx(spec["height"] / 2, rel=0.005)
    with pytest.raises(ValueError, match="domain"):
        _chart_spec([points], 260, equal_axes=True)


def test_new_data_change_nothing_else_in_a_stored_chart():
    first, second = (_chart_spec([nb.chart([{"x": x}]).mark_point()], 9, False) for x in (771, 772))
    assert json.dumps(first).replace("771", "772") == json.dumps(second)


@pytest.mark.parametrize("colab", [False, True], ids=["jupyter", "colab"])
def test_a_chart_is_html_in_colab_only(shown, monkeypatch, colab):
    if colab:
        monkeypatch.setitem(sys.modules, "google.colab", ModuleType("google.colab"))
    nb.show_chart(alt.Chart().mark_point(), number="2.1", alt="a point", caption="A point.")
    rich = {"text/html"} if colab else {CHART_TYPE, "image/png"}
    assert set(shown[0]) == rich | {"text/plain"}
    assert shown[1] == {"text/markdown": "**Figure 2.1.** A point."}


def test_markup_in_a_drawing_stays_text(shown):
    sheet = nb.Drawing(height=40)
    sheet.box((100, 20), AWKWARD)
    nb.show_drawing(sheet, alt="a box", caption="A box.")
    assert "\n".join(ElementTree.fromstring(shown[0]["image/svg+xml"]).itertext()) == AWKWARD
