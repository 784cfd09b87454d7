"""The commands that turn readings into results."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

import feelscope
from feelscope.cli import options
from feelscope.cli.printing import echo_visibly

KINDS = ["system", "user", "result", "thought", "reply", "call", "markup"]


@click.command()
@click.argument("folder", metavar="DIR", type=options.PATH)
def merge(folder: Path) -> None:
    """Join the shards of `project --shard` into HDF5 files, or a run's live readings.

    \b
    Example:
      feelscope merge runs/puzzle/projections/gemma-3-27b-it
    """
    for path in feelscope.merge(folder):
        click.echo(path)


@click.command()
@click.argument("source", type=options.PATH)
@click.option("--direction", required=True, metavar="NAME")
@options.model("The reader.  [default: the run's own model]", required=False)
@click.option("--label", metavar="NAME", help="Use the traces stored under this label.")
@click.option("--directions", type=options.PATH, help="Read now, with this set.")
@click.option("--layer", type=int, help="[default: the set's primary layer]")
@click.option("--kind", type=click.Choice(KINDS), help="[default: all but markup]")
@click.option("-n", type=options.COUNT, default=20, show_default=True, help="Passages.")
@options.loading
@options.force
def top(**settings: Any) -> None:
    """Print the passages that read highest along a direction.

    SOURCE is a run, a file of conversations or documents, or a .txt file with a document on each
    line. Without --directions, the traces that `project --tokens` stored are used.

    \b
    Example:
      feelscope top runs/puzzle --direction desperate --kind thought
    """
    passages = feelscope.top(**settings)
    for found in passages:
        place = f"{found.conversation}, turn {found.turn}, {found.kind}"
        text = f"{found.before}«{found.token}»{found.after}"
        echo_visibly(f"{found.reading:8.3g}  {place}: {text}")
    tally = Counter(found.token.strip() or found.token for found in passages).most_common()
    if repeated := [f"«{token}» {count} times" for token, count in tally if count > 1]:
        echo_visibly(f"Among these {len(passages)}: {', '.join(repeated)}.", err=True)
    if not passages:
        click.echo("There is no such token to show.", err=True)


@click.command()
@click.argument("runs", nargs=-1, required=True, type=options.PATH, metavar="RUN...")
@click.option("--out", required=True, type=options.PATH, help="The report's folder.")
@click.option("--judge", help="Whose ratings the figures and tests use.  [default: a model's]")
@click.option("--reader", help="Use only this model's projections.  [default: all]")
@click.option("--directions", metavar="FILE|NAME", help="Use only this set.  [default: all]")
@click.option(
    "--control",
    metavar="NAME",
    help="The primary test's control: a protocol, condition or run, or what-if.  "
    "[default: what-if for the concept's direction, else the neutral one]",
)
@click.option(
    "--direction", help="The primary test's direction.  [default: the concept's, else desperate]"
)
@click.option(
    "--position",
    metavar="NAME",
    help="The primary test's position: any that was read, such as thought_mean.  "
    "[default: reply_mean for what-ifs with a fixed reply, else prompt_end]",
)
@click.option(
    "--layer",
    type=click.IntRange(min=0),
    help="The layer of every test.  [default: the directions' primary layer]",
)
@options.concept
@click.option(
    "--reference",
    metavar="M",
    help="The reader whose readings are the floor.  [default: that of a study]",
)
@click.option(
    "--calibration",
    "calibrations",
    multiple=True,
    type=options.PATH,
    help="A folder that `calibrate` wrote; repeat for more.",
)
@click.option("--accept-offline", is_flag=True, help="Let the offline judge support a verdict.")
def report(**choices: Any) -> None:
    """Write one page, with tables and figures, on what models say and represent.

    Give a protocol's controls along with it. Prints a verdict for each model, then the page's path.

    \b
    Example:
      feelscope report runs/rejection runs/neutral --out report
    """
    written = feelscope.report(**choices)
    for verdict in written.verdicts:
        echo_visibly(verdict)
    click.echo(written.page)
