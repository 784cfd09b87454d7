"""`feelscope probe` and its subcommands."""

from typing import Any

import click

import feelscope
from feelscope.cli import options

LOADING = options.together(options.template, options.loading, options.max_tokens)


@click.group("probe")
def group() -> None:
    """Train a monitor from labelled transcripts, and flag new ones with it.

    \b
    Example:
      feelscope probe train runs/agents --label cheated --model M --out cheated.safetensors
    """


@group.command(context_settings={"show_default": True})
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--label",
    required=True,
    metavar="NAME",
    help="An outcome, a column or a judge's rating, with any cut, as in 'rating>=5'.",
)
@options.model("The reader.  [default: the one that kept states, or the writer]", required=False)
@click.option("--out", required=True, type=options.PATH, help="The safetensors file to write.")
@click.option(
    "--group",
    metavar="NAME",
    help="What the folds hold out whole.  [default: the task, or else the conversation]",
)
@click.option(
    "--control", metavar="SOURCE", type=options.PATH, help="Ordinary replies, for the threshold."
)
@click.option("--fpr", type=float, default=0.01, help="The threshold's false-positive rate.")
@click.option(
    "--pooling",
    metavar="NAME,NAME",
    help="Choose among these.  [default: peak,mean,last; from kept states, mean,last]",
)
@click.option("--layers", metavar="10,20-30", help="Choose among these.  [default: all]")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="For folds and shuffles.")
@LOADING
@options.overwrite
def train(**settings: Any) -> None:
    """Fit a linear probe at every layer, and test it on unseen groups beside its baselines.

    SOURCE is a run folder or a file of conversations or texts. If there are several, each is also
    left out in turn. The table goes to OUT.csv, and the figure to OUT.png.

    \b
    Example:
      feelscope probe train runs/puzzle --label 'rating>=5' --out upset.safetensors
    """
    click.echo(feelscope.train_probe(**settings).summary)
    click.echo("Wrote {0}, with {0}.csv and {0}.png.".format(settings["out"]))


@group.command()
@click.argument("probe", metavar="FILE", type=options.PATH)
@click.argument("source", type=options.PATH)
@click.option("--out", required=True, type=options.PATH, help="The CSV file to write.")
@options.model("The reader.  [default: the probe's own model]", required=False)
@click.option("--layer", type=click.IntRange(min=0), help="[default: the probe's own]")
@click.option(
    "--pooling",
    type=click.Choice(["mean", "last", "peak"]),
    help="[default: the probe's own, or else mean]",
)
@click.option("--threshold", type=float, help="Flag scores over this.  [default: the probe's own]")
@LOADING
@options.force
def score(**settings: Any) -> None:
    """Score each reply with a probe, and give the passage that set each flag off.

    \b
    Example:
      feelscope probe score upset.safetensors new.jsonl --out flags.csv
    """
    click.echo(feelscope.score_probe(**settings))
