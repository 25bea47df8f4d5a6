import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from trainstep.data.datasets.splits import Examples, Splits
from trainstep.experiments.classifier import convolutional_network, mlp, unevenly_scaled
from trainstep.experiments.studies import large_batches
from trainstep.experiments.studies.large_batches import Task


def test_uneven_scales_leave_the_outputs_alone():
    model, inputs = mlp(4, 8, 8, 3), torch.randn(5, 4)
    outputs, first = model(inputs), model[1].weight.clone()
    unevenly_scaled(model, [0.25, 16, 0.25])
    torch.testing.assert_close(model(inputs), outputs)
    torch.testing.assert_close(model[1].weight, first / 4)


def test_the_network_for_gpu_runs_fits_the_whole_pictures():
    assert convolutional_network(64)(torch.zeros(2, 1, 28, 28)).shape == (2, 10)


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        ("SGD", {}, [1.8, 8.4]),
        ("clipped SGD", {"longest_step": 1.0}, [2.4, 9.2]),
        ("one ratio", {}, [3 - 0.012 * 109**0.5, 10 - 0.016 * 109**0.5]),
        ("LARS", {}, [2.94, 9.8]),
        ("LARS on matrices", {"vector_lr": 0.5}, [2.94, 9.6]),
        ("clipped LARS", {"min_ratio": 0.06, "max_ratio": 0.1}, [2.928, 9.84]),
    ],
)
def test_each_method_takes_the_step_that_its_name_promises(method, options, expected):
    weights = [nn.Parameter(torch.tensor([[3.0]])), nn.Parameter(torch.tensor([10.0]))]
    weights[0].grad, weights[1].grad = torch.tensor([[0.6]]), torch.tensor([0.8])
    large_batches._make_optimizer(weights, method, lr=2.0, age=1.0, **options).step()
    assert parameters_to_vector(weights).tolist() == pytest.approx(expected)


def test_one_ratio_on_matrices_is_shared_by_them():
    weights = [nn.Parameter(torch.tensor(x)) for x in ([[3.0]], [[4.0]], [10.0])]
    for weight, grad in zip(weights, (0.8, 0.6, 7.0), strict=True):
        weight.grad = torch.full_like(weight, grad)
    large_batches._make_optimizer(weights, "one ratio on matrices", 2.0, 1.0, vector_lr=0.5).step()
    assert parameters_to_vector(weights).tolist() == pytest.approx([2.92, 3.94, 6.5])


def test_batch_norm_is_scored_with_the_statistics_of_the_final_weights():
    examples = Examples(torch.randn(64, 1, 14, 14) + 3, torch.randint(10, (64,)))
    task = Task("", Splits(examples, examples, examples), lambda: convolutional_network(4), 32)
    model, _ = large_batches._trained(task, "SGD", seed=0, rise=1.0, lr=0.5, age=1.0)
    torch.testing.assert_close(model[1].running_mean, model[0](examples.inputs).mean((0, 2, 3)))
