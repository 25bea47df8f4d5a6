import sys
from types import ModuleType

import pytest

pytest.importorskip("ipywidgets", reason="needs the book extra")

import ipywidgets
from markdown_it import MarkdownIt

from trainstep import notebook as nb
from trainstep.experiments import load_records
from trainstep.notebook import figures, results
from trainstep.notebook.source import source_of


@pytest.fixture
def shown(monkeypatch):
    outputs = []
    monkeypatch.setattr(figures, "display", lambda bundle, raw: outputs.append(bundle))
    return outputs


class Sample:
    """One line."""

    def first(self):
        """Kept.

        Cut.
        """
        value = 1

        return value

    def second(self):
        """Also kept."""


def test_source_loses_later_docstring_paragraphs_and_no_code():
    source = source_of(Sample)
    assert '"""Kept."""\n        value = 1\n\n        return value' in source
    assert source.endswith('"""Also kept."""')
    assert "Cut" not in source


def test_markup_in_a_table_stays_text(shown):
    nb.show_table([{"text": "<script>alert(1)</script> | *a* [b](c) $x$\nnext"}])
    page = MarkdownIt("commonmark").enable("table").render(shown[0]["text/markdown"])
    assert "<td>&lt;script&gt;alert(1)&lt;/script&gt; | *a* [b](c) $x$ next</td>" in page


@pytest.fixture(params=[False, True], ids=["jupyter", "colab"])
def colab(request, monkeypatch):
    if request.param:
        monkeypatch.setitem(sys.modules, "google.colab", ModuleType("google.colab"))
    return request.param


def test_a_chart_is_html_in_colab_only(shown, colab):
    altair = pytest.importorskip("altair", reason="needs the book extra")
    pytest.importorskip("vl_convert", reason="needs the book extra")
    nb.show_chart(altair.Chart().mark_point(), alt="a point", caption="A point.")
    rich = {"text/html"} if colab else {figures.CHART_TYPE, "image/png"}
    assert set(shown[0]) == rich | {"text/plain"}


def test_a_widget_redraws_when_its_control_moves(shown, colab):
    def draw(slope):
        figure, axes = nb.canvas()
        axes.plot([0, slope])
        return figure

    slider = ipywidgets.IntSlider(1)
    nb.show_widget(draw, alt="a line", caption="A line.", slope=slider)
    model_id = shown[0][figures.WIDGET_TYPE]["model_id"]
    image = ipywidgets.widget_serialization["from_json"](f"IPY_MODEL_{model_id}", None).children[-1]
    before = bytes(image.value)
    slider.value = 5
    assert before.startswith(b"\x89PNG")
    assert bytes(image.value) != before
    assert shown[0]["text/plain"] == "a line"
    assert ("image/png" in shown[0]) != colab


def test_check_tells_right_from_wrong_and_from_no_answer(capsys):
    nb.check(None, 1.0)
    nb.check(1.0, 1.0)
    assert capsys.readouterr().out == "Not attempted yet.\nCorrect.\n"
    with pytest.raises(AssertionError):
        nb.check(1.1, 1.0)


def test_trainstep_full_adds_the_readers_own_run(monkeypatch):
    stored = load_records("vocabulary")
    on_gpu = stored[0] | {"device": "cuda", "hardware": {"gpu": "Some GPU", "threads": 1}}
    monkeypatch.setattr(results, "load_records", lambda name: stored[:1])
    monkeypatch.setattr(results, "run_experiment", lambda name: on_gpu)
    monkeypatch.delenv("TRAINSTEP_FULL", raising=False)
    assert "No GPU run" in nb.measured_on(nb.recorded("vocabulary"))

    monkeypatch.setenv("TRAINSTEP_FULL", "1")
    records = nb.recorded("vocabulary")
    assert [record["device"] for record in records] == ["cpu", "cuda"]
    assert records[1]["label"] == "your run: Some GPU"
    assert "No GPU run" not in nb.measured_on(records)
