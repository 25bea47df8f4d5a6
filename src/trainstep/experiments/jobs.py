"""Running commands against a deadline, each in its own process, so that none can stop another."""

import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

POLL_SECONDS = 0.05
GRACE_SECONDS = 4.0  # after Ctrl-C, for saving a checkpoint or printing the failures so far
# Jobs side by side would each start a thread on every core, which spins while it waits.
SHARING = {
    "OMP_NUM_THREADS": "2",
    "MKL_NUM_THREADS": "2",
    "OPENBLAS_NUM_THREADS": "2",
    "OMP_WAIT_POLICY": "PASSIVE",
}


class Status(StrEnum):
    WAITING = "waiting"
    DONE = "done"
    FAILED = "failed"
    STOPPED = "stopped"  # by the deadline
    TOO_LONG = "too long"  # stopped after a fair share of the time, so perhaps hung


@dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[str]
    alone: bool = False  # it is timed, so nothing may run beside it
    cores: int = 1  # that it keeps busy, when it is not alone
    limit: float = float("inf")  # seconds, after which it is taken to have hung
    result: Path | None = None  # the file that it writes, if any
    environment: Mapping[str, str] = field(default_factory=dict)


class Outcome(NamedTuple):
    status: Status
    seconds: float = 0.0


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # a cluster may lend only some of the machine's
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def log_path(job: Job, folder: Path) -> Path:
    return folder / f"{job.name}.log"


class Running:
    """A job's process, in a group of its own so that its children end with it."""

    def __init__(self, job: Job, logs: Path) -> None:
        self.job, self.started = job, time.monotonic()
        self.interrupted: float | None = None
        shared = {} if job.alone else SHARING
        with log_path(job, logs).open("wb") as log:
            self.process = subprocess.Popen(
                job.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **shared, **job.environment},
                process_group=0,
            )

    def send(self, *, kill: bool) -> None:
        if os.name != "posix":
            self.process.kill()
            return
        with suppress(ProcessLookupError, PermissionError):  # the group has already ended
            os.killpg(self.process.pid, signal.SIGKILL if kill else signal.SIGINT)

    def interrupt(self) -> None:
        if self.interrupted is None:
            self.interrupted = time.monotonic()
            self.send(kill=False)

    def has_ended(self) -> bool:
        """Once it has exited or its grace is over, what is left of its group is killed."""
        overdue = self.interrupted and time.monotonic() > self.interrupted + GRACE_SECONDS
        if self.process.poll() is None and not overdue:
            return False
        self.send(kill=True)
        with suppress(subprocess.TimeoutExpired):  # it may be stuck inside the GPU's driver
            self.process.wait(1)
        return True

    def outcome(self, fair_share: float) -> Outcome:
        seconds = time.monotonic() - self.started
        if self.process.returncode == 0:
            status = Status.DONE
        elif self.interrupted is None:
            status = Status.FAILED
        elif self.interrupted - self.started >= min(self.job.limit, fair_share):
            status = Status.TOO_LONG
        else:
            status = Status.STOPPED
        return Outcome(status, round(seconds, 1))


def has_room(job: Job, running: Sequence[Running], cores: int) -> bool:
    if not running:
        return True
    jobs = [job, *(each.job for each in running)]
    return not any(each.alone for each in jobs) and sum(each.cores for each in jobs) <= cores


def run_jobs(
    jobs: Sequence[Job], logs: Path, seconds: float, cores: int
) -> Iterator[tuple[Job, Outcome]]:
    """Start the jobs in order, and yield each as it ends. Nothing is left after ``seconds``."""
    logs.mkdir(parents=True, exist_ok=True)
    closing = time.monotonic() + seconds - GRACE_SECONDS
    waiting = deque(jobs)
    running: list[Running] = []
    try:
        while running or (waiting and time.monotonic() < closing):
            while waiting and time.monotonic() < closing and has_room(waiting[0], running, cores):
                running.append(Running(waiting.popleft(), logs))
            time.sleep(POLL_SECONDS)
            for each in list(running):
                if each.has_ended():
                    running.remove(each)
                    yield each.job, each.outcome(fair_share=seconds / 2)
                elif time.monotonic() >= min(closing, each.started + each.job.limit):
                    each.interrupt()
    finally:
        for each in running:
            each.interrupt()
        while running := [each for each in running if not each.has_ended()]:
            time.sleep(POLL_SECONDS)
