"""A whole training run: validation, checkpoints and averaging around the update."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from types import FrameType

import numpy as np
import torch
from tqdm import tqdm

from trainstep.data.batches import update_batches
from trainstep.data.corpus import ParallelText
from trainstep.data.tokenizer import Tokenizer
from trainstep.devices import pick_device
from trainstep.errors import DivergenceError, TrainstepError, if_out_of_memory
from trainstep.parallel.ranks import global_sum, on_first_rank, rank, world_size
from trainstep.transformer import Transformer
from trainstep.translation.checkpoint import Checkpoint
from trainstep.translation.learner import Learner, Update
from trainstep.translation.preparation import (
    TOO_MUCH_TEXT,
    encode_within,
    fingerprint_of,
    learn_tokenizer,
    prepare,
    with_new_characters,
)
from trainstep.translation.recipe import DEFAULT_RATES, Recipe
from trainstep.translation.run_folder import RunFolder, lock_run_dir
from trainstep.translation.scoring import bleu, bleu_tokenizer, mean_loss
from trainstep.translation.source_text import SourceStyle
from trainstep.translation.translator import Translator
from trainstep.translation.weights import Weights, average_weights, load_weights, weights_of

log = logging.getLogger(__name__)


def train(
    text: ParallelText,
    out: str | Path,
    recipe: Recipe | None = None,
    *,
    validation: ParallelText | None = None,
    device: str | torch.device = "auto",
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_seconds: float = 60.0,
    start_from: Translator | None = None,
) -> Translator:
    """Train a translator on ``text`` and leave it in the folder ``out``.

    In a process group, call it on every rank with the same arguments.

    Args:
        text: The sentence pairs. Empty and overlong ones are dropped, with a logged warning.
        out: The run's folder. One that holds a run is refused unless resumed or overwritten.
        recipe: Size and settings. ``None`` is the resumed run's recipe, or else the default.
        validation: Pairs to validate on. ``None`` holds some of ``text`` out.
        device: ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.
        resume: Go on from the checkpoint in ``out``, if there is one. Only ``steps`` may change.
        overwrite: Replace the run in ``out`` once the new one is finished. Other files stay.
        checkpoint_seconds: The longest time between checkpoints. Each validation saves one too.
        start_from: A trained translator, whose weights and tokenizer a new run begins with. Its
            shape replaces the recipe's. New characters are added to the copy's vocabulary.
    """
    home, device = RunFolder(out), pick_device(device)
    with ExitStack() as stack:
        folder = on_first_rank(lambda: stack.enter_context(lock_run_dir(home, resume, overwrite)))
        found = on_first_rank(folder.stored_checkpoint) if resume else None
        with if_out_of_memory(TOO_MUCH_TEXT):
            text, validation = prepare(text, validation, found.data_fingerprint if found else None)
            checkpoint = _starting_point(text, validation, recipe, found, start_from)

        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        run = _Run(text, validation, folder, checkpoint, device)
        replacing = folder.path != home.path
        run.announce()
        if replacing:
            log.info("training in %s; the old run stays until this one is finished", folder.path)
        if not found:
            on_first_rank(folder.clear)
        try:
            on_first_rank(run.save)
            run.loop(checkpoint_seconds)
        except BaseException:
            if replacing and not checkpoint.step and not rank():
                folder.remove()  # it has saved no work, and would be resumed in the old run's place
            raise
        load_weights(run.learner.model, on_first_rank(run.finish))
        if replacing:
            on_first_rank(home.adopt_replacement)
    run.learner.model.eval()
    return run.translator


def seed_for(recipe: Recipe, step: int) -> None:
    """Give each step and rank its own random stream, so that a resumed run draws the same masks."""
    torch.manual_seed(np.random.SeedSequence([recipe.seed, step, rank()]).generate_state(1)[0])


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT or SIGTERM sets. A second SIGINT interrupts at once."""
    requested = threading.Event()

    def request_stop(number: int, frame: FrameType | None) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in (signal.SIGINT, signal.SIGTERM):
            previous[number] = signal.signal(number, request_stop)
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _check_resumable(checkpoint: Checkpoint, recipe: Recipe, fingerprint: str) -> None:
    if fingerprint != checkpoint.data_fingerprint:
        raise TrainstepError(
            "cannot resume: the run was started on other sentence pairs. "
            "Give the same files and columns, or choose another --out"
        )
    if recipe.steps < checkpoint.step:
        raise TrainstepError(f"cannot resume to {recipe.steps} steps: {checkpoint.step} are done")
    settings = asdict(replace(checkpoint.recipe, steps=recipe.steps))
    for name, started in reversed(settings.items()):  # the optimizer before the rates that it sets
        if started != getattr(recipe, name):
            raise TrainstepError(
                f"cannot resume with {name} {getattr(recipe, name)}: the run has {started}. "
                "Keep that, or start again with --overwrite, without --resume"
            )


class _Run:
    """Every rank updates; rank 0 alone validates and touches the folder."""

    def __init__(
        self,
        text: ParallelText,
        validation: ParallelText,
        folder: RunFolder,
        checkpoint: Checkpoint,
        device: torch.device,
    ) -> None:
        self.folder, self.checkpoint, self.recipe = folder, checkpoint, checkpoint.recipe
        tokenizer, longest = Tokenizer(checkpoint.tokenizer), self.recipe.max_length
        with if_out_of_memory(TOO_MUCH_TEXT):
            text, self.corpus = encode_within(text, tokenizer, longest, "training")
            self.validation_text, self.validation = encode_within(
                validation, tokenizer, longest, "validation"
            )
        seed_for(self.recipe, step=0)
        model = Transformer(self.recipe.model_config(len(tokenizer))).to(device)
        self.learner = Learner(model, self.recipe)
        self.translator = Translator(
            model, tokenizer, max_length=longest, style=SourceStyle.of(text, self.corpus)
        )
        if checkpoint.weights:
            checkpoint.restore(self.learner)

    def announce(self) -> None:
        model, dtype = self.learner.model, str(self.learner.dtype).removeprefix("torch.")
        size = sum(p.numel() for p in model.parameters())
        log.info(
            "%d pairs, %d parameters, on %s in %s", len(self.corpus), size, model.device, dtype
        )
        log.info("BLEU uses sacreBLEU's %s tokenizer", bleu_tokenizer(self.validation_text.target))
        name, decay = self.recipe.optimizer, self.recipe.weight_decay
        if name in ("lars", "sgd") and decay >= 100 * (usual := DEFAULT_RATES[name].weight_decay):
            log.warning("a weight decay of %g will swamp %s's gradient: try %g", decay, name, usual)

    def loop(self, checkpoint_seconds: float) -> None:
        recipe, learner = self.recipe, self.learner
        updates = update_batches(
            self.corpus, recipe.batch_tokens, recipe.accumulate, recipe.seed, skip=learner.step
        )
        quiet = True if rank() else None  # None: shown on a terminal only
        bar = tqdm(total=recipe.steps, initial=learner.step, unit="step", disable=quiet)
        saved_at = time.monotonic()
        with bar, _deferred_interrupts() as stop:
            while learner.step < recipe.steps:
                started = time.perf_counter()
                seed_for(recipe, learner.step + 1)
                update = learner.update([b.share(rank(), world_size()) for b in next(updates)])
                self.record(update, time.perf_counter() - started, bar)

                due = rank() == 0 and time.monotonic() - saved_at >= checkpoint_seconds
                stopping, due = global_sum(torch.tensor([int(stop.is_set()), int(due)])).tolist()
                if stopping or due or self.validates_now():
                    on_first_rank(self.save)
                    saved_at = time.monotonic()
                if stopping:
                    log.warning(
                        "stopped and saved at step %d: repeat the command to go on "
                        "(`trainstep train` needs --resume, without --overwrite)",
                        learner.step,
                    )
                    raise KeyboardInterrupt

    def validates_now(self) -> bool:
        step = self.learner.step
        return step % self.recipe.validate_every == 0 or step == self.recipe.steps

    def record(self, update: Update, seconds: float, bar: tqdm) -> None:
        if rank():
            return
        step, metrics = self.learner.step, self.checkpoint.metrics
        metrics.add(update, seconds)
        rate = metrics.tokens / metrics.seconds
        bar.set_postfix_str(f"loss {update.loss:.3f}, {rate:,.0f} tokens/s", refresh=False)
        bar.update()
        if self.validates_now():
            loss, score = mean_loss(self.learner.model, self.validation), self.validation_bleu()
            metrics.close_row(step, update, validation_loss=loss, validation_bleu=score)
            metrics.snapshot_steps = [*metrics.snapshot_steps, step][-self.recipe.average_last :]
            bar.clear()
            log.info("step %d: validation loss %.3f, BLEU %.1f", step, loss, score)
        elif step % max(self.recipe.steps // 200, 1) == 0:
            metrics.close_row(step, update)

    def validation_bleu(self) -> float:
        translations = self.translator.translate(
            self.validation_text.source, beam=1, on_cut=lambda *_: None, on_unknown=lambda *_: None
        )
        return bleu(translations, self.validation_text.target).score

    def save(self) -> None:
        if not all(p.isfinite().all() for p in self.learner.model.parameters()):
            raise DivergenceError(
                f"training diverged at step {self.learner.step}: try a lower learning rate"
            )
        self.checkpoint.capture(self.learner)
        self.folder.save(self.checkpoint)
        if self.learner.step and self.validates_now():
            self.folder.plot_metrics(self.checkpoint.metrics)

    def finish(self) -> Weights:
        """Average as many of the last snapshots as validation favours, and save that model."""
        steps = self.checkpoint.metrics.snapshot_steps
        snapshots = self.folder.load_snapshots(step for step in steps if step < self.learner.step)
        snapshots.append(weights_of(self.learner.model))

        def loss_of_last(count: int) -> float:
            load_weights(self.learner.model, average_weights(snapshots[-count:]))
            return mean_loss(self.learner.model, self.validation)

        count = min(range(1, len(snapshots) + 1), key=loss_of_last)
        loss = loss_of_last(count)
        self.translator.save(self.folder.path)
        log.info("saved the mean of the last %d snapshots: validation loss %.3f", count, loss)
        return weights_of(self.learner.model)


def _starting_point(
    text: ParallelText,
    validation: ParallelText,
    recipe: Recipe | None,
    found: Checkpoint | None,
    trained: Translator | None,
) -> Checkpoint:
    """The checkpoint that was ``found``, if it fits; with none, that of a new run."""
    recipe = recipe or (found.recipe if found else Recipe())
    if trained:
        recipe = recipe.shaped_like(trained.model.config)
    fingerprint = fingerprint_of(text, validation)
    if found:
        _check_resumable(found, recipe, fingerprint)
        log.info("resuming at step %d of %d", found.step, recipe.steps)
        ended = found.step > found.recipe.both_ways * found.recipe.steps
        return replace(found, recipe=recipe, one_way=found.one_way or ended)
    if trained:
        tokenizer, weights = with_new_characters(trained, text)
        return Checkpoint(recipe, fingerprint, tokenizer.model, 0, weights)
    pieces = on_first_rank(lambda: learn_tokenizer(text, recipe.vocab_size).model)
    return Checkpoint(recipe, fingerprint, pieces)
