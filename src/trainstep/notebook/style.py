"""The book's look, and the first call of every chapter."""

from typing import Any

import matplotlib
import torch
from matplotlib.rcsetup import cycler

from trainstep.devices import pick_device
from trainstep.notebook import outputs

# After Okabe and Ito's palette for colour blindness, in tones that show on white and on black.
COLORS = "#2380C3", "#D55E00", "#009E73", "#CC79A7", "#56B4E9", "#DB9A00", "#8B6BD9"
BLUE, ORANGE, GREEN, PINK, SKY, GOLD, VIOLET = COLORS
GREY = "#858B94"
INK = "currentColor"  # of the text around a figure, so that it follows the theme
RAMP = ["#2380C314", BLUE]  # from nearly clear, so that "little" looks like the page

# A method has one colour throughout the book. Two may share one if no chart shows both.
METHOD_COLORS = {
    # Baselines
    "popularity": GREY,
    "counting": GREY,
    "plain": GREY,
    # Dense optimizers
    "SGD": ORANGE,
    "clipped SGD": GOLD,
    "one ratio": PINK,
    "LARS": BLUE,
    "LAMB": VIOLET,
    "Adam": GREEN,
    "AdamW": GREEN,
    "Muon": PINK,
    "row-wise Adam": SKY,  # on all of a transformer's matrices
    # Optimizers for tables
    "row-wise Adagrad": GOLD,
    "no momentum": VIOLET,
    "SparseAdam": PINK,
    "RowwiseAdam": BLUE,
    # Ways of setting the rate
    "fixed rate": ORANGE,
    "linear decay": GREEN,
    "hypergradient": BLUE,
    "Prodigy": PINK,
    # Implementations
    "trainstep": BLUE,
    "torch.compile": VIOLET,
    "FBGEMM": ORANGE,
}

CHART_CONFIG: dict[str, Any] = {
    "background": "transparent",
    "range": {"category": list(COLORS), "ramp": RAMP, "heatmap": RAMP},
    "mark": {"color": BLUE},
    "rule": {"color": INK},
    "text": {"color": INK, "fontSize": 12},
    "line": {"strokeWidth": 2},
    "view": {"stroke": None},
    "title": {"color": INK, "fontSize": 13, "fontWeight": 600, "anchor": "start", "frame": "group"},
    "axis": {
        **dict.fromkeys(["labelColor", "titleColor"], INK),
        **dict.fromkeys(["domainColor", "tickColor", "gridColor"], GREY),
        "labelFontSize": 12,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "gridOpacity": 0.2,
    },
    "axisQuantitative": {"tickCount": 6},
    "legend": {
        **dict.fromkeys(["labelColor", "titleColor"], INK),
        "orient": "top",
        "direction": "horizontal",
        "labelFontSize": 12,
        "labelLimit": 300,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
    },
}

# A picture cannot follow the theme. So its paper is clear, and its ink is the grey that stands out
# as much from white as from black.
_PICTURE_INK = "#737982"
_MATPLOTLIB_STYLE: dict[Any, Any] = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _PICTURE_INK),
    **dict.fromkeys(["figure.facecolor", "axes.facecolor"], "none"),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "font.size": 10.5,
    "grid.alpha": 0.2,
    "grid.color": GREY,
    "legend.fontsize": 10,
    "lines.linewidth": 1.8,
}

# JupyterLab gives a chart's container no width of its own, and none at all in a background tab.
# So charts are drawn at a fixed size, as SVG, and these rules fit them and drawings to the column.
# The next two reword its complaint about a widget whose kernel is gone. An untrusted notebook loses
# its styles, so only there is the note seen.
JUPYTER_STYLE = """<style>
.jp-OutputArea-output.vega-embed, .jp-OutputArea-output .vega-embed {
  display: block; box-sizing: border-box; width: 100%; max-width: 60rem;
}
.jp-OutputArea-output svg.marks { width: 100%; height: auto; max-height: 36rem; }
.jp-OutputArea-output.jp-RenderedSVG img { max-width: 100%; height: auto; }
.jp-OutputArea-output .vega-bind { margin: 0.3rem 0; }
.jp-OutputArea-output .vega-bind :is(input, select) { margin: 0 0.4rem; vertical-align: middle; }
.jp-OutputArea-output[data-mime-type*="widget-view"]:not(:has(*)) { font-size: 0; }
.jp-OutputArea-output[data-mime-type*="widget-view"]:not(:has(*))::after {
  content: "A live figure. Run the chapter down to this cell to get its controls.";
  font: italic var(--jp-content-font-size1) var(--jp-content-font-family);
}
.trainstep-untrusted { display: none; }
</style><p class="trainstep-untrusted"><b>The figures below are still pictures,</b> because this
notebook is not trusted. To get their controls in JupyterLab, run all the cells, or choose
<i>Trust Notebook</i> under <i>View → Activate Command Palette</i>.</p>"""


def start_chapter() -> torch.device:
    """Seed PyTorch, style the figures, and print and return the device: CUDA if there is one."""
    torch.manual_seed(0)
    torch.set_printoptions(precision=3, sci_mode=False)
    matplotlib.rcParams.update(_MATPLOTLIB_STYLE)
    outputs.display({"text/html": JUPYTER_STYLE, "text/plain": ""}, raw=True)
    device = pick_device()
    print(f"Device: {device}")
    return device
