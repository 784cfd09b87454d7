"""Why a mixture of experts in bfloat16 strays from float32, and what would bring it back.

One text goes through transformers' own modules in float32, and then in bfloat16 in several ways.
The last row is feelscope's engine. Nothing is timed. Both copies of the model must fit in memory.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bench.loading import write_checkpoint
from bench.record import Measurement, out_option, save, show
from bench.shapes import SHAPES
from feelscope.directions.depth import two_thirds
from feelscope.engine.checkpoint import Checkpoint
from feelscope.engine.device import default_device
from feelscope.engine.identity import short_name
from feelscope.engine.loading import load_model
from feelscope.engine.parity import last_path_states, measure_rounding
from feelscope.engine.pretrained import find_blocks, load_pretrained
from feelscope.experiment.stories import DEFAULT_NEUTRAL
from feelscope.transcripts.records import read_records


class Choices(TorchFunctionMode):
    """Notes the experts that each router's `topk` chooses, or makes it choose those `forced`."""

    def __init__(self, forced: list[Tensor] | None = None) -> None:
        super().__init__()
        self._forced, self.made = forced, list[Tensor]()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        chosen = self._forced[len(self.made)] if self._forced else result.indices
        self.made.append(chosen)
        return args[0].gather(-1, chosen), chosen


def block_states(model: Any, blocks: nn.ModuleList, ids: list[int], choices: Choices) -> Tensor:
    found: list[Tensor] = []
    with ExitStack() as hooks, choices, torch.no_grad():
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(lambda *x: found.append(x[2][0].cpu())))
        model.base_model(torch.tensor([ids], device=model.device), use_cache=False)
    return torch.stack(found).float()


@contextmanager
def wide_routers(model: Any) -> Iterator[None]:
    """Each router computes in float32, from the state that it is given."""

    def widened(forward: Callable[[Tensor], Any], states: Tensor) -> Any:
        with torch.autocast(states.device.type, enabled=False):
            return forward(states.float())

    routers = [x for x in model.modules() if type(x).__name__.endswith("Router")]
    for router in routers:
        router.float().forward = partial(widened, router.forward)
    yield
    for router in routers:
        del router.bfloat16().forward


@contextmanager
def wide_stream(model: Any) -> Iterator[None]:
    """The routers, the residual stream and its norms are in float32: only products are rounded."""
    with ExitStack() as stack:
        stack.enter_context(wide_routers(model))
        stack.enter_context(torch.autocast(model.device.type, torch.bfloat16))
        embedding = model.get_input_embeddings()
        stack.enter_context(embedding.register_forward_hook(lambda *x: x[2].float()))
        yield


def compare(checkpoint: Checkpoint, tokens: int, layer: int) -> list[Measurement]:
    text = "\n\n".join(record["text"] for _, record in read_records(DEFAULT_NEUTRAL))
    ids = checkpoint.tokenizer(text, verbose=False)["input_ids"][:tokens]
    model = load_pretrained(checkpoint, torch.bfloat16, default_device())
    model.set_experts_implementation("eager")  # the others do not follow autocast
    read = partial(block_states, model, find_blocks(model, checkpoint)[1], ids)
    weights = [(x, x.data) for x in model.parameters()]
    for weight, data in weights:
        weight.data = data.float()
    exact = read(right := Choices())[layer]
    for weight, data in weights:
        weight.data = data
    if not right.made:
        raise click.ClickException(f"{checkpoint.name} has no router that calls topk.")

    def row(way: str, states: Tensor) -> Measurement:
        figures = measure_rounding(layer, states[layer], exact)._asdict()
        mean, wanted = states[layer, 1:].mean(dim=0), exact[1:].mean(dim=0)
        pooled = ((mean - wanted).norm() / wanted.norm()).item()
        named = {key.replace("_", " "): x for key, x in figures.items()}
        return {"way": way, "tokens": len(ids)} | named | {"mean of tokens": pooled}

    rows = []
    for way, change, choices in [
        ("bfloat16", nullcontext(), Choices()),
        ("with float32's choices of experts", nullcontext(), Choices(right.made)),
        ("with routers in float32", wide_routers(model), Choices()),
        ("with routers and the stream in float32", wide_stream(model), Choices()),
    ]:
        with change:
            rows.append(row(way, read(choices)) | {"other experts": _differing(choices, right)})
    engine = load_model(checkpoint, dtype="bfloat16")
    rows.append(row(f"feelscope's {engine.engine} engine", last_path_states(engine, [ids])))
    return rows


def _differing(one: Choices, other: Choices) -> float:
    """The share of routings, one for each token and layer, that chose another set of experts."""
    first, second = (torch.cat(x.made).sort(dim=-1).values for x in (one, other))
    return (first != second).any(dim=-1).float().mean().item()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
@click.option("--shape", type=click.Choice(list(SHAPES)), help="Random weights, and no --model.")
@click.option("--tokens", type=click.IntRange(min=8), default=1024)
@click.option("--layer", type=click.IntRange(min=0), help="[default: two thirds of the way down]")
@out_option
def main(model: str, shape: str | None, tokens: int, layer: int | None, out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source = str(write_checkpoint(shape, None, Path(scratch, shape)) if shape else model)
        checkpoint = Checkpoint(source)
        rows = compare(
            checkpoint, tokens, two_thirds(checkpoint.layers) if layer is None else layer
        )
    show(f"{short_name(source)}, against float32", rows)
    click.echo(save(f"rounding-{short_name(source)}", rows, out))


if __name__ == "__main__":
    main()
