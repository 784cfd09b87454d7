"""Set what the pieces of `make gpu-bench` have saved beside the GPU targets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from bench.record import Measurement, out_option, show
from feelscope.files import read_json, write_json

OF_CEILING = {"gemma-3-27b": 0.90, "gemma-4-31b": 0.85, "gemma-4-26b-a4b": 0.55}
LOADED = "gemma-3-12b"
TRANSFORMERS = ["per-conversation", "flex", "cached", "cached-flex"]


class Figure(NamedTuple):
    work: str
    file: str  # without .json
    method: str
    column: str
    target: float | None  # the least that meets it


def figures(shapes: list[str], loaded: str) -> Iterator[Figure]:
    for x in shapes:
        yield Figure(
            "share of the ceiling", f"pass-{x}", "feelscope", "of ceiling", OF_CEILING.get(x)
        )
    for x in shapes:
        yield Figure("speed against vLLM", f"vllm-{x}", "vllm", "our speed-up", 1.0)
    for x in shapes:
        work = "share of the time left without projection and writing"
        yield Figure(work, f"pass-{x}", "forward-only", "our speed-up", 0.98)
    work = "speed to a first result, against transformers"
    yield Figure(work, f"loading-{loaded}", "transformers", "our speed-up", 1.0)
    for x in shapes:
        for method in (f"transformers-{kind}" for kind in TRANSFORMERS):
            yield Figure(
                f"speed against {method}", f"transformers-{x}", method, "our speed-up", None
            )


def judge(figure: Figure, out: Path) -> Measurement:
    path = out / f"{figure.file}.json"
    record = read_json(path) if path.exists() else {"rows": []}
    row: Measurement = next((row for row in record["rows"] if row["method"] == figure.method), {})
    value = row.get(figure.column)
    found = {"work": figure.work, "piece": figure.file, "target": figure.target, "measured": value}
    verdict = _verdict(figure.target, value, record) if value else _why_not(row, record)
    return found | {"rounds": row.get("rounds"), "verdict": verdict, "GPU": record.get("gpu")}


def _verdict(target: float | None, value: float, record: dict[str, Any]) -> str:
    if not record["gpu"] or any(x.startswith("--layers") for x in record["arguments"]):
        return "only a rehearsal"
    if target is None:
        return "no target"
    return "met" if value >= target else "MISSED"


def _why_not(row: Measurement, record: dict[str, Any]) -> str:
    if not all(layer["passed"] for layer in record.get("check", [])):
        return "WRONG NUMBERS"
    return str(row.get("note", "not measured"))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--shape", "shapes", multiple=True, default=list(OF_CEILING))
@click.option("--loaded", default=LOADED, help="The shape that `bench.loading` read.")
@out_option
def main(shapes: tuple[str, ...], loaded: str, out: Path) -> None:
    rows = [judge(figure, out) for figure in figures(list(shapes), loaded)]
    write_json(out / "targets.json", rows)
    show("The GPU targets, each a lower bound", rows)


if __name__ == "__main__":
    main()
