import pytest
import torch
from torch import nn

from trainstep.data.datasets.splits import Examples, Splits
from trainstep.experiments import load_records
from trainstep.experiments.studies.fine_tuning import Size, Task, fine_tuned


def first_step(**options):
    """How far the body and the head move. Adam's first step is as long as the rate."""
    torch.manual_seed(0)
    body = nn.Linear(3, 3)
    examples = Examples(torch.randn(4, 3), torch.arange(4))

    def head(seed):
        torch.manual_seed(seed)
        return nn.Linear(3, 4)

    task = Task(body, head, [Splits(examples, examples, examples)], Size(0, 4, 4, 4, 4, 1))
    after = fine_tuned(task, 0, **options)
    pairs = zip([body, head(0)], after, strict=True)
    return [(new.weight - old.weight).abs().max().item() for old, new in pairs]


def test_the_factors_reach_the_rates_and_adam_cancels_them_on_the_gradients():
    options = {"lr": 0.01, "head_lr": 0.1, "decay": 0.5}
    assert first_step(**options) == pytest.approx([0.005, 0.1], rel=1e-3)
    assert first_step(**options, on_gradients=True) == pytest.approx([0.01, 0.01], rel=1e-3)


def test_factors_on_the_gradients_are_applied():
    """One that takes the gradient far below Adam's ε is not cancelled."""
    assert first_step(lr=0.01, head_lr=1e-14, on_gradients=True)[1] < 1e-4


@pytest.mark.parametrize("study", ["fine-tuning", "fine-tuning-longer"])
def test_every_stored_best_has_no_better_neighbour_on_either_side(study):
    for method, run in load_records(study)[0]["figures"]["runs"].items():
        best, trials = run["best"], run["trials"]
        assert min(trials, key=lambda trial: trial["error"]).items() >= best.items()
        for name, value in best.items():
            line = [t[name] for t in trials if all(t[k] == best[k] for k in best if k != name)]
            assert min(line) < value < max(line), (method, name)
