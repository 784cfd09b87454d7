"""Printing what a study would take."""

from collections.abc import Iterator, Sequence

import click
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from feelscope.experiment.studies.estimate import StudyEstimate
from feelscope.experiment.studies.prices import SHIPPED

COUNTS = ("rollouts", "done", "sampled_tokens", "read_tokens", "judge_requests", "judge_tokens")


def print_estimate(plan: StudyEstimate) -> None:
    _print_table(["run", *COUNTS, "disk"], _runs(plan))
    headings = ["requests", "input tokens", "output tokens", "input $", "output $", "minutes"]
    _print_table(["work", *headings], _work(plan))
    click.echo("\n".join([*_totals(plan), "", "Assumed:", *(f"- {x}" for x in _assumed(plan))]))
    click.echo(f"To change these, pass --prices a file like {SHIPPED}.")
    for problem in plan.problems:
        click.echo(f"The study cannot start yet: {problem}")


def _print_table(headings: Sequence[str], rows: Iterator[list[str]]) -> None:
    numbers = (Column(name.replace("_", " "), justify="right") for name in headings[1:])
    table = Table(headings[0], *numbers, box=None)
    for row in rows:
        table.add_row(*row)
    Console(width=200, markup=False, emoji=False).print(table, "")


def _runs(plan: StudyEstimate) -> Iterator[list[str]]:
    for name, runs in [*((run.folder, [run]) for run in plan.runs), ("total", plan.runs)]:
        sizes = [run.disk_bytes for run in runs if run.disk_bytes is not None]
        disk = decimal(sum(sizes)) if len(sizes) == len(runs) else "unknown"
        yield [name, *(f"{sum(getattr(run, x) for run in runs):,}" for x in COUNTS), disk]


def _work(plan: StudyEstimate) -> Iterator[list[str]]:
    for bill in plan.bills:
        counts = (f"{x:,}" for x in (bill.requests, bill.input_tokens, bill.output_tokens))
        paid = (
            "unknown" if x is None else f"{x:,.2f}"
            for x in (bill.input_dollars, bill.output_dollars)
        )
        how = f"{bill.at_once} at a time" if bill.at_once else "in batches"
        yield [f"{bill.role}: {bill.model}, {how}", *counts, *paid, _minutes(bill.minutes)]
    for stage, minutes in (plan.gpu_minutes or {}).items():
        yield [f"GPU: {stage}", *[""] * 5, _minutes(minutes)]


def _totals(plan: StudyEstimate) -> Iterator[str]:
    if plan.minutes is None:
        least = max([0, *(bill.minutes for bill in plan.bills)])
        yield f"Time: at least {_minutes(least)} minutes. The GPU's needs the models' configs."
    else:
        at_once = f"as the {plan.assumed.gpu.name} and the APIs work at once"
        yield f"Time: about {_minutes(plan.minutes)} minutes, {at_once}."
    paid_in, paid_out = plan.input_dollars, plan.output_dollars
    parts = f"${paid_in:,.2f} for input and ${paid_out:,.2f} for output"
    yield f"Cost: ${paid_in + paid_out:,.2f}, which is {parts}."
    if unpriced := dict.fromkeys(x.model for x in plan.bills if x.input_dollars is None):
        yield f"That leaves out these models, which have no price: {', '.join(unpriced)}."
    if plan.stories_to_write:
        yield f"The directions also need {plan.stories_to_write:,} stories to be written."
    yield "Downloads, a local writer, positive controls, losses and the report are not counted."


def _assumed(plan: StudyEstimate) -> Iterator[str]:
    prices = plan.assumed
    api, gpu, tokens = prices.api, prices.gpu, prices.tokens
    yield (
        f"A reply has {plan.reply_tokens:,} tokens, a verdict {tokens.verdict:,} and a story "
        f"{tokens.story:,}. Thoughts are not counted."
    )
    for model in dict.fromkeys(bill.model for bill in plan.bills):
        if price := prices.models.get(model):
            yield f"A million tokens of {model} cost ${price.input:g} in and ${price.output:g} out."
    if any(bill.at_once for bill in plan.bills):
        yield (
            f"An API starts to answer in {api.seconds_to_first_token:g} s, writes "
            f"{api.tokens_per_second:g} tokens/s, and no rate limit is met."
        )
    if not all(bill.at_once for bill in plan.bills):
        yield f"A batch costs {api.batch_share:.0%} as much, and takes {api.batch_minutes:g} min."
    yield (
        f"There is one {gpu.name} with {gpu.memory_gb:g} GB, unless workers or "
        f"tensor_parallel_size ask for more. It generates at {gpu.bandwidth_share:.0%} of "
        f"{gpu.bandwidth_gb_per_second:,g} GB/s, reads at {gpu.tflops:,g} TFLOP/s "
        f"({gpu.expert_tflops:,g} with experts), and loads a model in {gpu.minutes_to_load:g} min."
    )


def _minutes(minutes: float) -> str:
    return f"{minutes:,.0f}" if minutes >= 10 else f"{minutes:.1f}"
