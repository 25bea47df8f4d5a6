"""The running example of the chapters on sparse Adam: which film will a user rate next?

A film's score is the log of its popularity, plus the product of its row with a weighted mean of the
rows of the user's last films. With rows of zeros the model is the popularity baseline, so whatever
it gains over that is in the rows.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainstep.data.datasets.movielens import Histories
from trainstep.data.datasets.splits import Examples
from trainstep.optim import RowwiseAdam

BAG, WIDTH, BATCH_SIZE, SAMPLED, TOP = 10, 32, 1024, 128, 20
HELD_OUT = 5  # each user's last films are for the test, and as many before them for validation
RECENCY = 0.85  # a film of the bag has this share of the next one's weight
SEEDS = (0, 1, 2)
SCORED_AT_ONCE = 64  # examples; their scores for every film stay in the processor's cache


class HeldOut(NamedTuple):
    bags: Tensor  # (examples, BAG)
    targets: Tensor
    seen: Tensor  # (2, pairs): an example, in order, and a film that its user had already rated


class Task(NamedTuple):
    train: Examples
    validation: HeldOut
    test: HeldOut
    counts: Tensor  # how often each film is the answer in training


class Gain(NamedTuple):
    """A difference of two hit rates in percentage points, and its 95% confidence interval."""

    points: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.points:+z.1f} ({self.low:+.1f} to {self.high:+.1f})"

    @property
    def level(self) -> bool:
        return self.low <= 0 <= self.high


def next_film_task(
    histories: Histories, device: torch.device | str = "cpu", latest: int | None = None
) -> Task:
    """Split each user's history by time, and train on their ``latest`` examples, or on all."""
    later, has_past = histories.later(), histories.earlier() > 0

    def events(start: float, stop: float) -> Tensor:
        return (has_past & (start <= later) & (later < stop)).nonzero().flatten()

    def held_out(chosen: Tensor) -> HeldOut:
        parts = *histories.examples(chosen, BAG), histories.seen_before(chosen)
        return HeldOut(*(part.to(device) for part in parts))

    train = histories.examples(events(2 * HELD_OUT, 2 * HELD_OUT + (latest or math.inf)), BAG)
    return Task(
        Examples(train.inputs.to(device), train.targets.to(device)),
        held_out(events(HELD_OUT, 2 * HELD_OUT)),
        held_out(events(0, HELD_OUT)),
        train.targets.bincount(minlength=int(histories.items.max()) + 1).to(device),
    )


class NextFilm(nn.Module):
    """Two rows for each film: one for when it is in the bag, and one for when it is a candidate."""

    popularity: Tensor
    shares: Tensor  # of the bag's mean, from the latest film back

    def __init__(self, task: Task, seed: int = 0, *, sparse: bool = True) -> None:
        super().__init__()
        generator, self.sparse = torch.Generator().manual_seed(seed), sparse
        self.watched, self.candidates = (
            nn.Parameter(0.01 * torch.randn(len(task.counts), WIDTH, generator=generator))
            for _ in range(2)
        )
        self.register_buffer("popularity", task.counts + 1.0)
        shares = RECENCY ** torch.arange(BAG)
        self.register_buffer("shares", shares / shares.sum(), persistent=False)
        self.to(task.counts.device)

    def taste(self, bags: Tensor) -> Tensor:
        shares = self.shares.expand(bags.shape)
        return F.embedding_bag(
            bags, self.watched, mode="sum", sparse=self.sparse, per_sample_weights=shares
        )

    def forward(self, bags: Tensor) -> Tensor:
        """Every film's score."""
        return torch.addmm(self.popularity.log(), self.taste(bags), self.candidates.T)

    def loss(self, batch: Examples, sampled: Tensor) -> Tensor:
        """A softmax over the answer and the ``sampled`` films.

        Those are drawn by popularity, and correcting for that cancels the score's first term.
        """
        taste = self.taste(batch.inputs)
        rows = F.embedding(torch.cat([batch.targets, sampled]), self.candidates, sparse=self.sparse)
        answers, others = rows.split([len(taste), len(sampled)])
        logits = torch.cat([(taste * answers).sum(dim=1, keepdim=True), taste @ others.T], dim=1)
        return F.cross_entropy(logits, torch.zeros_like(batch.targets))


def hit_rate(score: Callable[[Tensor], Tensor], held_out: HeldOut) -> float:
    """The share of answers in the ``TOP`` unseen films by ``score(bags)``. A tie or NaN loses."""
    return _hits(score, held_out).double().mean().item()


def user_hits(score: Callable[[Tensor], Tensor], held_out: HeldOut) -> list[int]:
    """How many of each user's ``HELD_OUT`` answers are hits."""
    return _hits(score, held_out).view(-1, HELD_OUT).sum(dim=1).tolist()


def paired_gain(run: Mapping[str, Any], rival: Mapping[str, Any]) -> Gain:
    """One recorded run's lead over another, by a paired bootstrap over the users.

    A run's ``"by_user"`` has a hexadecimal digit for each user: their hits, summed over ``SEEDS``.

    >>> print(paired_gain({"by_user": "3f69"}, {"by_user": "0c36"}))
    +20.0 (+20.0 to +20.0)
    """
    pairs = zip(run["by_user"], rival["by_user"], strict=True)
    leads = torch.tensor([int(a, 16) - int(b, 16) for a, b in pairs], dtype=torch.float64)
    leads *= 100 / (HELD_OUT * len(SEEDS))
    draws = torch.randint(
        len(leads), (2000, len(leads)), generator=torch.Generator().manual_seed(0)
    )
    ends = leads[draws].mean(dim=1).quantile(leads.new_tensor([0.025, 0.975]))
    return Gain(leads.mean().item(), *ends.tolist())


def popularity_hit_rate(task: Task, held_out: HeldOut) -> float:
    return hit_rate(lambda bags: task.counts.float().expand(len(bags), -1), held_out)


def film_steps(
    model: NextFilm, optimizer: Any, task: Task, epochs: int, seed: int = 0
) -> Iterator[bool]:
    """Train, on the same batches anywhere. After each step, yield whether it ended an epoch.

    ``optimizer`` is anything with a ``step()``. The gradients are cleared for it.
    """
    generator, count = torch.Generator().manual_seed(seed), task.train.batch_count(BATCH_SIZE)
    for _ in range(epochs):
        draws = model.popularity.cpu().multinomial(count * SAMPLED, True, generator=generator)
        samples = draws.to(task.counts.device).view(count, SAMPLED)
        for number, batch in enumerate(task.train.batches(BATCH_SIZE, generator)):
            model.zero_grad()
            model.loss(batch, samples[number]).backward()
            with torch.sparse.check_sparse_tensor_invariants(False):  # or torch's Adagrad warns
                optimizer.step()
            yield number + 1 == count


def nearest_films(rows: Tensor, film: int, among: Tensor, count: int = 5) -> list[int]:
    """The other films, of those that the mask ``among`` allows, nearest to this one by cosine."""
    cosines = F.cosine_similarity(rows.detach(), rows.detach()[film, None]).masked_fill(~among, -2)
    cosines[film] = -2
    return cosines.topk(count).indices.tolist()


class HalfTables:
    """``RowwiseAdam`` on bfloat16 copies of the tables, which overwrite them after every step.

    It saves no memory. It shows what the storage alone does to training.

    >>> table = nn.Parameter(torch.tensor([[1.0], [0.0]]))
    >>> table.grad = torch.ones(2, 1)
    >>> HalfTables([table], lr=2**-10, backend="torch").step()
    >>> table.flatten().tolist() == [1, -(2**-10)]  # the step is lost on the larger weight
    True
    """

    def __init__(self, tables: Iterable[Tensor], **options: Any) -> None:
        self.pairs = [(table, nn.Parameter(table.detach().bfloat16())) for table in tables]
        self.optimizer = RowwiseAdam([stored for _, stored in self.pairs], **options)

    @torch.no_grad()
    def step(self) -> None:
        for table, stored in self.pairs:
            stored.grad = None if table.grad is None else table.grad.bfloat16()
        self.optimizer.step()
        for table, stored in self.pairs:
            table.copy_(stored)


@torch.no_grad()
def _hits(score: Callable[[Tensor], Tensor], held_out: HeldOut) -> Tensor:
    bags, targets, (examples, seen) = held_out
    starts = range(0, len(bags), SCORED_AT_ONCE)
    pairs = (examples // SCORED_AT_ONCE).bincount().tolist()
    ranks = []
    for start, rows, films in zip(starts, examples.split(pairs), seen.split(pairs), strict=True):
        scores = score(bags[start : start + SCORED_AT_ONCE])
        answers = scores.gather(1, targets[start : start + SCORED_AT_ONCE, None])
        behind = torch.lt(scores, answers, out=scores.new_empty(scores.shape))  # faster than bool
        behind[rows - start, films] = 1
        ranks.append(scores.size(1) - behind.sum(dim=1))
    return torch.cat(ranks) <= TOP
