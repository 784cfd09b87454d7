"""Running replies through the model, and showing each layer to the taps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from feelscope.engine.forest import Pack
from feelscope.engine.model import Model
from feelscope.engine.pooling import Pooling
from feelscope.engine.steering import Intervention
from feelscope.engine.store.shelf import POSITIONS
from feelscope.engine.taps import Sample, Tap
from feelscope.engine.transfer import upload

LOSS_ROWS = 512  # logits are [rows, vocabulary], and Gemma's vocabulary is 262,144


class Span(NamedTuple):
    """A prompt and then its reply. Either may be left out from the right."""

    tokens: np.ndarray
    prompt: int

    @property
    def reply(self) -> np.ndarray:
        return self.tokens[self.prompt :]


def read_spans(
    model: Model,
    spans: Sequence[Span],
    packs: Sequence[Pack],
    taps: Sequence[Tap],
    interventions: Sequence[Intervention] = (),
    on_tokens: Callable[[float], None] = lambda _: None,
) -> Tensor:
    """Fill the taps. Returns bool [span, layer]: where a state that was read is not finite."""
    depth = 1 + max(max(tap.layers) for tap in taps)
    broken = torch.zeros(len(spans) * len(POSITIONS), depth, dtype=torch.bool, device=model.device)
    first_token = np.cumsum([0, *(len(span.reply) for span in spans)])
    for pack in packs:
        groups = _groups(pack, spans)
        pool = Pooling(list(groups.values()), model)
        slots = upload(np.array(list(groups)), model.device)
        tokens = [upload(x, model.device) for x in _reply_tokens(pack, spans, first_token)]
        for layer, states in model.run(pack, interventions, depth):
            if watching := [tap for tap in taps if layer in tap.layers]:
                sample = Sample(layer, pool(states), slots, states, *tokens)
                broken[slots, layer] = ~sample.pooled.isfinite().all(dim=-1)
                for tap in watching:
                    tap.see(sample)
            on_tokens(len(pack) / depth)
    return broken.unflatten(0, (-1, len(POSITIONS))).any(dim=1)


def reply_losses(model: Model, spans: Sequence[Span], packs: Sequence[Pack]) -> dict[int, float]:
    """Mean nats per token of each span's reply, by the span's number."""
    losses = {}
    for pack in packs:
        *_, (_, states) = model.run(pack)
        for number, path in pack.paths.items():
            span = spans[number]
            if len(span.reply):
                rows = upload(path[span.prompt - 1 : -1], model.device).split(LOSS_ROWS)
                targets = upload(span.reply, model.device).long().split(LOSS_ROWS)
                total = sum(
                    torch.nn.functional.cross_entropy(model.logits(states[r]), t, reduction="sum")
                    for r, t in zip(rows, targets, strict=True)
                )
                losses[number] = float(total) / len(span.reply)
    return losses


def _groups(pack: Pack, spans: Sequence[Span]) -> dict[int, np.ndarray]:
    """The pack's rows to average for each slot, in the order of POSITIONS."""
    groups = {}
    for number, path in pack.paths.items():
        prompt, reply = np.split(path, [spans[number].prompt])
        for position, rows in enumerate((prompt[-1:], reply[-1:], reply)):
            if len(rows):
                groups[number * len(POSITIONS) + position] = rows
    return groups


def _reply_tokens(
    pack: Pack, spans: Sequence[Span], first: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    rows = [path[spans[number].prompt :] for number, path in pack.paths.items()]
    slots = [np.arange(first[number], first[number + 1]) for number in pack.paths]
    return np.concatenate(rows), np.concatenate(slots)
