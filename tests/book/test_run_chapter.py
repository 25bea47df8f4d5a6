import json
import subprocess
import sys

import pytest

from tests.processes import ENVIRONMENT, ROOT

pytest.importorskip("ipywidgets", reason="needs the book extra")


def run_cells(folder, *sources):
    cells = [{"cell_type": "markdown", "source": ["Not code."]}]
    cells += [{"cell_type": "code", "source": source.splitlines(True)} for source in sources]
    (folder / "sample.ipynb").write_text(json.dumps({"cells": cells}))
    command = [sys.executable, ROOT / "scripts" / "run_chapter.py", folder / "sample.ipynb"]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)


def test_a_failing_cell_is_reported_and_the_next_one_runs(tmp_path):
    result = run_cells(tmp_path, "x = 20", "x / 0", "raise SystemExit", "print(x + 1)")
    assert result.returncode == 1
    for expected in ("sample.ipynb cell 2\n", "x / 0", "ZeroDivisionError", "21\n", "2 of 4 cells"):
        assert expected in result.stdout


def test_source_ranks_and_charts_work_without_jupyter_or_a_chart_converter(tmp_path):
    result = run_cells(
        tmp_path,
        "import sys; sys.modules.update(vl_convert=None, ipykernel=None, nbformat=None)",
        "import altair\nfrom trainstep import notebook as nb, parallel",
        "def doubled():\n    return 2 * parallel.rank()",
        "nb.show(doubled)\nprint(parallel.launch(doubled, 2, backend='gloo'))",
        "nb.show_chart(altair.Chart().mark_point(), alt='one point', caption='A chart.')",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for expected in ("return 2 * parallel.rank()", "[0, 2]", "one point\n"):
        assert expected in result.stdout
