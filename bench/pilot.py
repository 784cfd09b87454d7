"""A pilot's estimate against the study that goes on from it, which is 20 times its size.

python -m bench.pilot --out results

The model is real. The judge is a loopback server behind the real SDK, whose answers take a set time
on average. The pilot and the study each have a process of their own, as a user's would.
"""

import logging
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click

import feelscope
from bench.record import Measurement, bar_chart, out_option, save, show
from bench.simulated import Api

TARGET = 0.3  # the share by which the estimate may be off
JUDGE = "claude-sonnet-4-6"
STUDY = """
models = ["{model}"]
protocols = ["rejection-3", "neutral-3"]
rollouts = {rollouts}
max_new_tokens = {tokens}
judges = [{{ name = "{judge}", base_url = "{url}", concurrency = 8 }}]
reference = false
what_if = {{ protocols = ["rejection-3"], after = [1], conversations = 3, only_tested = true }}
"""


def timed(function: str, file: Path, out: Path) -> tuple[float, Any]:
    """Importing is left out, on both sides."""
    os.environ["ANTHROPIC_API_KEY"] = "loopback"
    logging.getLogger("feelscope").setLevel(logging.ERROR)
    call = getattr(feelscope, function)
    started = time.perf_counter()
    result = call(file, out)
    return time.perf_counter() - started, result


def in_a_process(function: str, file: Path, out: Path) -> tuple[float, Any]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(timed, function, file, out).result()


def measure(api: Api, file: Path, out: Path) -> tuple[Measurement, list[Measurement]]:
    _, pilot = in_a_process("pilot_study", file, out)
    asked = api.answered[JUDGE]
    seconds, _ = in_a_process("study", file, out)
    low, likely, high = (3600 * hours for hours in pilot.left.hours)
    row: Measurement = {"case": f"{pilot.planned / pilot.conversations:g} times the pilot"}
    row |= {"pilot": pilot.seconds, "low": low, "estimate": likely, "high": high, "study": seconds}
    row |= {"off by": likely / seconds - 1, "target": TARGET}
    row |= {"requests foreseen": sum(x.requests for x in pilot.left.bills)}
    stages = [{"stage": x.stage, "seconds": x.seconds} for x in pilot.left.costs]
    return row | {"requests sent": api.answered[JUDGE] - asked}, stages


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--rollouts", default=40, show_default=True, help="For each of two protocols.")
@click.option("--tokens", default=24, show_default=True, help="The cap on a reply.")
@click.option("--judge-seconds", default=1.0, show_default=True, help="From 4, it is the busiest.")
@out_option
def main(model: str, rollouts: int, tokens: int, judge_seconds: float, out: Path) -> None:
    api = Api({JUDGE: judge_seconds}, spread=0.3)
    with tempfile.TemporaryDirectory() as folder, api.serving():
        sizes = {"rollouts": rollouts, "tokens": tokens}
        file = Path(folder, "study.toml")
        file.write_text(STUDY.format(model=model, judge=JUDGE, url=api.url, **sizes))
        row, stages = measure(api, file, Path(folder, "out"))
    show("The pilot's estimate, by stage", stages)
    show("Seconds", [row])
    click.echo(save("pilot", [row | {"stages": stages}], out))
    bar_chart(stages, "stage", "seconds", out / "pilot.png")


if __name__ == "__main__":
    main()
