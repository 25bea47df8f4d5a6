"""A step with dense gradients is one graph of the plain rule."""

import pytest
import torch
from torch.testing import assert_close

from tests.optim.optimizers import MAKERS, new_weights, weights_in


@pytest.mark.parametrize("name", ["clipped LARS", "LAMB", "SparseAdam", "RowwiseAdam"])
@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)])
def test_a_step_compiles_as_one_graph(name, lr):
    torch.compiler.reset()
    eager, compiled = (MAKERS[name](new_weights()[:2], lr=lr) for _ in range(2))
    step = torch.compile(lambda: compiled.step(), fullgraph=True, backend="aot_eager")
    for _ in range(3):
        for weight, twin in zip(weights_in(eager), weights_in(compiled), strict=True):
            weight.grad = twin.grad = torch.randn_like(weight)
        eager.step(), step()
    assert_close(weights_in(compiled), weights_in(eager))
