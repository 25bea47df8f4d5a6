"""Execute chapters in place, with their claims strict, and store them in a form fit for review."""

import base64
import json
import os
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

README_FIGURE = Path(__file__).parents[1] / "book" / "readme.png"


def compact_text(notebook: nbformat.NotebookNode) -> str:
    """The usual JSON, but with each chart on one line instead of hundreds."""
    stored, charts = json.loads(nbformat.writes(notebook)), {}
    for cell in stored["cells"]:
        for data in (output.get("data", {}) for output in cell.get("outputs", [])):
            for kind in (kind for kind in data if "vegalite" in kind):
                place = f"\0chart {len(charts)}"
                charts[json.dumps(place)] = json.dumps(data[kind], ensure_ascii=False)
                data[kind] = place
    text = json.dumps(stored, indent=1, ensure_ascii=False)
    for place, chart in charts.items():
        text = text.replace(place, chart)
    return text + "\n"


def execute(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook,
        timeout=None,
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
        resources={"metadata": {"path": path.parent}},
    )
    client.execute()
    for cell in notebook.cells:
        tags = set(cell.metadata.get("tags", []))
        if tags & {"hide-input", "remove-input"} and "comparison" not in tags:
            cell.metadata["jupyter"] = {"source_hidden": True}  # JupyterLab ignores the tags
        for output in cell.get("outputs", []):  # a widget dies with its kernel; its picture stays
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
        if "readme-figure" in tags:
            README_FIGURE.write_bytes(base64.b64decode(cell.outputs[0].data["image/png"]))
    path.write_text(compact_text(notebook), encoding="utf-8")


if __name__ == "__main__":
    os.environ.setdefault("TRAINSTEP_STRICT", "1")
    for name in sys.argv[1:]:
        started = time.perf_counter()
        execute(Path(name))
        print(f"{name}: {time.perf_counter() - started:.0f} s")
