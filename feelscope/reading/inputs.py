"""What `read` and `trace` are given in Python, as a source and a set of directions."""

import os
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from feelscope.engine.directions import Directions
from feelscope.errors import UserError
from feelscope.reading.source import Source
from feelscope.store.run import Run
from feelscope.transcripts.arranging import Arranger
from feelscope.transcripts.conversations import Conversation
from feelscope.transcripts.messages import Message
from feelscope.transcripts.parsing import parse_conversations, warn_of_left_out
from feelscope.transcripts.records import MAX_NESTING, LeftOut, Record

Inputs = str | PathLike[str] | Run | Mapping[str, Any] | Iterable[Any]
GivenDirections = str | PathLike[str] | Directions | Mapping[str, Any]
SHOWN = 200  # characters


def source_of(inputs: Inputs) -> Source:
    if isinstance(inputs, Run):
        return Source(inputs.folder)
    if isinstance(inputs, str | PathLike):
        if not os.path.exists(inputs):  # noqa: PTH110  (Path's raises for a long text)
            shown = str(inputs)[:SHOWN]
            raise UserError(
                f"There is no run or file at {shown!r}. To read a text, put it in a list."
            )
        return Source(Path(inputs))
    items = items_of(inputs, "inputs")
    if any(isinstance(x, Message) for x in items):  # one chat, and not a list of them
        items = [items]
    arranger = Arranger(LeftOut())
    held = list(parse_conversations(arranger.arrange(records_of(items, "inputs"))))
    warn_of_left_out(arranger.left_out, "inputs")
    source = Source("inputs", held)
    source.reordered = arranger.reordered
    return source


def items_of(inputs: Any, what: str) -> list[Any]:
    """The items of a list or the rows of a table. `what` is the name of the argument."""
    if isinstance(inputs, bytes) or not isinstance(inputs, Iterable | Conversation):
        raise UserError(f"`{what}` must be a run, a file or a list, not {type(inputs).__name__}.")
    if hasattr(inputs, "columns"):  # a pandas table, which would give its headings
        inputs = cast(Any, inputs).to_dict("records")
    items: list[Any] = [inputs] if isinstance(inputs, Mapping | Conversation) else list(inputs)
    if not items:
        raise UserError(f"`{what}` is empty.")
    return items


def directions_of(given: GivenDirections) -> Directions:
    if isinstance(given, Directions):
        return given
    if isinstance(given, str | PathLike):
        return Directions.load(Path(given))
    if not isinstance(given, Mapping) or not given:
        raise UserError("`directions` must be a file, a set, or a dict of name → [layer, hidden].")
    arrays = {name: _array(name, value) for name, value in given.items()}
    if len({x.shape for x in arrays.values()}) > 1 or any(x.ndim != 2 for x in arrays.values()):
        shapes = ", ".join(f"{name!r} is {list(x.shape)}" for name, x in arrays.items())
        raise UserError(f"Each direction must be an array [layer, hidden] of one shape: {shapes}.")
    return Directions(list(arrays), np.stack(list(arrays.values()), axis=1))


def records_of(items: list[Any], what: str) -> Iterator[tuple[str, Record]]:
    for number, item in enumerate(items):
        place = f"{what}[{number}]"
        if isinstance(item, str):
            yield place, {"text": item}
        elif isinstance(item, Conversation):
            yield place, item.to_record()
        elif isinstance(item, Mapping):
            # As pandas gives them: a gap is NaN, and a list is an array.
            known = {k: x for k, x in item.items() if not (isinstance(x, float) and np.isnan(x))}
            yield place, _with_lists(known)
        elif isinstance(item, list | tuple | np.ndarray):
            messages = [x.to_record() if isinstance(x, Message) else x for x in item]
            yield place, {"messages": messages}
        else:
            kind = type(item).__name__
            raise UserError(f"{place} must be a text, a list of messages or a record, not {kind}.")


def _with_lists(value: Any, depth: int = MAX_NESTING) -> Any:
    if depth and isinstance(value, dict):
        return {key: _with_lists(x, depth - 1) for key, x in value.items()}
    if depth and isinstance(value, list | np.ndarray):
        return [_with_lists(x, depth - 1) for x in value]
    return value.item() if isinstance(value, np.generic) else value


def _array(name: Any, value: Any) -> np.ndarray:
    try:
        if isinstance(value, torch.Tensor):
            value = value.detach().float().cpu().numpy()
        return np.asarray(value, np.float32)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"The direction {name!r} is not an array of numbers.") from None
