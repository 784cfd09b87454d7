"""A pass whose weights stream from the disk against one whose weights stay, in memory and speed.

The bound on memory is the embedding, three layers and the activations. Those last are what the
resident pass needs beyond its weights. On a CPU, memory is the process's, over that before loading.
"""

import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click
import numpy as np

from bench.loading import write_checkpoint
from bench.measure import measure_call
from bench.record import Measurement, out_option, save, show
from bench.rounds import speed_up
from bench.shapes import SHAPES
from feelscope.cli import options
from feelscope.engine.checkpoint import Checkpoint
from feelscope.engine.device import DTYPES, choose_dtype
from feelscope.engine.identity import short_name
from feelscope.engine.loading import load_model
from feelscope.engine.pretrained import find_blocks, skeleton

LENGTH = 2048  # of each sequence


def one_way(model: str, stream: bool, tokens: int, rounds: int, **settings: Any) -> Measurement:
    checkpoint = Checkpoint(model)
    _ = skeleton(checkpoint), checkpoint.tokenizer  # so that neither counts as weights
    _, before = measure_call(lambda: None)
    loaded = load_model(checkpoint, stream_weights=stream, **settings)
    if loaded.streamed != stream:
        raise click.ClickException("The weights do not fit, so there is nothing to compare with.")
    shape = max(1, tokens // LENGTH), min(tokens, LENGTH)
    packs = loaded.pack(list(np.random.default_rng(0).integers(loaded.vocabulary, size=shape)))

    def read() -> None:
        for pack in packs:
            for _ in loaded.run(pack):
                pass

    seconds, peaks = zip(*(measure_call(read) for _ in range(rounds + 1)), strict=True)
    return {"seconds": list(seconds[1:]), "peak GB": max(peaks[1:]) - before}


def compare(model: str, tokens: int, rounds: int, dtype: str, engine: str) -> list[Measurement]:
    found = []
    for stream in (False, True):  # each in a new process, whose memory is all its own
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            way = process.submit(one_way, model, stream, tokens, rounds, dtype=dtype, engine=engine)
            found.append(way.result())
    resident, streamed = found
    whole, embedding, *layers = _gigabytes(Checkpoint(model), dtype)
    activations = max(0, resident["peak GB"] - whole)
    streamed |= {"bound GB": embedding + 3 * max(layers) + activations}
    streamed |= speed_up(streamed["seconds"], resident["seconds"])
    return [
        {"weights": name} | row | {"seconds": statistics.median(row["seconds"])}
        for name, row in (("resident", resident), ("streamed", streamed))
    ]


def _gigabytes(checkpoint: Checkpoint, dtype: str) -> list[float]:
    """Of the whole model, its embedding, and each layer."""
    model, each = skeleton(checkpoint), DTYPES[dtype].itemsize / 1e9
    parts = [model, model.get_input_embeddings(), *find_blocks(model, checkpoint)[1]]
    return [each * sum(x.numel() for x in part.parameters()) for part in parts]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", help="A model of your own, in place of --shape.")
@click.option("--shape", type=click.Choice(list(SHAPES)), help="Random weights, written to TMPDIR.")
@click.option("--tokens", type=click.IntRange(min=1), default=65_536, help="A block has as many.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
@options.dtype
@options.engine
@out_option
def main(model: str | None, shape: str | None, dtype: str, out: Path, **settings: Any) -> None:
    if bool(model) == bool(shape):
        raise click.UsageError("Give either --model or --shape.")
    with tempfile.TemporaryDirectory() as scratch:
        source = str(write_checkpoint(shape, None, Path(scratch, shape)) if shape else model)
        rows = compare(source, dtype=choose_dtype(dtype), **settings)
    show(short_name(source), rows)
    click.echo(save(f"streaming-{short_name(source)}", rows, out))


if __name__ == "__main__":
    main()
