"""A list of jobs that is worked through in slices of time, and remembers how far it has come."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainstep.errors import TrainstepError
from trainstep.experiments.jobs import Job, Outcome, Status, available_cores, log_path, run_jobs
from trainstep.files import write_atomically

# How pytest, a chapter and a benchmark begin a line that reports trouble.
TROUBLE = ("FAILED ", "ERROR ", "not run: ")
MOST_LINES, LINE_LENGTH = 4, 150


class Sitting:
    """``folder`` holds each job's latest log and ``progress.json``, and may change machines."""

    def __init__(self, jobs: Sequence[Job], folder: Path) -> None:
        self.jobs, self.folder, self.progress = jobs, folder, folder / "progress.json"
        self.outcomes: dict[str, Outcome] = {}
        if self.progress.exists():
            try:
                for name, entry in json.loads(self.progress.read_bytes()).items():
                    self.outcomes[name] = Outcome(Status(entry["status"]), entry["seconds"])
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise TrainstepError(f"{self.progress} is damaged: delete it") from error

    def outcome(self, job: Job) -> Outcome:
        known = self.outcomes.get(job.name)
        if job.result is None:
            return known or Outcome(Status.WAITING)
        if job.result.exists():
            return known or Outcome(Status.DONE)
        return known if known and known.status != Status.DONE else Outcome(Status.WAITING)

    def note(self, job: Job, outcome: Outcome) -> None:
        self.outcomes[job.name] = outcome
        entries = {name: each._asdict() for name, each in self.outcomes.items()}
        write_atomically(self.progress, json.dumps(entries, indent=1) + "\n")

    def start_again(self) -> None:
        for job in self.jobs:
            self.note(job, Outcome(Status.WAITING))

    def unfinished(self) -> list[Job]:
        """In order, but with those that went wrong last, so that they cannot use up every slice."""
        jobs = [job for job in self.jobs if self.outcome(job).status != Status.DONE]
        gone_wrong = (Status.FAILED, Status.TOO_LONG)
        return sorted(jobs, key=lambda job: self.outcome(job).status in gone_wrong)

    def work(self, seconds: float, cores: int | None = None) -> Iterator[Job]:
        """Yield each job as it ends, well or badly."""
        cores = cores or available_cores()
        for job, outcome in run_jobs(self.unfinished(), self.folder, seconds, cores):
            self.note(job, outcome)
            yield job

    def headline(self, job: Job) -> str:
        status, seconds = self.outcome(job)
        return f"{job.name:24}{status:10}" + (f"{seconds:5.0f} s" if seconds else "")

    def report(self, job: Job) -> str:
        """Its headline, and the few lines of its log that say what went wrong."""
        status, log = self.outcome(job).status, log_path(job, self.folder)
        if status == Status.WAITING or not log.exists():
            return self.headline(job)
        lines = log.read_text("utf-8", errors="replace").strip().splitlines()
        shown = list(dict.fromkeys(line for line in lines if line.startswith(TROUBLE)))[:MOST_LINES]
        if status == Status.FAILED:
            shown += [line for line in lines[-1:] if line not in shown]
        return "\n    ".join([self.headline(job), *(line[:LINE_LENGTH] for line in shown)])
