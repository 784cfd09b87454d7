"""Tokens a second from vLLM while it is watched, against the same engine unwatched.

python -m bench.watching --shape gemma-3-27b

It reads 171 random directions, at one layer and at all, under a limit that is never reached. Each
side has an engine of its own, one after the other, and writes the same seeded replies.
"""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import click
import numpy as np
import psutil

from bench.generation import draw_requests
from bench.loading import write_checkpoint
from bench.record import Measurement, bar_chart, out_option, save, show
from bench.rounds import NOT_INSTALLED
from bench.shapes import SHAPES
from bench.workload import TimedModel
from feelscope.cli import options
from feelscope.device import choose_dtype, default_device
from feelscope.engine.directions import Directions
from feelscope.errors import UserError
from feelscope.generation.base import Reply, Request, Sampling, generate
from feelscope.generation.vllm.backend import VllmBackend
from feelscope.generation.watching import Limit, Watch
from feelscope.models.checkpoint import Checkpoint

SIDES = ("unwatched", "one layer", "all layers")
DIRECTIONS = 171


def watches(checkpoint: Checkpoint) -> list[Watch | None]:
    shape, layer = (checkpoint.layers, DIRECTIONS, checkpoint.hidden), checkpoint.layers * 2 // 3
    vectors = np.random.default_rng(0).standard_normal(shape, np.float32)
    directions = Directions([f"d{number}" for number in range(DIRECTIONS)], vectors)
    one = Watch(directions, [layer], (Limit("d0", layer, 1e30),))
    return [None, one, replace(one, layers=directions.layer_numbers)]


def clock(backend: Any) -> float:
    """The time on a GPU. Without one it is the engine's CPU time, which other jobs change less."""
    if default_device().type == "cuda":
        return perf_counter()
    return float(sum(psutil.Process(backend.engine.process.pid).cpu_times()[:2]))


def rate(backend: VllmBackend, requests: list[Request]) -> float:
    backend.steer([])  # empties the cache
    start, replies = clock(backend), (reply for _, reply in generate(backend, enumerate(requests)))
    tokens = sum(len(x.reply_ids or ()) for x in replies if isinstance(x, Reply))
    return tokens / (clock(backend) - start)


def compare(
    model: TimedModel, engine_args: dict[str, Any], rows: int, prompt: int, reply: int, rounds: int
) -> Iterator[Measurement]:
    checkpoint, medians = model.checkpoint, []
    requests = draw_requests(model.words, rows, prompt, reply, spread=0.0)
    settings: dict[str, Any] = {"concurrency": rows, "engine_args": engine_args}
    for side, watch in zip(SIDES, watches(checkpoint), strict=True):
        with VllmBackend(checkpoint, model.dtype, watch=watch, **settings) as backend:
            rate(backend, [replace(x, sampling=Sampling(1.0, 4)) for x in requests])  # to warm up
            rates = [rate(backend, requests) for _ in range(rounds)]
        medians.append(median(rates))
        found = {"tokens/s": medians[-1], "least": min(rates), "most": max(rates)}
        yield {"work": side, "rounds": rounds, "ratio": medians[-1] / medians[0]} | found


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", help="A model of your own, in place of --shape.")
@click.option("--shape", type=click.Choice(list(SHAPES)), help="Random weights, written to TMPDIR.")
@click.option("--vllm-args", default="{}", help="JSON, for vLLM's EngineArgs.")
@click.option("--rows", type=click.IntRange(min=1), default=256)
@click.option("--prompt", type=click.IntRange(min=1), default=64, help="Words in a prompt.")
@click.option("--reply", type=click.IntRange(min=1), default=256, help="Tokens in a reply.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
@options.dtype
@out_option
def main(
    model: str | None, shape: str | None, vllm_args: str, dtype: str, out: Path, **sizes: int
) -> None:
    if bool(model) == bool(shape):
        raise click.UsageError("Give either --model or --shape.")
    if not find_spec("vllm"):
        click.echo(save("watching", [{"work": x, "note": NOT_INSTALLED} for x in SIDES], out))
        return
    try:
        with tempfile.TemporaryDirectory() as scratch:
            source = str(write_checkpoint(shape, None, Path(scratch, shape)) if shape else model)
            timed_model = TimedModel(Checkpoint(source), False, choose_dtype(dtype))
            rows = list(compare(timed_model, json.loads(vllm_args), **sizes))
    except UserError as error:
        raise click.ClickException(str(error)) from error
    show(f"Watching {shape or model} in {choose_dtype(dtype)}", rows)
    click.echo(save("watching", rows, out))
    bar_chart(rows, "work", "tokens/s", out / "watching.png")


if __name__ == "__main__":
    main()
