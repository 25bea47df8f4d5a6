"""Altair charts that work alike in JupyterLab, in Colab and on a page with no kernel.

Their controls need no kernel either: the chapter's code runs beforehand, once for every setting.
"""

import csv
import io
import itertools
import json
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import altair as alt
from altair.utils.html import spec_to_html

from trainstep.notebook.outputs import can_make_stills, in_colab, picture, publish
from trainstep.notebook.style import CHART_CONFIG, COLORS, METHOD_COLORS

Row = Mapping[str, Any]
DIGITS = 4
Spec = dict[str, Any]
CHART_TYPE = "application/vnd.vegalite.v5+json"  # JupyterLab ignores the v6 type
VEGA_LITE_VERSION = "6.4"
WIDTH, PANEL_GAP, TALLEST_TO_SCALE = 640, 60, 400
CHANNELS = "color", "fill", "stroke", "opacity", "shape", "size", "strokeDash"
MOST_BUTTONS, MOST_BUTTON_TEXT = 7, 48
VEGA_SIGNALS = {"width", "height", "padding", "background", "autosize", "cursor", "datum", "event"}
JAVASCRIPT_WORDS = {
    "case",
    "const",
    "default",
    "delete",
    "function",
    "new",
    "switch",
    "this",
    "var",
}


def chart(rows: Any, digits: int = DIGITS) -> alt.Chart:
    """An Altair chart over a list of dicts or a DataFrame, to ``digits`` significant digits."""
    return alt.Chart(_inline_data(_rounded_rows(rows, digits)))


class Control:
    """A slider over evenly spaced numbers, or buttons or a menu for any other ``values``.

    A dict of values gives each its label. ``value`` is chosen at first, or else the first one.
    """

    def __init__(
        self, label: str, values: Iterable[Any] | Mapping[str, Any], value: Any = None
    ) -> None:
        self.label = label
        # From what the page shows to what the chapter's code receives.
        self.choices: dict[Any, Any]
        if isinstance(values, Mapping):
            self.choices = dict(values)
        else:
            given = [item.item() if hasattr(item, "item") else item for item in values]
            numeric = all(map(_is_number, given))
            self.choices = {_rounded(item, 10) if numeric else str(item): item for item in given}
        # A reader who edits the values need not edit ``value`` too.
        matches = (shown for shown, item in self.choices.items() if value in (shown, item))
        self.first = next(matches, next(iter(self.choices)))

    def step(self) -> float | None:
        """The distance between the values, if they suit a slider."""
        shown = list(self.choices)
        if len(shown) < 3 or not all(map(_is_number, shown)):
            return None
        gaps = [high - low for low, high in itertools.pairwise(shown)]
        even = gaps[0] > 0 and all(math.isclose(gap, gaps[0], rel_tol=1e-7) for gap in gaps)
        return _rounded(gaps[0], 8) if even else None

    def param(self, name: str) -> alt.Parameter:
        """This control as an Altair parameter, which expressions know as ``name``."""
        if name in VEGA_SIGNALS | JAVASCRIPT_WORDS:
            raise ValueError(f"charts use the name {name!r} themselves: call the control otherwise")
        shown, label = list(self.choices), self.label
        binding: alt.Binding
        if step := self.step():
            binding = alt.binding_range(min=shown[0], max=shown[-1], step=step, name=label)
        elif len(shown) <= MOST_BUTTONS and len("".join(map(str, shown))) <= MOST_BUTTON_TEXT:
            binding = alt.binding_radio(options=shown, name=label)
        else:
            binding = alt.binding_select(options=shown, name=label)
        return alt.param(name=name, value=self.first, bind=binding)

    def condition(self, name: str) -> str:
        if step := self.step():  # a browser's slider may be off in the last digits
            return f"abs(datum.{name} - {name}) < {step / 2}"
        return f"datum.{name} === {name}"


def explore(compute: Callable[..., Any], /, **controls: Control) -> alt.Chart:
    """Call ``compute`` at every setting of the controls, and chart the rows of the chosen one.

    ``compute`` takes the controls' names, and returns a list of dicts or a DataFrame. Each name is
    also a column of the chart, and a signal for its expressions.
    """
    params = [control.param(name) for name, control in controls.items()]
    rows = []
    for chosen in itertools.product(*(control.choices for control in controls.values())):
        setting = dict(zip(controls, chosen, strict=True))
        arguments = {name: controls[name].choices[shown] for name, shown in setting.items()}
        rows += [row | setting for row in _rounded_rows(compute(**arguments), DIGITS)]
    shown_now = " && ".join(control.condition(name) for name, control in controls.items())
    return alt.Chart(_inline_data(rows)).transform_filter(shown_now).add_params(*params)


def show_chart(
    chart: Any,
    *,
    alt: str,
    caption: str,
    height: int = 260,
    number: str | None = None,
    equal_axes: bool = False,
) -> None:
    """Display a single or layered Altair chart, or a list of them as panels that share controls.

    With ``equal_axes``, a unit is as long on both axes, and that decides the height.
    """
    charts = chart if isinstance(chart, list) else [chart]
    spec = _chart_spec(charts, height, equal_axes) | {"description": alt}
    if in_colab():  # which would show a still picture in the chart's place
        publish(picture(None, alt) | {"text/html": _chart_html(spec)}, {}, number, caption)
        return
    as_svg = {CHART_TYPE: {"embed_options": {"renderer": "svg", "actions": False}}}
    publish(picture(_png_of_chart(spec), alt) | {CHART_TYPE: spec}, as_svg, number, caption)


def _rounded(value: Any, digits: int) -> Any:
    """A plain Python value. What cannot be drawn, such as a diverged loss, leaves a gap."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_rounded(item, digits) for item in value]
    if not isinstance(value, float):
        return value
    if not math.isfinite(value):
        return None
    value = float(f"{value:.{digits}g}")
    return int(value) if value.is_integer() and abs(value) < 1e9 else value


def _rounded_rows(rows: Any, digits: int) -> list[dict[str, Any]]:
    records = rows.to_dict("records") if hasattr(rows, "columns") else rows
    return [{name: _rounded(value, digits) for name, value in row.items()} for row in records]


def _column_type(values: Iterable[Any]) -> str | None:
    """How Vega should parse a column, or ``None`` if CSV would lose something."""
    kinds = {type(value) for value in values}
    if kinds <= {int, float, type(None)}:
        return "number"
    return "string" if kinds == {str} else None


def _inline_data(rows: list[dict[str, Any]]) -> alt.InlineData:
    names = list(dict.fromkeys(name for row in rows for name in row))
    types = {name: _column_type(row.get(name) for row in rows) for name in names}
    if not rows or None in types.values():
        return alt.InlineData(values=rows)
    text = io.StringIO()
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    numbers: Any = {name: kind for name, kind in types.items() if kind == "number"}
    layout = alt.CsvDataFormat(type="csv", parse=numbers)
    return alt.InlineData(values=text.getvalue(), format=layout)


def rows_of(dataset: str | list[Row]) -> list[Row]:
    return list(csv.DictReader(io.StringIO(dataset))) if isinstance(dataset, str) else dataset


def _views(spec: Spec) -> Iterator[Spec]:
    """A specification, and every layer and panel inside it."""
    yield spec
    for part in spec.get("layer", []) + spec.get("concat", []):
        yield from _views(part)


def _method_channels(spec: Spec) -> list[Spec]:
    channels = (
        view.get("encoding", {}).get(name) or {}
        for view in _views(spec)
        for name in ("color", "fill", "stroke")
    )
    return [channel for channel in channels if channel.get("field") == "method"]


def _methods_in(panel: Spec, datasets: Mapping[str, Any]) -> list[str]:
    names = []
    for view in _views(panel):
        rows = rows_of(datasets.get(view.get("data", {}).get("name"), []))
        names += [row["method"] for row in rows if row.get("method")]
        for transform in view.get("transform", []):
            if "fold" in transform and "method" in transform.get("as", []):
                names += transform["fold"]
    return list(dict.fromkeys(names))


def _colors_of(methods: list[str]) -> list[str]:
    """A reader's own methods get the colours that the book's leave free."""
    taken = {METHOD_COLORS.get(method) for method in methods}
    free = itertools.chain((c for c in COLORS if c not in taken), itertools.cycle(COLORS))
    return [METHOD_COLORS.get(method) or next(free) for method in methods]


def _color_methods(panel: Spec, datasets: Mapping[str, Any]) -> None:
    """The legend lists the methods in the panel's data, unless its scale has a ``domain``."""
    channels = _method_channels(panel)
    scales = [channel.get("scale") or {} for channel in channels]
    if not channels or any({"range", "scheme"} & set(scale) for scale in scales):
        return
    given = [scale["domain"] for scale in scales if "domain" in scale]
    if methods := given[0] if given else _methods_in(panel, datasets):
        for channel in channels:
            channel["scale"] = {"domain": methods, "range": _colors_of(methods)}
            channel.setdefault("title", None)


class _ScriptSafeEncoder(json.JSONEncoder):
    """JSON in which no text can close the ``<script>`` element that holds it."""

    def encode(self, o: Any) -> str:
        return super().encode(o).replace("<", r"\u003c")


def _chart_html(spec: dict[str, Any]) -> str:
    """What Altair itself sends Colab. The reader's browser fetches Vega's scripts."""
    return spec_to_html(
        spec,
        mode="vega-lite",
        vega_version=alt.VEGA_VERSION,
        vegaembed_version=alt.VEGAEMBED_VERSION,
        vegalite_version=alt.VEGALITE_VERSION,
        output_div=f"chart-{uuid.uuid4().hex}",
        embed_options={"renderer": "svg"},
        json_kwds={"cls": _ScriptSafeEncoder},
        template="universal",
    )


def _limits(panel: Spec, axis: str) -> tuple[float, float] | None:
    """The ends of an axis of numbers, if the chapter has fixed them."""
    for view in _views(panel):
        channel = view.get("encoding", {}).get(axis, {})
        domain = (channel.get("scale") or {}).get("domain")
        if channel.get("type") == "quantitative" and isinstance(domain, list):
            return min(domain), max(domain)
    return None


def _span(panel: Spec, axis: str) -> float:
    if limits := _limits(panel, axis):
        return limits[1] - limits[0]
    raise ValueError(f"equal_axes needs the range of {axis}: give it .scale(domain=[low, high])")


def _marks(view: Spec, data: Spec, encoding: Spec) -> Iterator[tuple[Spec, Spec, Spec]]:
    """Each layer's mark, data and encoding, of which it may inherit the last two."""
    data, encoding = view.get("data", data), encoding | view.get("encoding", {})
    if "mark" in view:
        yield view["mark"], data, encoding
    for layer in view.get("layer", []):
        yield from _marks(layer, data, encoding)


def _clip_strays(panel: Spec, datasets: Mapping[str, Any]) -> None:
    """Vega makes room for a mark beyond a fixed axis, so one wild value would dwarf the plot.

    Other marks stay unclipped, so that a dot on the edge is whole.
    """
    for axis in "xy":
        if not (limits := _limits(panel, axis)):
            continue
        for mark, data, encoding in _marks(panel, {}, {}):
            rows = rows_of(datasets.get(data.get("name", ""), []))
            fields = [encoding.get(name, {}).get("field") for name in (axis, f"{axis}2")]
            values = (row.get(field) for row in rows for field in fields)
            numbers = (float(value) for value in values if value not in (None, ""))
            if not all(limits[0] <= number <= limits[1] for number in numbers):
                mark.setdefault("clip", True)


def _with_short_names(spec: Spec) -> Spec:
    """Altair names data by their hash, so that one changed digit would change every mention."""
    names = {name: f"data-{number}" for number, name in enumerate(spec["datasets"], start=1)}
    text = json.dumps(spec)
    for name, short in names.items():
        text = text.replace(json.dumps(name), json.dumps(short))
    return json.loads(text)


def _chart_spec(charts: list[Any], height: int, equal_axes: bool) -> Spec:
    """One specification of fixed size. The site fits it to the page, and Jupyter scales it."""
    panels = [chart.to_dict() for chart in charts]
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    width = (WIDTH - PANEL_GAP * (columns - 1)) // columns
    shared: Spec = {"$schema": panels[0]["$schema"], "config": CHART_CONFIG, "datasets": {}}
    if equal_axes:
        aspect = _span(panels[0], "y") / _span(panels[0], "x")
        width = min(width, round(TALLEST_TO_SCALE / aspect))
        height = round(width * aspect)
        shared["usermeta"] = {"aspect": round(aspect, 5)}
    params: Spec = {}
    for panel in panels:
        del panel["$schema"]
        panel.pop("config", None)
        shared["datasets"] |= panel.pop("datasets", {})
        params |= {param["name"]: param for param in panel.pop("params", [])}
        panel |= {"width": width, "height": height}
        _color_methods(panel, shared["datasets"])
        _clip_strays(panel, shared["datasets"])
    if params:
        shared["params"] = list(params.values())
    if len(panels) == 1:
        return _with_short_names(panels[0] | shared)
    apart = {"scale": dict.fromkeys(CHANNELS, "independent")}
    return _with_short_names({"concat": panels, "columns": columns, "resolve": apart} | shared)


def _png_of_chart(spec: Spec) -> bytes | None:
    if not can_make_stills():
        return None
    import vl_convert

    return vl_convert.vegalite_to_png(spec | {"background": "white"}, vl_version=VEGA_LITE_VERSION)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
