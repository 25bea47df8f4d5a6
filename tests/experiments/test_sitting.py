import shutil
import sys
import time

import pytest

from tests.processes import ROOT, is_running, wait_until
from trainstep.errors import TrainstepError
from trainstep.experiments import jobs, load_records
from trainstep.experiments.gpu_set import BENCHMARKS, MEMBERS, run_gpu_set
from trainstep.experiments.jobs import Job, Status
from trainstep.experiments.registry import EXPERIMENTS
from trainstep.experiments.sitting import Sitting

HANG = "import time; time.sleep(600)"


def python_job(name, code, **options):
    return Job(name, [sys.executable, "-c", code], **options)


def statuses(sitting):
    return [sitting.outcome(job).status for job in sitting.jobs]


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(jobs, "GRACE_SECONDS", 0.3)


def test_an_error_a_crash_and_a_hang_stop_nothing_else_and_are_retried_last(tmp_path):
    work = [
        python_job("error", "1 / 0"),
        python_job("crash", "import os; os.kill(os.getpid(), 9)"),
        python_job("hang", HANG, alone=True, limit=0.5),
        python_job("sound", "print('hello')"),
    ]
    sitting = Sitting(work, tmp_path / "here")
    assert len(list(sitting.work(100))) == 4
    assert statuses(sitting) == [Status.FAILED, Status.FAILED, Status.TOO_LONG, Status.DONE]
    assert "ZeroDivisionError" in sitting.report(work[0])
    assert (tmp_path / "here" / "sound.log").read_text() == "hello\n"

    shutil.move(tmp_path / "here", tmp_path / "elsewhere")
    later = Sitting([*work, python_job("new", "")], tmp_path / "elsewhere")
    assert [job.name for job in later.unfinished()] == ["new", "error", "crash", "hang"]
    later.start_again()
    assert later.unfinished() == later.jobs


def test_the_deadline_ends_a_job_that_ignores_ctrl_c_and_its_children(tmp_path):
    stubborn = f"""if True:
        import signal, subprocess, sys
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        child = subprocess.Popen([sys.executable, "-c", {HANG!r}])
        print(child.pid)
        child.wait()
    """
    sitting = Sitting([python_job("first", stubborn, alone=True), python_job("next", "")], tmp_path)
    started = time.monotonic()
    list(sitting.work(3))
    assert time.monotonic() - started < 5
    assert statuses(sitting) == [Status.TOO_LONG, Status.WAITING]
    child = int((tmp_path / "first.log").read_text())
    wait_until(lambda: not is_running(child), seconds=10)


def test_timed_jobs_run_alone_and_the_others_together(tmp_path):
    def meeting(name, other):
        code = f"""if True:
            import pathlib, time
            pathlib.Path({str(tmp_path)!r}, {name!r}).touch()
            while not pathlib.Path({str(tmp_path)!r}, {other!r}).exists():
                time.sleep(0.01)
        """
        return python_job(name, code, limit=20)

    clock = "import time; print(time.time()); time.sleep(0.3); print(time.time())"
    in_turn = [python_job("before", clock), python_job("timed", clock, alone=True)]
    in_turn.append(python_job("after", clock))
    sitting = Sitting([*in_turn, meeting("a", "b"), meeting("b", "a")], tmp_path)
    list(sitting.work(100, cores=4))
    assert sitting.unfinished() == []
    logs = "".join((tmp_path / f"{job.name}.log").read_text() for job in in_turn)
    moments = [float(moment) for moment in logs.split()]
    assert moments == sorted(moments)


def test_a_damaged_progress_file_is_explained(tmp_path):
    (tmp_path / "progress.json").write_text("[")
    with pytest.raises(TrainstepError, match="delete it"):
        Sitting([], tmp_path)


def test_exactly_the_gpu_sets_benchmarks_get_the_card_to_themselves():
    timed = [name for name in MEMBERS if EXPERIMENTS[name].function.startswith("benchmarks.")]
    assert timed == list(BENCHMARKS)


def test_the_gpu_set_saves_as_it_goes_and_can_be_continued(tmp_path, monkeypatch):
    ratings, out = tmp_path / "movielens" / "ratings.csv.gz", tmp_path / "out"
    ratings.parent.mkdir()
    ratings.write_text("not gzip")
    monkeypatch.setenv("TRAINSTEP_DATA", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))

    def rehearse(**options):
        return run_gpu_set("cpu", out, tiny=True, names=["row-limits", "sparse-step"], **options)

    with pytest.raises(TrainstepError, match=r"not made: row-limits\."):
        list(rehearse())
    assert "is damaged" in (out / "logs" / "cpu" / "row-limits.log").read_text()
    (record,) = load_records("sparse-step", out)
    assert record["command"] == "trainstep run gpu-set --device cpu"

    continued = rehearse(seconds=0)
    assert next(continued) == out / "sparse-step.cpu.json"
    with pytest.raises(TrainstepError, match=r"not made: row-limits\."):
        next(continued)
