from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from tests.experiments.test_next_film import FILMS, invented_histories
from trainstep.experiments.film_rivals import Prodigy, RowwiseAdagrad, counting
from trainstep.experiments.next_film import next_film_task
from trainstep.experiments.studies import films
from trainstep.experiments.studies.films import Trial, train, tuned_counting


@pytest.fixture(scope="module")
def task():
    return next_film_task(invented_histories())


@pytest.mark.parametrize(("best", "last"), [(4, 8), (12, 18)])  # counted in checks
def test_a_run_stops_early_and_tests_the_weights_that_validated_best(task, monkeypatch, best, last):
    rising = [0.01 * check for check in range(best - 3)]
    curve, weights = [*rising, 0.3, 0.2, 0.4, 0.4, *[0.39] * (last - best - 1)], []

    def scripted(model, held_out):
        weights.append(model.watched.detach().clone())
        return [*curve, "tested"][len(weights) - 1]

    monkeypatch.setattr(films, "hit_rate", scripted)
    monkeypatch.setattr(films, "user_hits", scripted)
    found = train(task, Trial("RowwiseAdam", {"lr": 0.02}), 0, every=4, most=100)
    assert found == {"curve": curve, "epoch": 4 * best, "validation": 0.4, "hits": "tested"}
    assert [n for n, each in enumerate(weights) if torch.equal(weights[-1], each)] == [
        best - 1,
        last,
    ]


def test_with_patience_enough_a_run_outlasts_a_dip(task, monkeypatch):
    curve = [0.3, *[0.2] * 8, 0.4]
    scores = iter(curve)
    monkeypatch.setattr(films, "hit_rate", lambda *_: next(scores))
    found = train(task, Trial("RowwiseAdam", {"lr": 0.02}), 0, every=4, most=40, patience=40)
    assert (found["curve"], found["epoch"]) == (curve, 40)


def test_counting_equals_a_tally_of_pairs(task):
    tally, popularity = Counter(), (task.counts + 1).tolist()
    for bag, answer in zip(*(part.tolist() for part in task.train), strict=True):
        for age, film in enumerate(bag):
            tally[film, answer] += 0.9**age
            tally[answer, film] += 0.4 * 0.9**age
    bag = task.test.bags[7].tolist()
    expected = [
        sum(0.7**age * tally[film, other] / popularity[film] ** 0.5 for age, film in enumerate(bag))
        / popularity[other] ** 0.2
        for other in range(FILMS)
    ]
    score = counting(task, recency=0.7, nearness=0.9, backward=0.4, watched=0.5, candidate=0.2)
    torch.testing.assert_close(score(torch.tensor([bag]))[0], torch.tensor(expected))


def test_tuned_counting_finds_the_film_that_follows(task):
    found = tuned_counting(task, trials=3)
    assert found["test"][0] > 0.9
    hits = sum(int(digit, 16) for digit in found["by_user"])
    assert hits / (3 * len(task.test.targets)) == pytest.approx(found["test"][0], abs=1e-4)


def test_rowwise_adagrad_equals_fbgemms():
    ops = pytest.importorskip(
        "fbgemm_gpu.split_table_batched_embeddings_ops_training", reason="needs the bench extra"
    )
    theirs = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(9, 4, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.1,
        device="cpu",
    )
    w = theirs.split_embedding_weights()[0].clone().requires_grad_()
    ours = RowwiseAdagrad([w], lr=0.1)
    for _ in range(10):
        ids, arriving = torch.randint(8, (6,)), torch.randn(6, 4)
        theirs(ids, torch.arange(7)).backward(arriving)
        w.grad = None
        F.embedding(ids, w, sparse=True).backward(arriving)
        ours.step()
    torch.testing.assert_close(w.detach(), theirs.split_embedding_weights()[0])


def after_a_descent(make):
    """Two small tables after 40 steps toward a moving goal, under a falling schedule."""
    tables = [torch.tensor([row], dtype=torch.float64) for row in ([0.5, -1.0], [2.0])]
    optimizer = make(tables)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 50)
    for step in range(40):
        for w in tables:
            w.grad = w**3 - 3 + step % 4
        optimizer.step()
        scheduler.step()
    return torch.cat(tables, dim=1)[0].tolist()


def test_prodigy_ends_where_its_authors_code_does():
    # From prodigyopt 1.1.2, with Prodigy(tables, d0=1e-4, d_coef=0.7).
    theirs = [0.996179011, 1.239925439, 1.208567421]
    assert after_a_descent(lambda tables: Prodigy(tables, 1e-4, 0.7)) == pytest.approx(theirs)


@pytest.mark.parametrize("kind", [RowwiseAdagrad, Prodigy])
def test_a_rivals_cap_shortens_only_the_long_rows(kind):
    free, capped = (torch.tensor([[3.0, 4.0], [0.3, 0.4]]) for _ in range(2))
    for w, cap in (free, None), (capped, 2.0):
        w.grad = torch.ones(2, 2).to_sparse(1)
        kind([w], 0.1, max_norm=cap).step()
    torch.testing.assert_close(capped, torch.stack([2 * free[0] / free[0].norm(), free[1]]))
