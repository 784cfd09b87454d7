"""`feelscope directions import`."""

from pathlib import Path
from typing import Any

import click

from feelscope.cli import options


def _numbers(_context: object, _option: object, text: str | None) -> list[int] | None:
    try:
        return [int(part) for part in text.split(",")] if text else None
    except ValueError:
        raise click.BadParameter("give whole numbers in the file's order, as in 7,14.") from None


@click.command("import")
@click.argument("file", type=options.PATH)
@click.option("--model", required=True, metavar="M", help="The model that they were made for.")
@click.option(
    "--counting",
    required=True,
    type=click.Choice(["blocks", "from-one", "hidden-states"]),
    help="How FILE numbers layers. The first block's output is 0 in blocks and 1 in the others. "
    "hidden-states indexes transformers' list, which starts with the embeddings.",
)
@click.option("--out", required=True, type=options.PATH, help="The safetensors file to write.")
@click.option("--names", metavar="A,B", help="The directions' names, if FILE does not give them.")
@click.option(
    "--layers",
    metavar="7,14",
    callback=_numbers,
    help="The layers of FILE's rows, in its own counting, if it covers only some and does not say.",
)
@click.option("--force", is_flag=True, help="Accept a FILE that names another model.")
@options.overwrite
def command(file: Path, out: Path, names: str | None, **settings: Any) -> None:
    """Convert another tool's vectors from .npz, .npy or .pt. No code in FILE is run.

    \b
    Example:
      feelscope directions import vectors.npz --model Qwen/Qwen2.5-1.5B-Instruct \\
          --counting blocks --out theirs.safetensors
    """
    from feelscope.workflows.import_directions import import_directions

    listed = [name.strip() for name in names.split(",")] if names else None
    imported = import_directions(file, out=out, names=listed, **settings)
    layers = ", ".join(map(str, imported.layer_numbers))
    click.echo(f"{out}: {', '.join(imported.names)} at the outputs of blocks {layers} (from 0)")
