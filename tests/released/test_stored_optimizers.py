"""Optimizer state that commit 1d2717c wrote resumes as that commit would have. Never regenerate it.

The files were made by running ``stored_runs.py`` inside ``tests/fixtures/format-1``, with that
commit's ``src`` on the path and torch 2.13. Each holds a run after three steps:

- ``optimizer_states.pt``: the weight, the ``state_dict()``, and the weight after all five steps;
- ``whole_optimizers.pt``: the optimizer objects themselves, pickled by ``torch.save``;
- ``dcp-NAME``: the model and the optimizer, saved by ``torch.distributed.checkpoint``.
"""

from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict
from torch.testing import assert_close

from tests.released.stored_runs import AFTER, DISTRIBUTED, PICKLED, RUNS, start, take_steps

STORED = Path(__file__).parents[1] / "fixtures" / "format-1"


def stored_run(name):
    return torch.load(STORED / "optimizer_states.pt", weights_only=True)[name]


@pytest.mark.parametrize("name", RUNS)
def test_a_state_dict_resumes(name):
    stored, (table, optimizer) = stored_run(name), start(name)
    table.load_state_dict({"weight": stored["weight"]})
    optimizer.load_state_dict(stored["state"])
    assert_close(take_steps(name, optimizer, AFTER), stored["unbroken"])


@pytest.mark.parametrize("name", RUNS)
def test_the_stored_state_matters_to_the_result(name):
    stored, (table, optimizer) = stored_run(name), start(name)
    table.load_state_dict({"weight": stored["weight"]})
    assert (take_steps(name, optimizer, AFTER) - stored["unbroken"]).abs().max() > 0.03


@pytest.mark.parametrize("name", PICKLED)
def test_an_optimizer_pickled_whole_resumes(name):
    optimizer = torch.load(STORED / "whole_optimizers.pt", weights_only=False)[name]
    assert_close(take_steps(name, optimizer, AFTER), stored_run(name)["unbroken"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", DISTRIBUTED)
def test_a_distributed_checkpoint_resumes_by_way_of_one_file(name, tmp_path):
    # dcp.load asks the folder for every option of today's groups, and fails on any added since.
    dcp_to_torch_save(STORED / f"dcp-{name}", tmp_path / "whole.pt")
    saved, (table, optimizer) = torch.load(tmp_path / "whole.pt"), start(name)
    set_optimizer_state_dict(table, optimizer, saved["optimizer"])
    table.load_state_dict(saved["model"])
    assert_close(take_steps(name, optimizer, AFTER), stored_run(name)["unbroken"])
