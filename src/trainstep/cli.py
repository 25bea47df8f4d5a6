"""The ``trainstep`` command."""

import io
import logging
import os
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, cast

import torch
import typer
from typer import Argument, Option

from trainstep.data import ParallelText, read_aligned, read_table
from trainstep.data.lines import stream_lines
from trainstep.devices import pick_device
from trainstep.errors import TrainstepError
from trainstep.experiments import gpu_set
from trainstep.experiments.records import record_path
from trainstep.experiments.registry import (
    DEFAULT_OUT,
    EXPERIMENTS,
    GPU_SET,
    check_name,
    run_experiment,
)
from trainstep.parallel.ranks import on_first_rank
from trainstep.parallel.torchrun import torchrun_group
from trainstep.translation import Recipe, Translator, train
from trainstep.translation.run_folder import RunFolder

log = logging.getLogger("trainstep")
app = typer.Typer(
    help="Train and use the translator of The Annotated Training Step, and repeat its experiments.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.", metavar="NAME")]
Encoding = Annotated[
    str | None,
    Option(help="Needed only for text that is not UTF-8 or UTF-16: windows-1252, for example."),
]


def setting(name: str, help: str) -> Any:
    """An option that is ``None`` unless given, so that a resumed run keeps its own value."""
    return Option(help=f"{help}  [default: {getattr(Recipe, name)}]")


@app.command("translate")
def translate_command(
    model: Annotated[
        Path | None, Option(help="A model folder.  [default: the shipped English to German model]")
    ] = None,
    beam: Annotated[
        int | None, Option(min=1, help="Beam width; 1 is greedy.  [default: the model's own]")
    ] = None,
    device: Device = "auto",
    encoding: Encoding = None,
) -> None:
    """Translate standard input to standard output, line for line.

    Blank lines stay blank, and the output is UTF-8. A line with more pieces than the model's
    maximum (256 by default) is cut, with a warning. One over 1,000,000 characters is refused.
    """
    translator, lines_done = Translator.load(model, device), 0

    def report_cut(index: int, pieces: int, kept: int) -> None:
        log.warning("line %d has %d pieces: cut to %d", lines_done + index + 1, pieces, kept)

    standard_input = cast(io.BufferedReader, sys.stdin.buffer)
    for lines in stream_lines(standard_input, "standard input", encoding):
        translations = translator.translate(lines, beam, on_cut=report_cut)
        sys.stdout.buffer.write("".join(line + "\n" for line in translations).encode())
        sys.stdout.buffer.flush()
        lines_done += len(lines)


def read_pairs(options: dict[str, Any], prefix: str = "") -> ParallelText | None:
    """The pairs named by the options that start with ``prefix``, if any."""
    source, target, table = (options[prefix + name] for name in ("source", "target", "table"))
    if source and target and not table:
        return read_aligned(source, target, options["encoding"])
    if table and not (source or target):
        delimiter = {"tab": "\t", "\\t": "\t"}.get(options["delimiter"], options["delimiter"])
        return read_table(
            table,
            options["source_column"],
            options["target_column"],
            header=options["header"],
            delimiter=delimiter,
            encoding=options["encoding"],
        )
    if prefix and not (source or target):
        return None
    flag = "--" + prefix.replace("_", "-")
    raise TrainstepError(f"give either {flag}source and {flag}target, or {flag}table")


@app.command("train")
def train_command(
    context: typer.Context,
    out: Annotated[Path, Option(help="The folder for the checkpoint, metrics and model.")],
    source: Annotated[Path | None, Option(help="Sentences, one a line; may be gzipped.")] = None,
    target: Annotated[Path | None, Option(help="Their translations, line for line.")] = None,
    table: Annotated[Path | None, Option(help="One TSV or CSV file instead of those two.")] = None,
    source_column: Annotated[str, Option(help="A heading, or a number from 1.")] = "1",
    target_column: Annotated[str, Option(help="A heading, or a number from 1.")] = "2",
    header: Annotated[
        bool | None, Option(help="Whether numbered columns have headings.  [default: guessed]")
    ] = None,
    delimiter: Annotated[
        str | None, Option(help="One character, or tab.  [default: guessed]")
    ] = None,
    encoding: Encoding = None,
    valid_source: Annotated[
        Path | None, Option(help="Validation sentences.  [default: 5% held out, at most 1,000]")
    ] = None,
    valid_target: Annotated[Path | None, Option(help="Their translations.")] = None,
    valid_table: Annotated[
        Path | None, Option(help="Validation pairs, laid out as --table.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint in --out.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    steps: Annotated[int | None, setting("steps", "Updates in the whole run.")] = None,
    vocab_size: Annotated[int | None, setting("vocab_size", "Subword pieces to learn.")] = None,
    width: Annotated[int | None, setting("width", "Length of a token's vector.")] = None,
    layers: Annotated[int | None, setting("layers", "Depth of encoder and of decoder.")] = None,
    heads: Annotated[int | None, setting("heads", "Attention heads; must divide --width.")] = None,
    feed_forward: Annotated[int | None, setting("feed_forward", "Feed-forward width.")] = None,
    norm_first: Annotated[bool | None, setting("norm_first", "Pre-norm, or post-norm.")] = None,
    dropout: Annotated[float | None, setting("dropout", "Raise it if the run overfits.")] = None,
    batch_tokens: Annotated[int | None, setting("batch_tokens", "Micro-batch, all ranks.")] = None,
    accumulate: Annotated[int | None, setting("accumulate", "Micro-batches an update.")] = None,
    max_length: Annotated[int | None, setting("max_length", "Most pieces in a sentence.")] = None,
    lr: Annotated[float | None, setting("lr", "Peak rate; lower it for wider models.")] = None,
    warmup: Annotated[int | None, setting("warmup", "Updates to reach the peak rate.")] = None,
    weight_decay: Annotated[float | None, setting("weight_decay", "AdamW's decay.")] = None,
    validate_every: Annotated[int | None, setting("validate_every", "In updates.")] = None,
    seed: Annotated[int | None, setting("seed", "Fixes weights, data order and dropout.")] = None,
    precision: Annotated[
        str | None, setting("precision", "auto, float32, bfloat16 or float16.")
    ] = None,
    device: Device = "auto",
    checkpoint_seconds: Annotated[float, Option(help="Longest time between checkpoints.")] = 60,
) -> None:
    """Train a translator on your own sentence pairs.

    Give --source and --target, or --table. Ctrl-C saves and stops; add --resume to go on. For
    several GPUs or machines, start it with: torchrun --nproc-per-node N -m trainstep train ...
    """
    options, chosen = context.params, pick_device(device)
    given = {f.name: options[f.name] for f in fields(Recipe) if options.get(f.name) is not None}
    text, validation = read_pairs(options), read_pairs(options, "valid_")
    assert text is not None
    with torchrun_group(chosen):
        stored = on_first_rank(lambda: RunFolder(out).stored_recipe() if resume else None)
        train(
            text,
            out,
            replace(stored or Recipe(), **given),
            validation=validation,
            device=chosen,
            resume=resume,
            overwrite=overwrite,
            checkpoint_seconds=checkpoint_seconds,
        )
    log.info("done: try it with  trainstep translate --model %s", out)


@app.command("run")
def run_command(
    names: Annotated[list[str] | None, Argument(help="The runs to repeat.")] = None,
    device: Device = "auto",
    out: Annotated[Path, Option(help="The folder for the results.")] = DEFAULT_OUT,
    seconds: Annotated[
        float, Option(help="When gpu-set stops. The same command continues it.", min=0)
    ] = gpu_set.SECONDS,
) -> None:
    """Repeat the book's recorded runs. With no name, list them."""
    if not names:
        for name, experiment in EXPERIMENTS.items():
            print(f"{name:20}{experiment.summary}")
        print(f"{GPU_SET:20}{gpu_set.SUMMARY}")
        return
    for name in names:
        if name != GPU_SET:
            check_name(name)
    for name in names:
        if name == GPU_SET:
            for path in gpu_set.run_gpu_set(device, out, seconds=seconds):
                print(path, flush=True)
        else:
            record = run_experiment(name, device, out)
            print(record_path(name, record["hardware"]["gpu"], out))


def explain(error: BaseException) -> tuple[str, int] | None:
    """A message and an exit status, unless the error is a fault of ours."""
    if isinstance(error, TrainstepError | OSError):
        return str(error), 1
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        return "interrupted", 130
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        return "out of memory: try a smaller model, --batch-tokens or --beam", 1
    if hasattr(error, "format_message"):  # typer does not export its usage errors' base class
        return f"{error.format_message()} See --help.", 2
    return None


def main() -> None:
    """Run the command. A user's mistake ends in one line on standard error, not a traceback."""
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], "trainstep", standalone_mode=False))
    except (Exception, KeyboardInterrupt) as error:
        if (explained := explain(error)) is None:
            raise
        message, status = explained
    log.error("trainstep: %s", " ".join(message.splitlines()))
    sys.exit(status)
