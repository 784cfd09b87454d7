"""`feelscope directions` and its subcommands."""

from pathlib import Path
from typing import Any

import click

import feelscope
from feelscope.cli import options


@click.group("directions")
def group() -> None:
    """Make, check, import and export feeling directions.

    \b
    Example:
      feelscope directions build stories.jsonl --model M --out feelings.safetensors
    """


@group.command(context_settings={"show_default": True})
@options.model("The writer: any model, or Claude.")
@click.option("--out", required=True, type=options.PATH, help="The .jsonl file to write.")
@click.option(
    "--feelings", metavar="A,B|FILE", help="With commas, or one a line.  [default: 30 shipped]"
)
@click.option("--topics", type=options.PATH, help="A file with one a line.  [default: 50 shipped]")
@click.option(
    "--per-topic", type=options.COUNT, default=4, help="Stories for each feeling and topic."
)
@click.option(
    "--neutral", type=click.IntRange(min=0), default=50, help="Dialogues, in OUT's .neutral.jsonl."
)
@click.option(
    "--backend",
    type=click.Choice(["auto", "vllm", "transformers", "openai", "anthropic"]),
    default="auto",
    help="auto is anthropic for a model named claude-…",
)
@click.option("--base-url", metavar="URL", help="The server, for openai or anthropic.")
@click.option("--temperature", type=float, default=1.0)
@click.option(
    "--max-new-tokens", type=options.COUNT, default=512, help="A longer story is dropped."
)
@click.option("--seed", type=int, default=0)
@click.option("--concurrency", type=options.COUNT, help="Requests at a time.")
@options.dtype
@options.overwrite
def stories(feelings: str | None, **settings: Any) -> None:
    """Have a model write stories for feelings × topics, and neutral dialogues.

    A story that names its feeling is dropped and asked for again, up to three times in all.

    \b
    Example:
      feelscope directions stories --model google/gemma-3-27b-it --out stories.jsonl
    """
    inline = feelings and "," in feelings and not Path(feelings[:255]).is_file()
    listed = str(feelings).split(",") if inline else feelings
    written = feelscope.write_stories(feelings=listed, **settings)
    click.echo(f"{written.stories_file}: {written.stories} stories")
    if written.neutral_file:
        click.echo(f"{written.neutral_file}: {written.neutral} neutral dialogues")
    for reason, count in written.dropped.items():
        click.echo(f"Dropped, {reason}: {count}")
    if missing := written.planned - written.stories - written.neutral:
        click.echo(f"Missing after three attempts: {missing} of {written.planned}")


@group.command()
@click.argument("stories", nargs=-1, type=options.PATH)
@options.model()
@click.option("--out", required=True, type=options.PATH, help="The safetensors file to write.")
@options.concept
@click.option(
    "--at",
    default="reply_mean",
    show_default=True,
    metavar="NAME",
    help="Where chat pairs are read.",
)
@options.template
@click.option(
    "--neutral",
    type=options.PATH,
    help="Texts whose tokens are to read 0 ± 1: with a `text` field, or a .txt file with one a "
    "line.  [default: the shipped ones]",
)
@click.option(
    "--method",
    type=click.Choice(["whiten", "pca"]),
    default="whiten",
    show_default=True,
    help="For plain texts: pca removes the neutral texts' top principal components instead.",
)
@click.option(
    "--hold-out",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Leave N topics out, for `directions check` to score the file on.",
)
@click.option(
    "--primary-layer",
    type=click.IntRange(min=0),
    help="Where the shuffled directions are built.  [default: two thirds of the depth]",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, help="For shuffles and --hold-out.")
@options.loading
@options.max_tokens
@options.overwrite
def build(out: Path, **settings: Any) -> None:
    """Build directions from stories, or from pairs of contrasting texts or chats.

    STORIES is JSON Lines or CSV with `emotion`, `topic` and `text`, or with `name`, `positive` and
    `negative`. A pair with a `user` is two replies to that. --concept adds that concept's pairs.
    With neither, the shipped stories and the pairs of distress are read.

    \b
    Example:
      feelscope directions build stories.jsonl --model google/gemma-3-27b-it \\
          --hold-out 10 --out feelings.safetensors
    """
    built = feelscope.build_directions(out=out, **settings)
    layers, count, _ = built.directions.shape
    click.echo(f"{out}: {count} directions at {layers} layers, primary layer {built.primary_layer}")


@group.command()
@click.argument("directions", type=options.PATH)
@click.argument("stories", nargs=-1, type=options.PATH)
@options.concept
@options.model("[default: the one that the file records]", required=False)
@click.option(
    "--run",
    "runs",
    type=options.PATH,
    multiple=True,
    help="A run that has been projected on DIRECTIONS. The positive control is run at its "
    "context length and stored in it, for the report. May be repeated.",
)
@click.option(
    "--out",
    type=options.PATH,
    help="A folder.  [default: DIRECTIONS' stem + -check, or -control with no STORIES]",
)
@click.option("--layer", type=int, help="The layer to print.  [default: the primary layer]")
@click.option("--neutral", type=options.PATH, help="The build's neutral texts, for a rebuild.")
@options.force
@options.loading
@options.max_tokens
def check(**settings: Any) -> None:
    """Score directions on held-out topics, run the positive control, and name the weak ones.

    Only those topics of STORIES that the build never read are scored. If STORIES is the build's
    corpus and it read them all, a copy is rebuilt without a quarter. With no STORIES there is no
    AUC.

    \b
    Example:
      feelscope directions check feelings.safetensors stories.jsonl --run runs/gemma
    """
    check = feelscope.check_directions(**settings)
    click.echo(f"{check}\nTables and figures: {check.folder}")


@group.command("import")
@click.argument("file", type=options.PATH)
@options.model("The model that they were made for.")
@click.option(
    "--counting",
    type=click.Choice(["blocks", "from-one", "hidden-states", "block-inputs"]),
    help="How FILE numbers layers. The first block's output is 0 in blocks and 1 in the others. "
    "hidden-states indexes transformers' list, which starts with the embeddings. "
    "A GGUF file needs none, nor does an SAE that names its layer.",
)
@click.option("--out", required=True, type=options.PATH, help="The safetensors file to write.")
@click.option("--names", metavar="A,B", help="The directions' names, if FILE does not give them.")
@click.option(
    "--layers",
    metavar="7,14-20",
    help="The layers of FILE's rows, in its own counting, if it covers only some and does not say.",
)
@click.option("--rows", metavar="12,4051", help="The features to take from an SAE's decoder.")
@click.option(
    "--calibrate", is_flag=True, help="Measure a zero, a unit and a null on neutral text."
)
@click.option("--neutral", type=options.PATH, help="For --calibrate.  [default: the shipped texts]")
@options.loading
@options.max_tokens
@click.option("--force", is_flag=True, help="Accept a FILE that names another model.")
@options.overwrite
def import_(out: Path, names: str | None, **settings: Any) -> None:
    """Convert another tool's vectors. No code in FILE is run.

    FILE is .gguf, .safetensors, .npz, .npy or .pt, or a folder with one for each layer. It may
    also be an SAE's file or folder.

    \b
    Example:
      feelscope directions import vectors.npz --model Qwen/Qwen2.5-1.5B-Instruct \\
          --counting blocks --out theirs.safetensors
    """
    listed = [name.strip() for name in names.split(",")] if names else None
    imported = feelscope.import_directions(out=out, names=listed, **settings)
    layers = ", ".join(map(str, imported.layer_numbers))
    click.echo(f"{out}: {', '.join(imported.names)} at the outputs of blocks {layers} (from 0)")


@group.command()
@click.argument("directions", type=options.PATH)
@click.option("--out", required=True, type=options.PATH, help="The .gguf file to write.")
@click.option("--direction", metavar="NAME", help="[default: the only one]")
@click.option("--layers", metavar="10,20-30", help="[default: all but block 0]")
@options.overwrite
def export(out: Path, **settings: Any) -> None:
    """Write a direction's steering vector as GGUF, to steer llama.cpp with.

    It does not give the direction's readings. To share those, share the .safetensors file.

    \b
    Example:
      feelscope directions export feelings.safetensors --direction calm --layers 20 --out calm.gguf
    """
    blocks = feelscope.export_directions(out=out, **settings)
    click.echo(f"{out}: added to the outputs of blocks {', '.join(map(str, blocks))} (from 0)")
