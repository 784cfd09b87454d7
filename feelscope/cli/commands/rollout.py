from typing import Any

import click

import feelscope
from feelscope.cli import options


@click.command("rollout")
@options.model("A Hugging Face name, a folder, or a server's name.")
@options.label
@click.option("--protocol", required=True, help="A TOML file, or a shipped one such as puzzle-3.")
@click.option("--rollouts", type=options.COUNT, required=True, help="How many conversations.")
@click.option("--out", type=options.PATH, required=True, help="The run folder.")
@click.option("--seed", default=0, show_default=True, help="Decides follow-ups and sampling.")
@click.option("--temperature", type=float, help="0 is greedy.  [default: the protocol's]")
@click.option(
    "--max-new-tokens", type=options.COUNT, default=8192, show_default=True, help="For a reply."
)
@click.option("--thinking", is_flag=True, help="Let it think first. The thought counts in the cap.")
@click.option(
    "--backend",
    type=click.Choice(["auto", "vllm", "transformers", "openai"]),
    default="auto",
    help="auto is openai given a server, vllm on a GPU, else transformers.",
)
@options.dtype
@click.option("--base-url", metavar="URL", help="The openai back end's.  [default: OpenRouter]")
@click.option("--provider", help="Use only this one of OpenRouter's providers.")
@click.option(
    "--reader", metavar="MODEL", help="A hosted model's open weights, if named otherwise."
)
@click.option(
    "--concurrency", type=options.COUNT, help="Conversations in progress on each replica."
)
@options.vllm_args
@click.option("--prompts", type=options.PATH, help="Your opening prompts, for prompts-3.")
@options.steering
@click.option(
    "--watch", type=options.PATH, help="Directions or a probe, to read each token as it is written."
)
@options.watch_limits
@options.force
@click.option("--prefill", help="Start each reply with this text.")
@click.option("--continue-from", type=options.PATH, help="A run or file of conversations.")
@click.option(
    "--from-turn", type=options.COUNT, help="The first of their turns that the model writes."
)
@options.workers
@options.overwrite
def command(**settings: Any) -> None:
    """Play a protocol against a model. The same command resumes; more --rollouts adds.

    \b
    Example:
      feelscope rollout --model google/gemma-3-27b-it --protocol puzzle-3 --rollouts 100 --out run
    """
    click.echo(feelscope.rollout(**settings).folder)
