"""Runs pytest's CUDA tests on the stand-in, with the Triton kernels in their interpreter."""

import pytest

from tests.stand_in import NAME, install


def pytest_configure():
    install(interpret_kernels=True)


def pytest_report_header():
    return f"cuda:0 is {NAME}"


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("real_gpu")
    if marker and item.get_closest_marker("cuda"):  # a test's CPU variant needs no GPU
        reason = marker.args[0] if marker.args else marker.kwargs.get("reason", "it is so marked")
        pytest.skip(f"needs a real GPU: {reason}")
