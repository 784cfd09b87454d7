import shlex
from pathlib import Path

import click

from feelscope.cli import options


@click.command("status")
@click.argument("run", type=options.PATH)
def command(run: Path) -> None:
    """Say what is done in a run, and what is left.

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
    click.echo("\nNext:")
    for line in left or [shlex.join(["feelscope", "report", str(run), "--out", "report"])]:
        _echo(f"  {line}")


def _echo(line: str) -> None:
    """Names come from files, so they may hold a terminal's control codes."""
    click.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
