import math

import pytest
import torch

from trainstep.optim import lars_ratio


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float16, 1e4),
        (torch.float32, 1e30),
        (torch.float32, 1e-30),
        (torch.float64, 1e200),
        (torch.float64, 1e-200),
    ],
)
def test_norms_survive_extreme_values(dtype, size, device):
    weight = torch.full((100,), size, dtype=dtype, device=device)
    assert lars_ratio(weight, weight / 4, trust=1).item() == pytest.approx(4)


def test_norms_survive_a_very_long_tensor():
    weight, grad = torch.full((2 * 10**7,), 0.1), torch.zeros(2 * 10**7)
    grad[0] = 0.1
    assert lars_ratio(weight, grad, trust=1).item() == pytest.approx(math.sqrt(2e7), rel=1e-7)


def test_lars_ratio_names_mistakes():
    with pytest.raises(ValueError, match=r"min_ratio .* max_ratio"):
        lars_ratio(torch.ones(2), torch.ones(2), min_ratio=2, max_ratio=1)
    with pytest.raises(ValueError, match="grad is"):
        lars_ratio(torch.ones(2), torch.ones(3))
