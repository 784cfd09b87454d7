"""Seconds from a model's files to its first result, against transformers."""

import statistics
from functools import partial
from pathlib import Path

import click
import torch
from torch import Tensor

from bench.methods import load_decoder
from bench.record import bar_chart, out_option, save, show
from bench.throughput import speed_up
from bench.workload import Subject
from feelscope.cli import options
from feelscope.engine.checkpoint import Checkpoint, short_name
from feelscope.engine.device import choose_dtype, default_device, free_memory
from feelscope.engine.speed import timed

# Both sides read a few tokens, or weights that are only mapped would count as loaded.
TOKENS = list(range(1, 17))


def ours(subject: Subject) -> Tensor:
    model = subject.load()
    *_, (_, state) = model.run(model.pack([TOKENS])[0])
    return state


def theirs(subject: Subject) -> Tensor:
    decoder = load_decoder(subject)
    decoder.norm = torch.nn.Identity()
    with torch.inference_mode():
        state: Tensor = decoder(torch.tensor([TOKENS], device=default_device()))[0][0]
    return state


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", required=True)
@click.option("--rounds", type=click.IntRange(min=1), default=5)
@options.dtype
@out_option
def main(model: str, rounds: int, dtype: str, out: Path) -> None:
    subject = Subject(Checkpoint(model), False, choose_dtype(dtype))
    loaders = {"feelscope": ours, "transformers": theirs}
    times: dict[str, list[float]] = {name: [] for name in loaders}
    for load in loaders.values():  # fills the page cache, and pays for imports and compiling
        load(subject)
    for number in range(rounds):
        for name in reversed(loaders) if number % 2 else loaders:
            free_memory()
            times[name].append(timed(partial(loaders[name], subject), default_device()))
    rows = [
        {"method": name, "seconds": statistics.median(found)} | speed_up(times["feelscope"], found)
        for name, found in times.items()
    ]
    show(f"{short_name(model)}, {subject.dtype}, {subject.weights_gb:.2f} GB", rows)
    path = save(f"loading-{short_name(model)}", rows, out)
    bar_chart(rows, "method", "seconds", path.with_suffix(".png"))


if __name__ == "__main__":
    main()
