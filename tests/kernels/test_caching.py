"""Numba's cache on disk: used when it is good, and never when it is stale or damaged."""

import shutil
import subprocess
import sys

import pytest

from tests.processes import ENVIRONMENT, ROOT

SCRIPT = """
import numpy as np
from trainstep.kernels.cpu.numbers import length
assert not length.signatures, "compiled at import"
print(length(np.array([3.0, 4.0])), len(length.stats.cache_hits))
"""


@pytest.fixture
def package(tmp_path):
    """A copy of the library, with a cache of its own."""
    left_out = shutil.ignore_patterns("__pycache__", "experiments", "translation")
    return shutil.copytree(ROOT / "src" / "trainstep", tmp_path / "trainstep", ignore=left_out)


def length_and_hits(package, **environment):
    environment = ENVIRONMENT | {"PYTHONPATH": str(package.parent)} | environment
    environment.pop("NUMBA_CACHE_DIR", None)
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", SCRIPT]
    length, hits = subprocess.check_output(command, env=environment, text=True).split()
    return float(length), int(hits)


def test_a_second_process_loads_from_disk_unless_the_cache_is_damaged_or_stale(package):
    assert [length_and_hits(package) for _ in range(2)] == [(5, 0), (5, 1)]
    for path in package.rglob("*.nb[ic]"):
        path.write_bytes(path.read_bytes()[:40])
    assert [length_and_hits(package) for _ in range(2)] == [(5, 0), (5, 1)]
    with (package / "kernels" / "cpu" / "compiling.py").open("a") as another_file:
        another_file.write("# changed\n")
    assert length_and_hits(package) == (5, 0)


def test_with_nowhere_to_write_it_compiles_all_the_same(package):
    # Files in the folders' places, since permissions do not bind root.
    blocker = package / "kernels" / "cpu" / "__pycache__"
    blocker.touch()
    assert length_and_hits(package, HOME=str(blocker), XDG_CACHE_HOME=str(blocker)) == (5, 0)
    assert not list(package.rglob("*.nbi"))
