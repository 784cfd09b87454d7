"""Options that several commands share."""

import json
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)

Option = Callable[[Any], Any]


def together(*options: Option) -> Option:
    """One decorator for several options, which the help lists in this order."""
    return lambda command: reduce(lambda x, option: option(x), reversed(options), command)


def model(
    help: str = "A Hugging Face name or a folder.", *, required: bool = True, several: bool = False
) -> Option:
    how: dict[str, Any] = {"multiple": True} if several else {"required": required}
    return together(
        click.option("--model", metavar="M", help=help, **how),
        click.option("--revision", metavar="REV", help="Its branch, tag or commit on the Hub."),
    )


def auto_or(flag: str, others: list[str], help: str) -> Option:
    choice = click.Choice(["auto", *others])
    return click.option(flag, type=choice, default="auto", show_default=True, help=help)


def _json_object(_context: click.Context, _option: click.Parameter, text: str | None) -> Any:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise click.BadParameter("""expected a JSON object, as in '{"tensor_parallel_size": 2}'""")
    return value


dtype = click.option(
    "--dtype",
    default="auto",
    show_default=True,
    metavar="auto|float32|bfloat16",
    help="auto is bfloat16 where the hardware has it.",
)
kernels = auto_or("--kernels", ["triton", "torch"], "auto is triton on a GPU.")
engine = auto_or(
    "--engine", ["native", "transformers"], "auto is native for the models that it fits."
)
stream_weights = click.option(
    "--stream-weights",
    is_flag=True,
    help="Bring in one layer at a time, as happens anyway when the weights do not fit.",
)
steering = together(
    click.option(
        "--steer",
        multiple=True,
        metavar="FILE:NAME:LAYERS:STRENGTH",
        help="Add a direction's steering vector at each of the layers, as in 10,15-20. Repeatable.",
    ),
    click.option(
        "--clamp",
        multiple=True,
        metavar="FILE:NAME:LAYERS:READING",
        help="Hold the reading along a direction at this value, at each of the layers. Repeatable.",
    ),
)
forward_pass = together(kernels, engine, stream_weights)
loading = together(dtype, forward_pass)
force = click.option("--force", is_flag=True, help="Accept directions made for another model.")
max_tokens = click.option(
    "--max-tokens", type=COUNT, help="Tokens in one pack. Lower it to save memory."
)
template = click.option(
    "--template",
    metavar="M",
    help="Use this model's chat template and tokenizer, as a base model must to read a chat.",
)
label = click.option(
    "--label", metavar="NAME", help="The model's name in reports.  [default: its name's last part]"
)
concept = click.option(
    "--concept", metavar="NAME|FILE", help="distress, sycophancy, or a file of your own."
)
vllm_args = click.option(
    "--vllm-args", metavar="JSON", callback=_json_object, help="For vLLM's EngineArgs."
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace what is stored at the output.")
watch_limits = together(
    click.option("--layers", metavar="10,20-30", help="Watch only these.  [default: all]"),
    click.option(
        "--stop-above",
        multiple=True,
        metavar="NAME:LAYER:READING",
        help="End a reply at the first token that reads higher. Repeatable.",
    ),
    click.option("--no-stop", is_flag=True, help="Let every reply go on, whatever it reads."),
)
workers = together(
    click.option(
        "--workers", type=COUNT, help="Model replicas, run on Ray.  [default: one for each GPU]"
    ),
    click.option(
        "--ray-address", metavar="HOST:PORT", help="Run the workers on this existing Ray cluster."
    ),
)
