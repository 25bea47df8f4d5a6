"""The recorded runs by name, and how one is made. A run's module is imported only as it starts.

A run is a function of a ``RunConfig`` that returns its figures, with their ``"seeds"``. A run with
several cases yields the figures so far as each ends, and they are saved at once.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainstep.devices import pick_device
from trainstep.errors import TrainstepError
from trainstep.experiments import records
from trainstep.experiments.records import Record
from trainstep.files import write_atomically

DEFAULT_OUT = Path("trainstep-runs")
GPU_SET = "gpu-set"
WITH_COMPILED_RIVALS = ("adam-kernel", "lars-kernel", "softmax-kernel", "chunked-loss")


@dataclass(frozen=True)
class RunConfig:
    """Where a run works, and at what size."""

    device: torch.device
    folder: Path
    tiny: bool = False  # a rehearsal, whose figures mean nothing
    brief: bool = False  # with less of a long sweep, to fit the GPU set
    compiled_rivals: bool = True

    @property
    def size(self) -> str:
        """The name of the size, for a run that has a larger one for GPUs. It stores this name."""
        return "large" if self.device.type == "cuda" else "standard"

    @property
    def compiler(self) -> str | None:
        """The ``backend`` for a rival under ``torch.compile``, or ``None`` to leave it out."""
        return ("eager" if self.tiny else "inductor") if self.compiled_rivals else None

    def once(self, name: str, work: Callable[[], Any]) -> Any:
        """``work()``, unless this run has done it already, perhaps before an interruption."""
        done = json.loads(self.trials.read_bytes()) if self.trials.exists() else {}
        if name not in done:
            done[name] = work()
            write_atomically(self.trials, json.dumps(done))
        return done[name]

    @cached_property
    def trials(self) -> Path:
        """Where ``once`` keeps its results. Other code, or another size, must not find them."""
        size = "tiny" if self.tiny else "brief" if self.brief else "whole"
        return self.folder / f"trials-{size}-{records.source_digest()[:12]}.json"


class Experiment(NamedTuple):
    function: str  # "module:name" in this package
    summary: str
    cpu_only: bool = False


def _study(function: str, summary: str) -> Experiment:
    return Experiment(f"studies.{function}", summary)


def _benchmark(function: str, summary: str, cpu_only: bool = False) -> Experiment:
    return Experiment(f"benchmarks.{function}", summary, cpu_only)


EXPERIMENTS = {
    "norm-placement": _study("multi30k:norm_placement", "Pre-norm, post-norm and warm-up"),
    "vocabulary": _study("multi30k:vocabulary", "Unknown words in Multi30k, and unknown pieces"),
    "update-parts": _study("update_parts:run", "A run without smoothing, clipping or decay"),
    "sentence-counts": _study("sentence_counts:run", "BLEU's counts for each test sentence"),
    "multi30k-short": _study("multi30k:short_run", "English to German in an hour"),
    "multi30k-full": _study("multi30k:full_run", "The shipped model's first round; hours on a CPU"),
    "multi30k-restart": _study("multi30k:restarted_run", "Its second round, after multi30k-full"),
    "critical-batch": _study("critical_batch:run", "The noise scale, and steps by batch size"),
    "optimizer-contest": _study("contest:run", "Six optimizers on Multi30k; hours on a CPU"),
    "fine-tuning": _study("fine_tuning:run", "Per-layer rates on DINOv2-small; downloads it"),
    "fine-tuning-longer": _study("fine_tuning:longer", "Three of those, with four times the steps"),
    "large-batches": _study("large_batches:run", "LARS, LAMB and their rivals by batch size"),
    "layer-scales": _study("large_batches:layer_scales", "Where a ratio for each layer pays"),
    "sparse-optimizers": _study("films:sparse_optimizers", "Four optimizers on MovieLens"),
    "rate-adaption": _study("films:rate_adaption", "Fixed and learned rates on MovieLens"),
    "row-limits": _study("films:row_limits", "Max-norm and weight decay on MovieLens"),
    "row-limits-longer": _study("films:row_limits_longer", "Two of those, never stopped early"),
    "table-rounding": _study("films:table_rounding", "Tables in bfloat16, rounded in two ways"),
    "training-speed": _benchmark("training:speed", "Tokens a second against nn.Transformer"),
    "recipe-time": _benchmark("training:recipe_time", "An update of the short recipe"),
    "step-profile": _benchmark("training:profile", "A step's stages, and each optimizer's share"),
    "contest-time": _benchmark(
        "training:contest_time", "An update of each optimizer in the contest"
    ),
    "translation-scale": _benchmark("training:loading", "Loading a corpus, at two sizes", True),
    "decoding-speed": _benchmark("decoding:run", "Greedy and beam search against CTranslate2"),
    "chunked-loss": _benchmark("chunked_loss:run", "Time and memory of the loss, and its peers"),
    "fine-tuning-step": _benchmark("fine_tuning:run", "distilgpt2's loss and ours; downloads it"),
    "model-families": _benchmark("model_families:run", "use_chunked_loss in each family", True),
    "softmax-kernel": _benchmark("softmax_kernel:run", "The softmax inside the chunked loss"),
    "sparse-step": _benchmark("adam_step:scaling", "Time and memory of a row-wise Adam step"),
    "fusion-ladder": _benchmark("adam_step:ladder", "From the plain step to the CPU kernel", True),
    "adam-kernel": _benchmark("adam_step:kernel", "Fused row-wise Adam and its peers; needs 14 GB"),
    "adam-peers": _benchmark("adam_step:peers", "The same in separate processes", True),
    "embedding-bags": _benchmark("embedding_bags:run", "Bags, stock and FBGEMM's; needs 9 GB"),
    "lars-kernel": _benchmark("lars_kernel:run", "Fused LARS and LAMB, timm's, and fused SGD"),
    "host-time": _benchmark("host_time:run", "Python's share of a step, on tiny tensors"),
}


def check_name(name: str) -> None:
    if name not in EXPERIMENTS:
        raise TrainstepError(f"no recorded run is named {name!r}: try {', '.join(EXPERIMENTS)}")


def run_experiment(
    name: str,
    device: str = "auto",
    out: str | Path = DEFAULT_OUT,
    *,
    tiny: bool = False,
    brief: bool = False,
    compiled_rivals: bool = True,
) -> Record:
    """Make a recorded run, and write its result to ``out/NAME.HARDWARE.json``.

    An interrupted benchmark leaves the cases that it finished, and an interrupted study resumes.
    """
    check_name(name)
    chosen, out = pick_device("cpu" if EXPERIMENTS[name].cpu_only else device), Path(out)
    record = records.provenance(name, GPU_SET if brief else name, chosen)
    module, function = EXPERIMENTS[name].function.split(":")
    run = getattr(import_module(f"trainstep.experiments.{module}"), function)
    folder = out / f"{name}-{records.hardware_kind(records.gpu_name(chosen))}"
    config = RunConfig(chosen, folder, tiny, brief, compiled_rivals)
    made = run(config)
    for so_far in [made] if isinstance(made, dict) else made:
        figures = json.loads(json.dumps(so_far))  # as they will load, with lists for tuples
        record |= {"seeds": figures.pop("seeds"), "figures": figures}
        records.save_record(record | {"missing": records.SOME_CASES}, out)
    if not compiled_rivals and name in WITH_COMPILED_RIVALS:
        record["missing"] = records.COMPILED_RIVALS
    records.save_record(record, out)
    config.trials.unlink(missing_ok=True)
    return record
