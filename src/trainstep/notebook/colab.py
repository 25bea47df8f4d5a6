"""Charts for Colab, which is sent HTML where JupyterLab is sent a Vega-Lite specification."""

import json
import sys
import uuid
from typing import Any


class ScriptSafeEncoder(json.JSONEncoder):
    """JSON in which no text can close the ``<script>`` element that holds it."""

    def encode(self, o: Any) -> str:
        return super().encode(o).replace("<", r"\u003c")


def in_colab() -> bool:
    return "google.colab" in sys.modules


def chart_html(spec: dict[str, Any]) -> str:
    """What Altair itself sends Colab. The reader's browser fetches Vega's scripts."""
    import altair
    from altair.utils.html import spec_to_html

    return spec_to_html(
        spec,
        mode="vega-lite",
        vega_version=altair.VEGA_VERSION,
        vegaembed_version=altair.VEGAEMBED_VERSION,
        vegalite_version=altair.VEGALITE_VERSION,
        output_div=f"chart-{uuid.uuid4().hex}",
        embed_options={"renderer": "svg"},
        json_kwds={"cls": ScriptSafeEncoder},
        template="universal",
    )
