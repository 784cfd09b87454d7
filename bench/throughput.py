"""The whole pass against transformers, vLLM and the device's matrix-product ceiling."""

import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click

if not __package__:  # run by its path, in a checkout that may not be installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bench import methods
from bench.measure import measure
from bench.record import Row, bar_chart, machine, out_option, save, show
from bench.shapes import SHAPES, write_stand_in
from bench.workload import Subject, Workload, write_synthetic
from feelscope.cli import options
from feelscope.engine.checkpoint import Checkpoint, short_name
from feelscope.engine.device import DTYPES, choose_dtype, default_device, free_memory
from feelscope.engine.speed import product_ceiling, useful_work
from feelscope.errors import UserError
from feelscope.experiment.transcripts import read_conversations
from feelscope.files import json_line

OURS, ONE_PASS = "feelscope", "transformers-per-conversation"
METHODS: dict[str, Callable[..., methods.Call]] = {
    OURS: methods.engine,
    "forward-only": methods.forward_only,
    ONE_PASS: partial(methods.transformers_passes, per_turn=False),
    "transformers-per-turn": partial(methods.transformers_passes, per_turn=True),
    "vllm": methods.vllm_prefill,
}
USUAL = [name for name in METHODS if name.startswith("transformers")]


def compare(workload: Workload, against: list[str], rounds: int, vllm_args: Any) -> Iterator[Row]:
    """The methods take turns, every other round in reverse, so that drift hits them alike."""
    subject, names = workload.subject, [name for name in METHODS if name in (OURS, *against)]
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    ceilings = []
    for number in range(rounds):
        free_memory()
        ceilings.append(
            product_ceiling(subject.architecture, default_device(), DTYPES[subject.dtype])
        )
        for name in reversed(names) if number % 2 else names:
            click.echo(f"Timing {name}", err=True)
            extra = [vllm_args] if name == "vllm" else []
            results[name].append(measure(partial(METHODS[name], workload, *extra)))
    times = {name: [seconds for seconds, _ in found] for name, found in results.items()}
    for name in names:
        taken = statistics.median(times[name])
        last_only = [spans[-1].tokens for spans in workload.conversations]
        read = last_only if name == ONE_PASS else workload.sequences
        tokens, flops = useful_work(subject.architecture, read)
        shares = [flops / t / ceiling for t, ceiling in zip(times[name], ceilings, strict=True)]
        yield {
            "method": name,
            "tokens": tokens,
            "seconds": taken,
            "tokens/s": tokens / taken,
            "replies/s": len(workload.sequences) / taken,
            "TFLOP/s": flops / taken / 1e12,
            "of ceiling": statistics.median(shares),
            # vLLM takes a set share of the GPU, in a process of its own.
            "peak GB": None if name == "vllm" else max(peak for _, peak in results[name]),
        } | speed_up(times[OURS], times[name])
    yield {"method": "matrix-product ceiling", "TFLOP/s": statistics.median(ceilings) / 1e12}
    yield {"method": "weights alone", "peak GB": subject.weights_gb}


def speed_up(ours: list[float], theirs: list[float]) -> Row:
    """Each round gives its own ratio: two medians could come from a fast round and a slow one."""
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    return {"our speed-up": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}


def sources(subject: Subject, folder: Path, settings: dict[str, Any]) -> Iterator[Path]:
    count = settings["conversations"]
    if file := settings["file"]:
        chosen = islice(read_conversations(file), count)
        path = folder / f"{file.stem}.jsonl"
        path.write_bytes(b"".join(json_line(each.to_record()) for each in chosen))
        yield path
        return
    count = count or (16 if default_device().type == "cuda" else 1)
    for turns in settings["turns"]:
        path = folder / f"{turns}-turns.jsonl"
        yield write_synthetic(path, subject.words, count, turns, settings["reply_tokens"])


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--shape", type=click.Choice(list(SHAPES)), help="Random weights at a real shape.")
@click.option("--layers", type=click.IntRange(min=1), help="Cut the shape to this depth.")
@click.option("--model", help="A model of your own, in place of --shape.")
@click.option("--file", type=options.PATH, help="Conversations, in place of synthetic ones.")
@click.option("--conversations", type=click.IntRange(min=1), help="16 on a GPU; all of a --file.")
@click.option("--turns", type=click.IntRange(min=1), multiple=True, default=[3, 8])
@click.option("--reply-tokens", type=click.IntRange(min=1), default=1000)
@click.option("--directions", type=click.IntRange(min=1), default=171)
@click.option("--against", type=click.Choice(list(METHODS)[1:]), multiple=True, default=USUAL)
@click.option("--rounds", type=click.IntRange(min=1), default=1, help="Medians are reported.")
@click.option("--vllm-args", type=json.loads, default="{}", help="For vLLM's engine, as JSON.")
@options.dtype
@options.kernels
@options.max_tokens
@out_option
def main(shape: str | None, model: str | None, out: Path, **settings: Any) -> None:
    if model and (shape or settings["layers"]):
        raise click.UsageError("--shape and --layers are for random weights, not for --model.")
    shape = shape or ("gemma-3-27b" if default_device().type == "cuda" else "smollm2-135m")
    try:
        rows = run(model, shape, settings)
    except UserError as error:
        raise click.ClickException(str(error)) from error
    path = save(f"throughput-{short_name(model or shape)}", rows, out)
    labelled = [row | {"name": f"{row['workload']}: {row['method']}"} for row in rows]
    bar_chart(labelled, "name", "replies/s", path.with_suffix(".png"))
    click.echo(f"{machine()}\n{path}")


def run(model: str | None, shape: str, settings: dict[str, Any]) -> list[Row]:
    rows, dtype = [], choose_dtype(settings["dtype"])
    with tempfile.TemporaryDirectory() as scratch:
        folder = model or write_stand_in(shape, Path(scratch, shape), settings["layers"])
        checkpoint = Checkpoint(str(folder))
        subject = Subject(checkpoint, not model, dtype, settings["kernels"], settings["max_tokens"])
        for path in sources(subject, Path(scratch), settings):
            workload = Workload(subject, path, settings["directions"])
            found = list(
                compare(workload, settings["against"], settings["rounds"], settings["vllm_args"])
            )
            show(f"{short_name(model or shape)}, {dtype}, {path.stem}", found)
            rows += [{"workload": path.stem, "dtype": dtype} | row for row in found]
    return rows


if __name__ == "__main__":
    main()
