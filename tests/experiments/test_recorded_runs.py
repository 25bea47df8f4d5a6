import random
from functools import partial

import pytest
import torch

from trainstep.data import ParallelText
from trainstep.data.splits import Examples, Splits
from trainstep.errors import TrainstepError
from trainstep.experiments import EXPERIMENTS, load_records, run_experiment
from trainstep.experiments.gpu_set import MEMBERS, run_gpu_set
from trainstep.experiments.memory import peak_bytes
from trainstep.experiments.timing import interleaved_seconds


def invented_corpus(split):
    rng = random.Random(split)

    def sentence():
        return " ".join("".join(rng.choices("abcdef", k=2)) for _ in range(rng.randint(2, 4)))

    pairs = 40 if split == "train" else 4
    return ParallelText(*([sentence() for _ in range(pairs)] for _ in range(2)))


def invented_pictures():
    return Splits.at_random(Examples(torch.randn(40, 1, 28, 28), torch.randint(10, (40,))), 0.2)


def invented_ratings():
    return Splits.at_random(Examples(torch.randint(9, (40, 2)), 5 * torch.rand(40)), 0.2)


INVENTED = {
    "load_multi30k": invented_corpus,
    "load_fashion_mnist": invented_pictures,
    "load_movielens": invented_ratings,
}


@pytest.fixture
def invented_data(monkeypatch):
    for experiment in EXPERIMENTS.values():
        module = experiment.function.partition(":")[0]
        for loader, invented in INVENTED.items():
            monkeypatch.setattr(f"trainstep.experiments.{module}.{loader}", invented, raising=False)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_a_rehearsal_has_the_stored_results_fields(name, tmp_path, invented_data, device):
    record = run_experiment(name, device.type, tmp_path, tiny=True)
    stored = load_records(name)[0]
    assert load_records(name, tmp_path) == [record]
    assert set(record) == set(stored)
    assert set(record["figures"]) == set(stored["figures"])


def test_the_gpu_set_saves_as_it_goes_and_can_be_continued(
    tmp_path, invented_data, monkeypatch, device
):
    def no_ratings():
        raise TrainstepError("no ratings")

    rehearse = partial(run_gpu_set, device.type, tmp_path, tiny=True)
    first = next(rehearse())
    assert list(tmp_path.glob("*.json")) == [first]
    saved = first.read_bytes()
    with pytest.raises(TrainstepError, match=f"not made: {MEMBERS[1]}, "):
        list(rehearse(seconds=0))
    with monkeypatch.context() as patch:
        patch.setattr("trainstep.experiments.studies.row_limits.load_movielens", no_ratings)
        with pytest.raises(TrainstepError, match=r"not made: row-limits\."):
            list(rehearse())
    assert len(list(rehearse())) == len(MEMBERS)
    assert first.read_bytes() == saved
    for name in MEMBERS:
        (record,) = load_records(name, tmp_path)
        assert record["command"] == f"trainstep run gpu-set --device {device.type}"
        assert set(record["figures"]) == set(load_records(name)[0]["figures"])


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_stored_results_come_from_committed_code_and_name_their_hardware(name):
    records = load_records(name)
    assert records[0]["device"] == "cpu"
    for record in records:
        assert record["commit"] is None or "modified" not in record["commit"]
        assert (record["hardware"]["gpu"] is None) == (record["device"] == "cpu")


def test_peak_bytes_counts_what_is_alive_at_once(device):
    def work():
        torch.ones(2**18, device=device)
        return [torch.ones(2**17, device=device) for _ in range(3)]

    assert peak_bytes(work, device) == 3 * 4 * 2**17


def test_rivals_take_turns_after_a_round_of_warming_up():
    calls = []
    rivals = {name: lambda name=name: calls.append(name) for name in "ab"}
    times = interleaved_seconds(rivals, 2, torch.device("cpu"))
    assert calls == list("ababab")
    assert [len(seconds) for seconds in times.values()] == [2, 2]
