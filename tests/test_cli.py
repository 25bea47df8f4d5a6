import io
import json
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import typer

from tests import faulty_trainer
from tests.processes import COMMAND, ENVIRONMENT, ROOT, is_running, wait_until
from tests.toy import SIZE, assert_same_model, toy_text
from trainstep import cli, data
from trainstep.experiments import EXPERIMENTS
from trainstep.experiments.registry import DEFAULT_OUT
from trainstep.parallel import RankError, launch
from trainstep.translation import Learner, Recipe, Translator, trainer
from trainstep.translation.checkpoint import Checkpoint
from trainstep.translation.run_folder import RunFolder

FILES = ["--source", "a.txt", "--target", "b.txt"]
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SIZE.items()]
FLAGS += ["--batch-tokens=100", "--accumulate=2", "--device=cpu", "--out=run"]
AS_TINY = [*FLAGS, "--steps=12", "--validate-every=5"]
TRAIN = ["train", *FILES, *AS_TINY]
RESUME = ["train", *FILES, "--out=run", "--device=cpu", "--resume"]
ONE_THREAD = ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
PLOT_METRICS = RunFolder.plot_metrics


def write_text(folder):
    text = toy_text()
    (folder / "a.txt").write_text("\n".join(text.source), encoding="utf-8")
    (folder / "b.txt").write_text("\r\n".join(text.target), encoding="utf-16")
    rows = [("English", "German"), *zip(text.source, text.target, strict=True)]
    (folder / "pairs.csv").write_text("".join(f"{b};{a}\n" for a, b in rows), encoding="cp1252")


@pytest.fixture(autouse=True)
def in_a_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(RunFolder, "plot_metrics", lambda *_: None)  # slower than these runs
    write_text(tmp_path)


@pytest.fixture
def call(monkeypatch, capsys):
    """Run the command in this process; return its status, output and error output."""

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["trainstep", *arguments])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        monkeypatch.setattr(logging.getLogger("trainstep"), "handlers", [])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code or 0, *capsys.readouterr()

    yield call
    logging.getLogger("trainstep").setLevel(logging.NOTSET)


@contextmanager
def started(command, env=ONE_THREAD, **options):
    with subprocess.Popen(command, env=env, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
def test_translate_answers_each_line_before_the_next_arrives():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with ThreadPoolExecutor(1) as pool, started([*COMMAND, "translate"], **pipes) as process:
        for english, german in (
            ("A dog runs on the beach.", "Ein Hund"),
            ("Two men.", "Zwei Männer"),
        ):
            process.stdin.write(english.encode() + b"\n")
            process.stdin.flush()
            assert pool.submit(process.stdout.readline).result(120).decode().startswith(german)
        process.stdout.close()  # as `| head` does
        _, errors = process.communicate(b"One more.\n", timeout=120)
    assert errors == b""


def test_translate_writes_one_line_for_each_line_read(call):
    long = "A dog runs. " * 90 + "A woman reads a book."
    lines = ["A dog.", "", "A cat\u2028and\ra dog.", long, " ", "A €."]
    status, output, errors = call("translate", "--beam=1", stdin="\n".join(lines).encode("utf-16"))
    assert status == 0
    assert [bool(line) for line in output.split("\n")[:-1]] == [bool(s.strip()) for s in lines]
    assert output.split("\n")[3] == "Ein Hund rennt. " * 90 + "Eine Frau liest ein Buch."
    assert errors == "line 6: the model does not know '€'\n"


def test_translate_names_the_line_whose_translation_was_cut(call, monkeypatch):
    monkeypatch.setattr(Translator, "search", lambda _, source, *__: [[9] * 18] * len(source))
    _, _, errors = call("translate", stdin=b"\nA dog runs.\nA dog.\n")
    assert errors == "line 3: the translation was cut at its limit of 18 pieces\n"


def test_translate_finishes_the_lines_before_a_bad_one(call):
    status, output, errors = call("translate", stdin=b"A dog.\n" + b"a" * 2_000_000)
    assert (status, output.count("\n")) == (1, 1)
    assert "line 2 is longer than the limit" in errors


@pytest.mark.parametrize(
    "text",
    [
        FILES,
        ["--table=pairs.csv", "--source-column=english", "--target-column=1", "--encoding=cp1252"],
    ],
)
def test_train_equals_the_python_call_and_leaves_a_usable_folder(
    text, call, finished_run, tmp_path
):
    status, _, errors = call("train", *text, *AS_TINY)
    assert status == 0
    assert f"first pair: {toy_text().source[0]} → {toy_text().target[0]}\n" in errors
    assert "BLEU uses sacreBLEU's 13a tokenizer" in errors
    assert "\r" not in errors  # no progress bar off a terminal
    assert_same_model(tmp_path / "run", finished_run)
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert {"step", "loss", "validation_bleu", "tokens_per_second"} <= set(last)
    advised = shlex.split(errors.rpartition("try it with  trainstep")[2])
    assert call(*advised, stdin=b"one\n\ntwo\n")[1].count("\n") == 3


@pytest.mark.slow
def test_chinese_json_lines_are_trained_on_scored_and_plotted(call, tmp_path, monkeypatch):
    monkeypatch.setattr(RunFolder, "plot_metrics", PLOT_METRICS)
    monkeypatch.setattr(Translator, "translate", lambda _, sources, **__: [target] * len(sources))
    target = "你好，你吃饭了吗？"
    records = ({"translation": {"en": source, "zh": target}} for source in toy_text().source)
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    status, _, errors = call("train", "--table=pairs.jsonl", *FLAGS, "--steps=1")
    assert status == 0
    assert all(part in errors for part in (f"→ {target}", "zh tokenizer", "BLEU 100.0"))
    assert (tmp_path / "run" / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_start_from_fine_tunes_the_shipped_model_with_matched_columns(call, tmp_path):
    (tmp_path / "new.csv").write_text("en,de\nA dog pays €.,Ein Hund zahlt [€].\n", "utf-8")
    (tmp_path / "valid.csv").write_text("de,en\nEin Hund rennt im Schnee.,A dog runs in the snow.")
    tables = "--table=new.csv", "--valid-table=valid.csv"
    flags = "--out=run", "--device=cpu", "--steps=1", "--lr=1e-6"
    status, _, errors = call("train", *tables, *flags, "--start-from=shipped")
    assert status == 0
    assert "must learn: 3 ('[', ']', '€')" in errors
    assert "BLEU 100.0" in errors
    assert call("train", *tables, "--out=run", "--resume", "--steps=2")[0] == 0


def test_a_terminal_gets_a_progress_bar(call, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    call("train", *FILES, *AS_TINY)
    assert all(part in terminal.getvalue() for part in ("12/12", "<00:00", "loss", "tokens/s"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", *FILES], "--out"),
        (["train", "--source=a.txt", "--out=run"], "--source and --target, or --table"),
        (["train", *FILES, "--valid-source=a.txt", "--out=run"], "--valid-target"),
        (["train", "--source=nothing", "--target=b.txt", "--out=run"], "cannot read nothing"),
        (["train", "--source=a.txt", "--target=.", "--out=run"], "Is a directory"),
        (["train", "--table=pairs.csv", "--out=run"], "--encoding windows-1252"),
        (["train", *FILES, "--out=a.txt"], "is a file"),
        (["train", *FILES, "--out=run", "--width=30"], "heads (4) must divide width (30)"),
        (["train", *FILES, "--out=run", f"--width={10**22}"], "make it smaller"),
        (["train", *FILES, "--out=run", "--layers=300000"], "limit of 1,000 layers"),
        (["train", *FILES, "--out=run", "--start-from=shipped", "--width=64"], "--width at 128"),
        (["train", *FILES, "--out=run", "--start-from=a"], "a is not a finished model folder"),
        (["train", *FILES, "--out=run", f"--accumulate={10**22}"], "below 2**63"),
        (["train", *FILES, "--out=a.txt/run"], "cannot write a.txt/run"),
        (["train", *FILES, "--out=run", "--steps=many"], "--steps"),
        (["train", *FILES, "--out=run", "--precision=half"], "precision must be"),
        (["train", *FILES, "--out=run", "--momentum=0.8"], "adamw has no momentum"),
        (["train", *FILES, "--out=run", "--optimizer=sgd", "--betas", "0", "0"], "has no betas"),
        (["train", *FILES, "--out=run", "--betas", "0.7,0.95"], "--betas"),
        (["translate", "--model=nowhere"], "nowhere is not a finished model folder"),
        (["translate", "--beam=0"], "--beam"),
        (["translate", "--device=cuda:99"], "cuda:99"),
        (["translate", "--device=toaster"], "unknown device"),
        (["run", "nonsense"], "no recorded run is named 'nonsense'"),
        (["dance"], "dance"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(arguments, message, call, tmp_path):
    status, output, errors = call(*arguments)
    assert status != 0
    assert output == ""
    assert message in errors
    assert errors.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_help_and_the_list_of_runs(call):
    assert [line.split()[0] for line in call("run")[1].splitlines()] == [*EXPERIMENTS, "gpu-set"]
    assert "translate" in call()[1]
    assert "[default: 128]" in " ".join(call("train", "--help")[1].split())


def test_the_defaults_in_the_help_are_the_real_ones():
    commands = typer.main.get_command(cli.app).commands
    recipe, flags = asdict(Recipe()), commands["train"].params
    shown = {f.name: re.search(r"default: (.*)]", f.help)[1] for f in flags if f.name in recipe}
    assert "width" in shown
    assert shown == {name: str(recipe[name]) for name in shown}
    assert [flag.default for flag in commands["run"].params if flag.name == "out"] == [DEFAULT_OUT]


HELP_AND_MISTAKES = """
import sys
from trainstep.cli import main

statuses = []
for line in ["", "--help", "train --help", "dance", "train --out=x", "translate --beam=0"]:
    sys.argv[1:] = line.split()
    try:
        main()
    except SystemExit as stop:
        statuses.append(stop.code)
print(statuses, sorted({"numpy", "torch"} & set(sys.modules)))
"""


@pytest.mark.slow
def test_help_and_usage_errors_import_neither_torch_nor_numpy():
    output = subprocess.check_output([sys.executable, "-c", HELP_AND_MISTAKES], env=ENVIRONMENT)
    assert output.splitlines()[-1] == b"[0, 0, 0, 2, 1, 2] []"


def saved_step():
    return Checkpoint.load(RunFolder("run").checkpoint).step


def test_ctrl_c_saves_and_its_advice_ends_at_the_same_weights(call, finished_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "update", faulty_trainer.with_fault("ctrl-c", Learner.update))
        status, _, errors = call(*TRAIN)
    assert (status, saved_step()) == (130, 8)
    assert "stopped and saved at step 8: repeat the command" in errors
    assert "needs --resume" in errors
    assert call(*RESUME)[0] == 0
    assert_same_model(RunFolder("run").path, finished_run)


def on_ranks(ranks, fault, *arguments):
    """The command's exit status on each rank. Forked ranks start sooner than torchrun's."""
    return launch(faulty_trainer.main, ranks, fault, *arguments, backend="gloo")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The tiny recipe's folder after a run on two ranks."""
    folder = tmp_path_factory.mktemp("unbroken")
    write_text(folder)
    with chdir(folder):
        assert on_ranks(2, "none", *TRAIN) == [0, 0]
    return folder / "run"


@pytest.mark.slow
def test_a_kill_during_a_save_and_ctrl_c_on_one_rank_lose_nothing(unbroken, tmp_path):
    with pytest.raises(RankError, match="rank 0 died with exit code -9"):
        on_ranks(2, "kill-mid-save", *TRAIN)
    assert (tmp_path / "run" / ".checkpoint.safetensors.partial").exists()
    assert saved_step() == 5
    assert on_ranks(2, "ctrl-c", *RESUME) == [130, 130]
    assert saved_step() == 8
    assert on_ranks(2, "none", *RESUME) == [0, 0]
    assert_same_model(tmp_path / "run", unbroken)


def torchrun(fault, *arguments):
    """The exit status, the error output, and what each rank reported as it ended."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = ["--nproc-per-node=2", "-m", "tests.faulty_trainer", fault, *arguments]
    env = ONE_THREAD | {"PYTHONPATH": os.pathsep.join([ENVIRONMENT["PYTHONPATH"], str(ROOT)])}
    command = [sys.executable, *launcher, *script]
    with started(command, env, stderr=subprocess.PIPE, text=True) as process:
        _, errors = process.communicate(timeout=300)
    files = list(Path().glob("pid.*"))
    wait_until(lambda: not any(is_running(int(path.suffix[1:])) for path in files))
    reports = [path.read_text() for path in files]
    for path in files:
        path.unlink()
    return process.returncode, errors, reports


@pytest.mark.slow
def test_under_torchrun_a_failed_job_and_its_resumption_leave_no_thread(unbroken, tmp_path):
    """A thread of gloo's that is alive when Python shuts down can abort the process."""
    status, errors, reports = torchrun("raise", *TRAIN)
    assert status != 0
    assert "ZeroDivisionError: planted" in errors
    assert len(reports) == 2
    assert set(reports) - {""} == {"0 gloo threads at exit"}  # torchrun may kill the other rank

    status, errors, reports = torchrun("none", *RESUME)
    assert (status, reports) == (0, ["0 gloo threads at exit"] * 2), errors
    assert "resuming at step 5" in errors
    assert_same_model(tmp_path / "run", unbroken)


@pytest.mark.slow
def test_the_optimizers_flags_reach_the_recipe(call):
    flags = ["--optimizer=sgd", "--embedding-optimizer=rowwise-adam"]
    flags += ["--momentum=0.8", "--betas", "0.7", "0.95"]
    assert call(*TRAIN, "--steps=1", *flags, "--max-norm=2", "--depth-decay=0.9")[0] == 0
    assert call(*RESUME, "--steps=2", "--betas", "0.7", "0.95")[0] == 0
    recipe = RunFolder("run").stored_checkpoint().recipe
    assert (recipe.optimizer, recipe.embedding_optimizer) == ("sgd", "rowwise-adam")
    assert (recipe.max_norm, recipe.depth_decay, recipe.lr) == (2, 0.9, Recipe(optimizer="sgd").lr)
    assert (recipe.momentum, recipe.betas) == (0.8, (0.7, 0.95))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_advice_after_divergence_works(optimizer, call):
    status, _, errors = call(*TRAIN, "--lr=1e30", f"--optimizer={optimizer}")
    assert status == 1
    assert re.search("diverged.*lower.*--lr.*--overwrite", errors.splitlines()[-1])
    assert call(*TRAIN, "--steps=1", "--lr=0.001", "--overwrite")[0] == 0


@pytest.mark.parametrize(
    ("owner", "name", "arguments", "advice"),
    [
        (data, "read_aligned", TRAIN, "train on fewer pairs"),
        (trainer, "encode_within", TRAIN, "train on fewer pairs"),
        (Learner, "update", TRAIN, "lower --batch-tokens or --width, and start again with --overw"),
        (Translator, "search", ["translate"], "narrower --beam"),
    ],
)
@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_out_of_memory_names_what_to_shrink(
    owner, name, arguments, advice, allocate, call, monkeypatch
):
    monkeypatch.setattr(owner, name, lambda *_: allocate(2**55))
    status, _, errors = call(*arguments, stdin=b"A dog.\n")
    assert status == 1
    assert re.match(f"trainstep: out of memory: .*{advice}", errors.splitlines()[-1])
