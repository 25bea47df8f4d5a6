"""The built site in Chromium, served under a sub-path, with every outside request aborted."""

import os
import re
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urldefrag

import pytest

from tests.processes import ROOT

playwright = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
pytestmark = pytest.mark.site
expect = playwright.expect

BUILD = ROOT / "_build"
NOTEBOOKS = sorted(f"notebooks/{path.stem}.html" for path in ROOT.glob("notebooks/*.ipynb"))
PAGES = sorted(f"book/{path.stem}.html" for path in ROOT.glob("book/*.md")) + NOTEBOOKS
CHAPTERS = [name for name in NOTEBOOKS if re.search(r"/\d", name)]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
PROSE = """() => {
    const article = document.querySelector('article').cloneNode(true);
    article.querySelectorAll('pre, code, mjx-container, svg, script').forEach(e => e.remove());
    return article.textContent;
}"""


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def site():
    if not (BUILD / "html" / "index.html").exists():
        pytest.skip("the site is not built: run make book")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=BUILD)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/html/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        names = ["chromium", "chromium-browser", "google-chrome", driver.chromium.executable_path]
        path = next(filter(None, map(shutil.which, names)), None)
        if path is None:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up(
                "no Chromium: apt-get install chromium, or .venv/bin/playwright install chromium"
            )
        yield driver.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser, site):
    """Fails its test on any script error, missing file or request that leaves the site."""
    context, problems = browser.new_context(), []
    page = context.new_page()

    def route(route):
        if route.request.url.startswith(site):
            return route.continue_()
        problems.append(f"outside request: {route.request.url}")
        route.abort()

    page.route("**/*", route)
    page.on("pageerror", lambda error: problems.append(f"script error: {error}"))
    page.on("response", lambda r: r.status >= 400 and problems.append(f"{r.status}: {r.url}"))
    page.on("console", lambda m: m.type == "error" and problems.append(f"console: {m.text}"))
    expect.set_options(timeout=30_000)
    yield page
    context.close()
    assert problems == []


def open_fully(page, url, theme="light"):
    page.emulate_media(color_scheme=theme)
    page.goto(url)
    expect(page.locator(f".book-chart:not([data-drawn={theme}])")).to_have_count(0)
    expect(page.locator(".math:not(:has(mjx-container))")).to_have_count(0)


@pytest.mark.parametrize("name", PAGES)
@pytest.mark.parametrize(("width", "theme"), [(1280, "light"), (390, "dark")])
def test_a_page_is_fully_drawn_offline(name, width, theme, page, site):
    page.set_viewport_size({"width": width, "height": 900})
    open_fully(page, site + name, theme)
    assert page.locator("mjx-merror").count() == 0
    assert re.findall(r"\\[a-zA-Z(\[]+|\$", page.evaluate(PROSE)) == []
    for chart in page.locator(".book-chart").all():
        assert chart.locator("svg .role-mark path").count() > 0
        assert 250 < chart.locator("svg").bounding_box()["width"] <= width
    for image in page.locator("article img").all():
        assert image.get_attribute("alt")
        assert image.evaluate("image => image.naturalWidth") > 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    for link in page.locator("a[href]").evaluate_all("links => links.map(link => link.href)"):
        address, anchor = urldefrag(link)
        if address.startswith(site):
            content = Path(BUILD, "html", unquote(address.removeprefix(site))).read_bytes()
            assert not anchor or f'id="{unquote(anchor)}"'.encode() in content, link


@pytest.mark.parametrize("name", CHAPTERS)
def test_every_slider_changes_its_chart(name, page, site):
    open_fully(page, site + name)
    charts = page.locator(".book-chart").all()
    assert charts
    for chart in charts:
        sliders = chart.locator("input[type=range]").all()
        assert sliders
        for slider in sliders:
            marks = chart.locator("svg").element_handle()
            before = marks.inner_html()
            at_top = slider.input_value() == slider.get_attribute("max")
            slider.press("Home" if at_top else "End")
            page.wait_for_function("([svg, old]) => svg.innerHTML != old", arg=[marks, before])


def test_a_chart_follows_the_width_of_its_column(page, site):
    open_fully(page, site + CHAPTERS[0])
    page.locator("article").first.evaluate("article => article.style.width = '400px'")
    page.wait_for_function("document.querySelector('.book-chart svg').clientWidth <= 400")


def test_search_finds_a_chapter(page, site):
    page.goto(site + "search.html?q=smoothing")
    expect(page.locator("#search-results a[href*='02_training']").first).to_be_visible()


def test_the_menu_opens_on_a_phone(page, site):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(site + PAGES[0])
    page.locator("button.primary-toggle:visible").click()
    expect(page.locator(".bd-sidenav a[href*='01_transformer']:visible")).to_be_in_viewport()


def test_markup_in_a_figures_text_stays_text(page):
    from book._ext.offline_site import figure_html
    from trainstep.notebook.figures import CHART_TYPE

    hostile = '"></div><script>window.ran = true</script>'
    page.set_content(figure_html({"text/plain": hostile, "image/png": "", CHART_TYPE: [hostile]}))
    assert page.evaluate("window.ran") is None
    assert page.locator("img").get_attribute("alt") == hostile
    assert page.locator(".book-chart").evaluate("e => JSON.parse(e.dataset.spec)") == [hostile]


def test_a_slider_works_in_colabs_html_and_markup_stays_text(browser, monkeypatch):
    import altair as alt
    import vl_convert

    from trainstep.notebook import figures

    hostile, shown = "</script><script>window.ran = true</script><!--", []
    height = alt.param(value=1, bind=alt.binding_range(min=1, max=9, name=hostile))
    chart = alt.Chart(alt.Data(values=[{"name": hostile}])).mark_bar().add_params(height)
    chart = chart.transform_calculate(y=height.name).encode(x="name:N", y="y:Q")
    monkeypatch.setitem(sys.modules, "google.colab", ModuleType("google.colab"))
    monkeypatch.setattr(figures, "display", lambda bundle, raw: shown.append(bundle))
    figures.show_chart(chart, alt=hostile, caption="A bar.")

    # One local bundle stands for the three scripts that Colab's reader would fetch.
    bundle = vl_convert.javascript_bundle(vl_version=figures.VEGA_LITE_VERSION)

    def serve(route):
        body = f"(function () {{\n{bundle}\n}})();" if "/vega-embed@" in route.request.url else ""
        route.fulfill(body=body, content_type="text/javascript; charset=utf-8")

    with browser.new_context() as context:
        page = context.new_page()
        page.route("**/*", serve)
        page.set_content(shown[0]["text/html"])
        bar = page.locator(".role-mark path")
        expect(bar).to_have_attribute("aria-label", re.compile("y: 1$"), timeout=30_000)
        page.locator("input[type=range]").press("End")
        expect(bar).to_have_attribute("aria-label", re.compile("y: 9$"), timeout=30_000)
        assert page.locator("svg.marks").bounding_box()["width"] > 500
        assert page.locator(".vega-bind-name").text_content() == hostile
        assert page.evaluate("window.ran") is None
