import sys

import pytest

pytest.importorskip("ipywidgets", reason="needs the book extra")

import torch
from IPython.core.interactiveshell import InteractiveShell

from trainstep import notebook as nb
from trainstep.notebook import checks


def test_a_claim_raises_in_the_tests_and_is_a_note_for_a_reader(shown, monkeypatch):
    nb.claim(True, "the loss falls")
    with pytest.raises(AssertionError, match="the loss falls"):
        nb.claim(False, "the loss falls")
    assert shown == []
    monkeypatch.delenv("TRAINSTEP_STRICT")
    nb.claim(False, "the loss falls")
    assert "in which the loss falls." in shown[0]["text/markdown"]


@pytest.mark.parametrize(
    ("yours", "said"),
    [
        ([torch.tensor([[1.0, 2.5]]), 3.0], r"at \[0\]\[0, 1\], yours is 2.5 and .* is 2 \(1 of 2"),
        ([torch.tensor([[1.0, torch.nan]]), 3.0], "yours is nan"),
        ([torch.tensor([[1.0, 2.0]]), 3.00001], r"at \[1\], yours is 3.00001 and .* is 3\."),
        ([None, 3.0], r"at \[0\], yours is None"),
        ([torch.tensor([1.0, 2.0]), 3.0], "shape"),
        ([torch.tensor([[1.0, 2.0]])], "length"),
    ],
)
def test_a_difference_is_named_and_placed(yours, said):
    reference = [torch.tensor([[1.0, 2.0]]), 3.0]
    nb.assert_close(reference, reference, "the step")
    with pytest.raises(AssertionError, match=f"^in the step, .*{said}"):
        nb.assert_close(yours, reference, "the step")


def test_a_failed_comparison_raises_in_the_tests():
    with pytest.raises(AssertionError, match="the step"), nb.comparison("step"):
        nb.assert_close(1.0, 2.0, "the step")


def test_a_reader_is_told_what_differs_and_goes_on(shown, monkeypatch, tmp_path):
    monkeypatch.delenv("TRAINSTEP_STRICT")
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell takes it
    shell = InteractiveShell(ipython_dir=str(tmp_path), user_ns={"nb": nb})
    monkeypatch.setattr(checks, "get_ipython", lambda: shell)
    monkeypatch.setattr(checks, "_differing", set())  # the planted faults leave their names there
    compare = "with nb.comparison('step'):\n    nb.assert_close(step(), 2.0, 'the weight')"

    def said(source, succeeds):
        shown.clear()
        assert shell.run_cell(source).success == succeeds
        return "".join(output["text/markdown"] for output in shown)

    message = said(f"step = lambda: 1.0\n{compare}", True)
    assert "in the weight, yours is 1 and the reference is 2." in message
    assert "go on" in message
    assert "at: step = lambda: 1 / 0" in said(f"step = lambda: 1 / 0\n{compare}", True)
    assert said("step()", False).count("may come from your `step`") == 1
    assert said(f"step = lambda: 2.0\n{compare}", True) == ""
    assert said("1 / 0", False) == ""
    several = "with nb.comparison('a', 'b', 'c'):\n    assert False"
    assert "Your `a`, `b` or `c` fails" in said(several, True)
