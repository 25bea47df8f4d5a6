"""The studies of chapter 17."""

import math
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.toy import tiny_model
from trainstep.data import Batch, copy_corpus
from trainstep.experiments import load_records
from trainstep.experiments.studies import critical_batch
from trainstep.experiments.tuning import compass_search
from trainstep.translation import Learner, Recipe


@pytest.mark.parametrize("trials", [1, 7, 40])
def test_a_compass_search_makes_exactly_its_trials_and_returns_the_best(trials):
    errors = {}

    def error(lr, age):
        errors[lr, age] = math.inf if lr > 6 else abs(math.log(lr / 5)) + abs(math.log(age * 9))
        calls.append(lr)
        return errors[lr, age]

    calls = []
    best = compass_search(error, {"lr": 1.0, "age": 1.0}, {"lr": 2, "age": 3}, trials)
    assert len(calls) == trials
    assert tuple(best.values()) == min(errors, key=errors.get)
    assert (best == pytest.approx({"lr": 5, "age": 1 / 9}, rel=0.05)) == (trials == 40)


def test_a_compass_search_leaves_a_start_that_diverges():
    def error(lr):
        return math.nan if lr > 3 else abs(lr - 1)

    assert compass_search(error, {"lr": 4.0}, {"lr": 2}, trials=5) == {"lr": 1.0}


@pytest.mark.slow
def test_the_noise_terms_average_to_those_of_the_sentences_own_gradients(monkeypatch):
    corpus, model = copy_corpus(3), tiny_model(layers=1)
    learner = Learner(model, replace(Recipe(), label_smoothing=0.0))

    def gradient(row):
        batch = Batch.of(corpus, np.array([row]))
        logits = model.output(model(batch.source, batch.decoder_input))
        loss = F.cross_entropy(logits[0], batch.target[0], reduction="sum")
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])

    class EveryDraw:
        """Stands for a generator, whose seed is a draw written in base 3."""

        def __init__(self, seed):
            self.digits = np.array([seed // 3**place % 3 for place in range(4)])

        def integers(self, _, size):
            return self.digits.reshape(size)

    monkeypatch.setattr(critical_batch, "NOISE_SAMPLE", (2, 2))
    monkeypatch.setattr(np.random, "default_rng", EveryDraw)
    terms = [critical_batch.noise_terms(learner, corpus, seed) for seed in range(81)]
    grads = torch.stack([gradient(row) for row in range(3)])
    exact = [grads.mean(dim=0).square().sum(), grads.var(dim=0, correction=0).sum()]
    found = [np.mean([term[name] for term in terms]) for name in ("signal", "noise")]
    assert found == pytest.approx([x.item() for x in exact], rel=2e-3)


def test_a_batch_holds_its_number_of_sentences_and_an_epoch_each_of_them_once(monkeypatch):
    monkeypatch.setattr(critical_batch, "MICRO_BATCH_TOKENS", 30)
    corpus = copy_corpus(40)
    epoch = list(islice(critical_batch._random_batches(corpus, 10, seed=0), 4))
    assert [sum(len(part.target) for part in parts) for parts in epoch] == [10] * 4
    assert sum(part.tokens for parts in epoch for part in parts) == len(corpus.target.ids)
    assert min(map(len, epoch)) > 1


def test_every_entrant_had_the_same_number_of_trials_and_ran_at_its_best():
    arms = load_records("optimizer-contest")[0]["figures"]["arms"]
    assert len({len(arm["trials"]) for arm in arms}) == 1
    for arm in arms:
        best = min(arm["trials"], key=lambda trial: trial["validation"] or math.inf)
        assert (best["lr"], best["betas"]) == (arm["lr"], arm["betas"])
