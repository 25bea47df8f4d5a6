"""Figures, charts and widgets that work in Jupyter and on a page with no kernel.

Each is one output holding a PNG and its alt text, followed by a caption. The site's extension
relies on that shape. In Colab a chart or widget has no PNG, so that none is shown in its place.
"""

import base64
import io
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ipywidgets
from IPython.display import display
from matplotlib.figure import Figure

from trainstep.notebook.colab import chart_html, in_colab
from trainstep.notebook.style import CHART_CONFIG

CHART_TYPE = "application/vnd.vegalite.v5+json"  # JupyterLab ignores the v6 type
WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
VEGA_LITE_VERSION = "6.4"
MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|$&~{}]")


def canvas(columns: int = 1, height: float = 2.8, **options: Any) -> tuple[Figure, Any]:
    """A figure as wide as the text, and its axes. Unlike pyplot's, it shows only when asked."""
    figure = Figure(figsize=(7, height), layout="constrained")
    return figure, figure.subplots(1, columns, **options)


def png_of(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return buffer.getvalue()


def show_caption(caption: str) -> None:
    """Display a line of Markdown under a figure or a table."""
    display({"text/markdown": caption}, raw=True)


def png_of_chart(spec: dict[str, Any]) -> bytes | None:
    """``None`` on a host without the converter, where a chart then has no still picture."""
    try:
        import vl_convert
    except ModuleNotFoundError:
        return None
    return vl_convert.vegalite_to_png(spec, vl_version=VEGA_LITE_VERSION)


def publish(png: bytes | None, alt: str, caption: str, richer: Mapping[str, Any]) -> None:
    picture = {"image/png": base64.b64encode(png).decode()} if png else {}
    display({**richer, **picture, "text/plain": alt}, raw=True)
    show_caption(f"**Figure.** {caption}")


def show_figure(figure: Figure, *, alt: str, caption: str) -> None:
    """Display a matplotlib figure."""
    publish(png_of(figure), alt, caption, {})


def show_chart(chart: Any, *, alt: str, caption: str, height: int = 260) -> None:
    """Display a single or layered Altair chart, fitted to the page's width."""
    spec = chart.to_dict() | {"height": height, "config": CHART_CONFIG, "description": alt}
    fixed = spec | {"width": 560}
    if in_colab():
        publish(None, alt, caption, {"text/html": chart_html(fixed)})
        return
    fitted = {
        "width": "container",
        "autosize": {"type": "fit-x", "contains": "padding", "resize": True},
    }
    publish(png_of_chart(fixed), alt, caption, {CHART_TYPE: spec | fitted})


def show_widget(
    draw: Callable[..., Figure], *, alt: str, caption: str, **controls: ipywidgets.ValueWidget
) -> None:
    """Redraw ``draw(**values)`` when a control moves. With no kernel, the first picture stays."""

    def render() -> bytes:
        return png_of(draw(**{name: control.value for name, control in controls.items()}))

    first = render()
    image = ipywidgets.Image(value=first, format="png", layout={"max_width": "700px"})
    for name, control in controls.items():
        control.description = name.replace("_", " ")
        control.style.description_width = "initial"
        control.observe(lambda change: setattr(image, "value", render()), "value")
    box = ipywidgets.VBox([*controls.values(), image])
    view = {"version_major": 2, "version_minor": 0, "model_id": box.model_id}
    if in_colab():
        publish(None, alt, caption, {WIDGET_TYPE: view})
        return
    caption += " Run this cell in Jupyter to get its controls."
    publish(first, alt, caption, {WIDGET_TYPE: view})


def show_table(rows: Iterable[Mapping[str, Any]]) -> None:
    """Display rows that share their keys. Each cell stays text, whatever markup it holds."""

    def line(cells: Iterable[Any]) -> str:
        texts = (" ".join(str(cell).split()) for cell in cells)
        return "| " + " | ".join(MARKDOWN_SYNTAX.sub(r"\\\g<0>", text) for text in texts) + " |"

    body = list(rows)
    lines = [line(body[0]), line("---" for _ in body[0]), *(line(row.values()) for row in body)]
    display({"text/markdown": "\n".join(lines)}, raw=True)
