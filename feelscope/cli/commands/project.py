import gc
import sys
from typing import Any

import click

from feelscope.cli import options
from feelscope.collector import uncollected


@click.command("project")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=options.PATH)
@options.model("The reader; repeat for more.  [default: the run's own model]", several=True)
@options.label
@options.template
@click.option("--directions", multiple=True, type=options.PATH, help="A set; repeat for more.")
@click.option("--out", type=options.PATH, help="[default: RUN/projections/LABEL]")
@options.loading
@options.max_tokens
@click.option("--layers", metavar="10,20-30", help="Read these only, and stop at the deepest.")
@click.option(
    "--at",
    metavar="NAME,NAME",
    help="Positions, such as thought_mean.  [default: prompt_end,reply_end,reply_mean]",
)
@click.option("--keep-states", is_flag=True, help="Store pooled states: new sets need no model.")
@click.option("--tokens", metavar="LAYERS", help="Also store each token's projections there.")
@click.option("--shard", metavar="I/N", help="Do every Nth block, from block I. Then run `merge`.")
@options.workers
@options.overwrite
@options.force
def command(**settings: Any) -> None:
    """Project every reply, at every layer, onto feeling directions.

    SOURCE is a run folder or a conversations file. Running the command again resumes it. With
    --keep-states it needs no --directions.

    \b
    Example:
      feelscope project runs/puzzle --directions feelings.safetensors --keep-states
    """
    with uncollected():
        from feelscope.workflows.project import project

        gc.freeze()  # torch stays until the process ends, so no later collection need walk it

    for path in project(**settings):
        click.echo(path)
    if "triton" not in sys.modules:  # which would report its objects as leaked
        gc.freeze()  # nor need the last one walk transformers
