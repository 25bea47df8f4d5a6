"""What nbval does not check: the form of the chapters, and of what they store."""

import ast
import re
import subprocess
import sys

import pytest

from tests.book.chapters import cells, each_chapter, outputs, prose, tagged
from tests.processes import ENVIRONMENT, ROOT

pytest.importorskip("nbval", reason="needs the book and dev extras")

from trainstep.notebook.charts import CHART_TYPE, _method_channels
from trainstep.notebook.style import METHOD_COLORS

MOST_LINES = 2200


def charts(path):
    return [out["data"][CHART_TYPE] for out in outputs(path) if CHART_TYPE in out.get("data", {})]


def in_order(path, count):
    return [f"{int(path.stem[:2])}.{number}" for number in range(1, count + 1)]


@each_chapter
def test_a_picture_comes_first_and_the_algorithm_before_its_comparison(path):
    code = cells(path, "code")

    def first(wanted):
        return next(number for number, cell in enumerate(code) if wanted(cell))

    picture = first(lambda cell: any("image/png" in out.get("data", {}) for out in cell["outputs"]))
    algorithm = first(lambda cell: "algorithm" in cell["tags"])
    assert "imports" in code[0]["tags"]
    assert picture < algorithm < first(lambda cell: "comparison" in cell["tags"])
    assert [cell for cell in tagged(path, "algorithm") if "trainstep" in cell["source"]] == []
    assert any(re.search(r"  # \(\d+\.\d+\)", cell["source"]) for cell in tagged(path, "algorithm"))


@each_chapter
def test_figures_and_equations_are_numbered_in_order(path):
    captions = ("".join(out.get("data", {}).get("text/markdown", "")) for out in outputs(path))
    figures = re.findall(r"^\*\*Figure ?(.*?)\.\*\*", "\n".join(captions), re.MULTILINE)
    equations = re.findall(r"\\tag\{(.*?)\}", prose(path))
    assert figures == in_order(path, max(len(figures), 1))
    assert equations == in_order(path, max(len(equations), 1))


@each_chapter
def test_some_chart_has_a_control_and_each_method_has_its_own_colour(path):
    has_control = any("bind" in p for chart in charts(path) for p in chart.get("params", []))
    assert has_control or any("nb.show_widget(" in cell["source"] for cell in cells(path, "code"))
    for channel in (channel for chart in charts(path) for channel in _method_channels(chart)):
        methods, colors = channel["scale"]["domain"], channel["scale"]["range"]
        assert [method for method in methods if method not in METHOD_COLORS] == []
        assert colors == [METHOD_COLORS[method] for method in methods]
        assert len(set(colors)) == len(colors), methods


@each_chapter
def test_jupyterlab_folds_what_the_site_does_but_shows_the_comparisons(path):
    for cell in tagged(path, "hide-input", "remove-input"):
        folded = cell["metadata"].get("jupyter", {}).get("source_hidden", False)
        assert folded == ("comparison" not in cell["tags"]), cell["source"]


@each_chapter
def test_every_assertion_says_what_went_wrong(path):
    nodes = (node for cell in cells(path, "code") for node in ast.walk(ast.parse(cell["source"])))
    assert [ast.unparse(n) for n in nodes if isinstance(n, ast.Assert) and n.msg is None] == []


@each_chapter
def test_stored_outputs_are_complete_clean_and_compact(path):
    code = cells(path, "code")
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    for cell in code:
        assert not cell["tags"] & {"nbval-skip", "raises-exception"}
        if "nbval-ignore-output" in cell["tags"]:
            assert re.search(r"\bassert|nb\.claim\(", cell["source"]), cell["source"]
    for output in outputs(path):
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr"
        kinds = set(output.get("data", {}))
        assert not any("widget" in kind for kind in kinds)
    assert len(path.read_text(encoding="utf-8").splitlines()) < MOST_LINES


@each_chapter
def test_prose_has_nothing_that_only_the_site_can_render(path):
    assert not re.search(r"```\{|:::|\{\w+\}`|\\label", prose(path))


def without_code(page):
    text = prose(page) if page.suffix == ".ipynb" else page.read_text(encoding="utf-8")
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def test_every_link_leads_to_a_file_and_spells_its_section_as_jupyterlab_does():
    """That is the heading with dashes for its spaces. The site respells it for itself."""
    links = [
        (page, page.parent / file if file else page, section)
        for page in [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("book/*.md")]
        for file, section in re.findall(
            r"\]\(([\w./]*)(?:#([^)\s]+))?\)", re.sub(r"`.*?`", "", without_code(page))
        )
    ]
    assert len(links) > 10
    assert [(page.name, str(target)) for page, target, _ in links if not target.is_file()] == []

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
        return {heading.replace("`", "").replace(" ", "-") for heading in headings}

    assert [(page.name, s) for page, target, s in links if s and s not in anchors(target)] == []


@pytest.mark.slow
def test_nbval_notices_a_changed_function_and_a_changed_number(tmp_path):
    import nbformat
    from nbformat.v4 import new_code_cell, new_notebook, new_output

    def cell(source, *outputs):
        return new_code_cell(source, outputs=list(outputs), execution_count=1)

    def shown(body):
        text = f"```python\n# sample.py\ndef f():\n    return {body}\n```"
        return new_output("display_data", {"text/markdown": text})

    (tmp_path / "sample.py").write_text("def f():\n    return 1\n")
    stored = [
        cell("from sample import f\nfrom trainstep.notebook import show"),
        cell("show(f)", shown(1)),
        cell("show(f)", shown(2)),
        cell("print(f())", new_output("stream", name="stdout", text="2\n")),
    ]
    nbformat.write(new_notebook(cells=stored), tmp_path / "sample.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "sample.ipynb"]
    result = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    assert "sample.ipynb ..FF" in result.stdout
