import shlex
from pathlib import Path

import click

from feelscope.cli import options


@click.command("status")
@click.argument("run", type=options.PATH)
def command(run: Path) -> None:
    """Say what is done in a run, and what is left.

    In the commands that it gives, words in capitals stand for what only you know.

    \b
    Example:
      feelscope status runs/gemma-3
    """
    from feelscope.workflows.status import status

    stages = status(run)
    width = max(len(stage.name) for stage in stages)
    for stage in stages:
        _echo(f"{stage.name:{width}}  {stage.state}")
    left = [stage.next_command for stage in stages if stage.next_command]
    if len(stages) > 1:  # There are replies, and a report needs no projections.
        left.append(shlex.join(["feelscope", "report", str(run), "--out", "report"]))
    click.echo("\nNext:")
    for line in left:
        _echo(f"  {line}")


def _echo(line: str) -> None:
    """Names come from files, so they may hold a terminal's control codes."""
    click.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
