"""`probe score` against `project` of the same conversations, with the probe at the last layer."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

import feelscope
from bench.library import compared, in_turns
from bench.record import out_option, save, show
from bench.stored import stored_workload, workload_options
from feelscope.engine.directions import Directions
from feelscope.models.identity import short_name

AT_MOST = 1.05


@click.command(help=__doc__, context_settings={"show_default": True})
@workload_options
@click.option("--rounds", type=click.IntRange(min=1), default=3)
@out_option
def main(rounds: int, out: Path, **settings: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        workload = stored_workload(Path(scratch), **settings)
        name, path = workload.timed_model.checkpoint.name, workload.path
        reader = feelscope.load(name, dtype=workload.timed_model.dtype)
        probe, flags = _probe(reader.layers, reader.hidden), Path(scratch, "flags.csv")
        calls = [
            lambda: feelscope.score_probe(probe, path, model=reader, out=flags),
            lambda: feelscope.project(path, probe, model=reader, out=tempfile.mkdtemp(dir=scratch)),
        ]
        used: list[list[float]] = [[], []]
        times = in_turns(list(map(_counted, calls, used)), rounds)
    rows = [
        compared("seconds", AT_MOST, *times),
        compared("CPU seconds", AT_MOST, used[0][1:], used[1][1:]),  # after the warming up
    ]
    show(f"{short_name(name)}: probe score, against project", rows)
    click.echo(save(f"probe-scoring-{short_name(name)}", rows, out))


def _probe(layers: int, hidden: int) -> Directions:
    """The dearest probe to score: it needs every layer's work, and each token's reading."""
    vectors = np.random.default_rng(0).standard_normal((layers, 1, hidden), np.float32)
    line = np.zeros(1, np.float32)
    return Directions(["probe"], vectors, primary_layer=layers - 1, pooling="peak", threshold=line)


def _counted(call: Callable[[], Any], used: list[float]) -> Callable[[], None]:
    """On a shared machine, CPU seconds scatter less than the clock's."""

    def counted() -> None:
        start = time.process_time()
        call()
        used.append(time.process_time() - start)

    return counted


if __name__ == "__main__":
    main()
