import random
import re
import shutil
import subprocess
from contextlib import suppress

import pytest
import torch

from tests.experiments.test_next_film import invented_histories
from trainstep.data import ParallelText
from trainstep.data.datasets.splits import Examples, Splits
from trainstep.experiments import EXPERIMENTS, load_records, registry, run_experiment
from trainstep.experiments.memory import peak_bytes
from trainstep.experiments.records import STAMP_VARIABLE, save_record, source_commit, write_stamp
from trainstep.experiments.registry import Experiment


def invented_corpus(split):
    rng = random.Random(split)

    def sentence():
        return " ".join("".join(rng.choices("abcdef", k=2)) for _ in range(rng.randint(2, 4)))

    pairs = 40 if split == "train" else 4
    return ParallelText(*([sentence() for _ in range(pairs)] for _ in range(2)))


def invented_pictures():
    return Splits.at_random(Examples(torch.randn(40, 1, 28, 28), torch.randint(10, (40,))), 0.2)


INVENTED = {
    "load_multi30k": invented_corpus,
    "load_fashion_mnist": invented_pictures,
    "load_histories": invented_histories,
}


@pytest.fixture
def invented_data(monkeypatch):
    for module in ["small_translator", *(e.function.split(":")[0] for e in EXPERIMENTS.values())]:
        for loader, invented in INVENTED.items():
            monkeypatch.setattr(f"trainstep.experiments.{module}.{loader}", invented, raising=False)


@pytest.fixture
def planted(monkeypatch, tmp_path):
    """Makes a function the recorded run "planted", and runs it."""

    def run(function, **options):
        monkeypatch.setitem(EXPERIMENTS, "planted", Experiment("registry:planted", ""))
        monkeypatch.setattr(registry, "planted", function, raising=False)
        with suppress(KeyboardInterrupt):
            run_experiment("planted", "cpu", tmp_path, **options)
        return load_records("planted", tmp_path)

    return run


def test_each_case_is_saved_as_it_ends_and_never_replaces_more(planted):
    def after(cases):
        def benchmark(config):
            for count in range(1, 4):
                if count > cases:
                    raise KeyboardInterrupt
                yield {"seeds": [], "cases": list(range(count))}

        (record,) = planted(benchmark)
        return len(record["figures"]["cases"]), record.get("missing")

    assert [after(cases) for cases in (1, 2, 1)] == [(n, "some cases") for n in (1, 2, 2)]
    assert after(3) == after(1) == (3, None)


def test_trials_outlive_an_interruption_but_not_a_finished_run_or_other_code(planted, monkeypatch):
    def found(value, interrupted=False, **options):
        def study(config):
            seen.append(config.once("trial", lambda: value))
            if interrupted:
                raise KeyboardInterrupt
            return {"seeds": []}

        seen = []
        planted(study, **options)
        return seen[0]

    assert [found(1, interrupted=True), found(2, tiny=True), found(3), found(4)] == [1, 2, 1, 4]
    found(5, interrupted=True)
    monkeypatch.setattr("trainstep.experiments.records.source_digest", lambda: "other")
    assert found(6) == 6


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name != "multi30k-full"])
def test_a_rehearsal_has_the_stored_results_fields(name, tmp_path, invented_data, device):
    if name.startswith(("fine-tuning", "model-families")):
        pytest.importorskip("transformers", reason="needs transformers, from the dev extra")
    if device.type == "cuda" and EXPERIMENTS[name].cpu_only:
        pytest.skip("it runs on the CPU anyway")
    record = run_experiment(name, device.type, tmp_path, tiny=True)
    stored = load_records(name)[0]
    assert load_records(name, tmp_path) == [record]
    assert set(record) == set(stored)
    assert set(record["figures"]) >= set(stored["figures"])
    assert not re.findall("CUDA graph': '.*?'", str(record)), "a capture failed"
    if name == "multi30k-restart":  # which makes its first round first
        assert set(load_records("multi30k-full", tmp_path)[0]["figures"]) == set(record["figures"])


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_stored_results_come_from_committed_code_and_name_their_hardware(name):
    records = load_records(name)
    assert records[0]["device"] == "cpu"
    assert "missing" not in records[0]
    for record in records:
        assert record["commit"] is None or "modified" not in record["commit"]
        assert (record["hardware"]["gpu"] is None) == (record["device"] == "cpu")


@pytest.mark.real_gpu(reason="the stand-in has no allocator")
def test_peak_bytes_counts_what_is_alive_at_once(device):
    def work():
        torch.ones(2**18, device=device)
        return [torch.ones(2**17, device=device) for _ in range(3)]

    assert peak_bytes(work, device) == 3 * 4 * 2**17


def test_each_kind_of_hardware_keeps_its_result_beside_older_files(tmp_path):
    stored = load_records("vocabulary")[0]

    def made_on(gpu):
        return stored | {"device": "cuda", "hardware": stored["hardware"] | {"gpu": gpu}}

    save_record(made_on("Old card"), tmp_path).rename(tmp_path / "vocabulary.cuda.json")
    records = made_on("Tesla T4"), made_on("NVIDIA H100 80GB HBM3"), stored
    kinds = [save_record(record, tmp_path).name.split(".")[1] for record in records]
    assert kinds == ["cuda-tesla-t4", "cuda-nvidia-h100-80gb-hbm3", "cpu"]
    gpus = [record["hardware"]["gpu"] for record in load_records("vocabulary", tmp_path)]
    assert gpus == [None, "NVIDIA H100 80GB HBM3", "Tesla T4", "Old card"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_copy_without_git_knows_its_commit_and_whether_it_has_changed(tmp_path, monkeypatch):
    checkout, copy, stamp = tmp_path / "checkout", tmp_path / "copy", tmp_path / "source.json"
    checkout.mkdir()
    (checkout / "__init__.py").write_text("answer = 1")
    shutil.copytree(checkout, copy)
    git = ["git", "-C", checkout, "-c", "user.name=A", "-c", "user.email=a@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "First"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    write_stamp(stamp, checkout)
    monkeypatch.delenv(STAMP_VARIABLE, raising=False)
    assert source_commit(copy) is None
    monkeypatch.setenv(STAMP_VARIABLE, str(stamp))
    assert source_commit(copy) == source_commit(checkout) is not None
    (copy / "__init__.py").write_text("answer = 2")
    assert source_commit(copy) == f"{source_commit(checkout)}-modified"
