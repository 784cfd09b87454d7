from contextlib import suppress
from typing import Any

import click

import feelscope
from feelscope.cli import options


@click.command("serve")
@options.model()
@click.option("--watch", type=options.PATH, required=True, help="Directions, or a probe.")
@options.watch_limits
@click.option(
    "--flags",
    type=options.PATH,
    default="flags",
    show_default=True,
    help="The run that gets each reply that crosses a limit, even with --no-stop.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="0 takes a free one.",
)
@options.dtype
@options.steering
@options.force
@click.argument("vllm_options", nargs=-1, metavar="[-- vLLM's options]")
def command(**settings: Any) -> None:
    """Start vLLM's OpenAI server on loopback, with every reply watched.

    \b
    Example:
      feelscope serve --model google/gemma-3-27b-it --watch probe.safetensors -- -tp 2
    """
    with feelscope.serve(**settings) as server, suppress(KeyboardInterrupt):
        click.echo(server.url)
        server.wait()
