"""Runs pytest's CUDA tests on the stand-in, with the Triton kernels in their interpreter."""

import pytest

from tests.stand_in import NAME, install, kernels

# These score thousands of tokens, which would take the interpreter minutes. They get substitutes.
LARGE = (
    "tests/experiments/",
    "tests/loss/test_chunked.py::test_half_precision_stays_accurate_over_many_chunks",
    "tests/translation/test_trainer.py",
)


def pytest_configure():
    install()


def pytest_report_header():
    return f"cuda:0 is {NAME}"


def pytest_runtest_setup(item):
    kernels.interpreting = not item.nodeid.startswith(LARGE)
    marker = item.get_closest_marker("real_gpu")
    if marker and item.get_closest_marker("cuda"):  # a test's CPU variant needs no GPU
        reason = marker.args[0] if marker.args else marker.kwargs.get("reason", "it is so marked")
        pytest.skip(f"needs a real GPU: {reason}")
