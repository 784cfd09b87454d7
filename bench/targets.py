"""Set what the pieces of `make gpu-bench` have saved beside the GPU targets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from bench.record import Measurement, out_option, show
from feelscope.files import read_json, write_json

OF_CEILING = {"gemma-3-27b": 0.92, "gemma-4-31b": 0.90, "gemma-4-26b-a4b": 0.70}
LOADED, USED = "gemma-3-12b", "half-gemma-3-12b"
TRANSFORMERS = ["per-conversation", "flex", "cached", "cached-flex"]


class Figure(NamedTuple):
    work: str
    file: str  # without .json
    row: str  # a value that only the wanted row has
    column: str
    target: float | None
    bound: str = "at least"


def figures(shapes: list[str], loaded: str, used: str) -> Iterator[Figure]:
    for x in shapes:
        yield Figure(
            "share of the ceiling", f"pass-{x}", "feelscope", "of ceiling", OF_CEILING.get(x)
        )
    for x in shapes:
        yield Figure("speed against vLLM", f"vllm-{x}", "vllm", "our speed-up", 1.0)
    for x in shapes:
        work = "share of the time left without projection and writing"
        yield Figure(work, f"pass-{x}", "forward-only", "our speed-up", 0.98)
    yield from _in_use(used)
    work = "speed to a first result, against transformers"
    yield Figure(work, f"loading-{loaded}", "transformers", "our speed-up", 1.0)
    for x, target in {"one layer": 0.97, "all layers": 0.90}.items():
        yield Figure(f"speed of vLLM with {x} watched", "watching", x, "ratio", target)
    for x in shapes:
        for method in (f"transformers-{kind}" for kind in TRANSFORMERS):
            yield Figure(
                f"speed against {method}", f"transformers-{x}", method, "our speed-up", None
            )


def _in_use(shape: str) -> Iterator[Figure]:
    work = "time to trace all layers, against read"
    yield Figure(work, f"tracing-{shape}", "trace", "ratio", 1.2, "at most")
    work = "speed with streamed weights, against resident ones"
    yield Figure(work, f"streaming-{shape}", "streamed", "our speed-up", 0.85)
    for x in ("even lengths", "uneven lengths"):
        work = f"speed of generating {x}, against transformers"
        yield Figure(work, "generation", f"{x}, feelscope", "ratio", 1.0)
    for x in ("project, a model's first", "project, later"):
        yield Figure(
            f"time of {x}, against import torch", "startup", x, "times the import", 2.0, "at most"
        )


def judge(figure: Figure, out: Path) -> Measurement:
    path = out / f"{figure.file}.json"
    record = read_json(path) if path.exists() else {"rows": []}
    row: Measurement = next((row for row in record["rows"] if figure.row in row.values()), {})
    value = row.get(figure.column)
    target = figure.target and f"{figure.bound} {figure.target}"
    found = {"work": figure.work, "piece": figure.file, "target": target, "measured": value}
    verdict = _verdict(figure, value, record) if value else _why_not(row, record)
    return found | {"rounds": row.get("rounds"), "verdict": verdict, "GPU": record.get("gpu")}


def _verdict(figure: Figure, value: float, record: dict[str, Any]) -> str:
    if not record["gpu"] or any(x.startswith("--layers") for x in record["arguments"]):
        return "only a rehearsal"
    if figure.target is None:
        return "no target"
    met = value <= figure.target if figure.bound == "at most" else value >= figure.target
    return "met" if met else "MISSED"


def _why_not(row: Measurement, record: dict[str, Any]) -> str:
    if not all(layer["passed"] for layer in record.get("check", [])):
        return "WRONG NUMBERS"
    return str(row.get("note", "not measured"))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--shape", "shapes", multiple=True, default=list(OF_CEILING))
@click.option("--loaded", default=LOADED, help="The shape that `bench.loading` read.")
@click.option("--used", default=USED, help="The shape that was traced and streamed.")
@out_option
def main(shapes: tuple[str, ...], loaded: str, used: str, out: Path) -> None:
    rows = [judge(figure, out) for figure in figures(list(shapes), loaded, used)]
    write_json(out / "targets.json", rows)
    show("The GPU targets", rows)


if __name__ == "__main__":
    main()
