from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from feelscope.cli import options

if TYPE_CHECKING:
    from feelscope.experiment.studies.estimate import StudyEstimate


@click.command("study")
@click.argument("file")
@click.option("--out", required=True, type=options.PATH, metavar="DIR")
@click.option("--dry-run", is_flag=True, help="Print the plan and what it would take, and stop.")
@options.kernels
@options.workers
@options.ray_address
@click.option("--overwrite", is_flag=True, help="Redo the stages whose settings have changed.")
def command(file: str, out: Path, dry_run: bool, **settings: Any) -> None:
    """Take models × protocols through directions, rollouts, judges, projections and the report.

    FILE is a TOML file, or a shipped study: post, demo or sweep. Running it again resumes it.

    \b
    Example:
      feelscope study post --out results --dry-run
    """
    from feelscope.workflows.study import estimate_study, study

    if dry_run:
        _print_plan(estimate_study(file, out))
        return
    report = study(file, out, **settings)
    click.echo("\n".join([*report.verdicts, str(report.page)]))


def _print_plan(plan: "StudyEstimate") -> None:
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Column, Table

    counts = ("rollouts", "done", "sampled_tokens", "read_tokens", "judge_requests", "judge_tokens")
    headings = (Column(name.replace("_", " "), justify="right") for name in (*counts, "disk"))
    table = Table("run", *headings, box=None)
    for name, runs in [*((run.folder, [run]) for run in plan.runs), ("total", plan.runs)]:
        sizes = [run.disk_bytes for run in runs if run.disk_bytes is not None]
        disk = decimal(sum(sizes)) if len(sizes) == len(runs) else "unknown"
        table.add_row(name, *(f"{sum(getattr(run, x) for run in runs):,}" for x in counts), disk)
    Console(width=200, markup=False, emoji=False).print(table)
    click.echo(f"New rollouts are estimated at {plan.reply_tokens:,} tokens a reply.")
    click.echo("Of finished ones, only the judging that is left is counted.")
    click.echo("Weights, directions and positive controls are not counted.")
    if plan.stories_to_write:
        click.echo(f"The directions also need {plan.stories_to_write:,} stories to be written.")
    for problem in plan.problems:
        click.echo(f"The study cannot start yet: {problem}")
