"""Running sequences through the model, and showing each layer to the taps."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from feelscope.engine.forest import Pack
from feelscope.engine.forward import ForwardPass
from feelscope.engine.pooling import Pooling
from feelscope.engine.steering import Intervention
from feelscope.engine.taps import Sample, Tap
from feelscope.engine.tokens import AnyTokens, as_tokens
from feelscope.engine.transfer import upload

LOSS_ROWS = 512  # logits are [rows, vocabulary], and Gemma's vocabulary is 262,144


class Span:
    """A prompt and then its reply, with what is wanted of them. Either may be cut short."""

    def __init__(
        self,
        sequence: AnyTokens,
        prompt: int,
        groups: Sequence[np.ndarray] = (),
        traced: int | None = None,
    ) -> None:
        self.sequence, self.prompt = as_tokens(sequence), prompt
        self.groups = groups  # for each position, the tokens to average; maybe none
        # Each token from this one on is projected by itself.
        self.traced = len(sequence) if traced is None else traced

    @property
    def tokens(self) -> np.ndarray:
        return self.sequence.since(0)

    @property
    def reply(self) -> np.ndarray:
        return self.sequence.since(self.prompt)

    @property
    def first(self) -> int:
        """The first token whose state is looked at."""
        return min([self.traced, *(int(group[0]) for group in self.groups if len(group))])


def pack_spans(model: ForwardPass, spans: Sequence[Span], max_tokens: int | None) -> list[Pack]:
    return model.pack([span.sequence for span in spans], max_tokens, [x.first for x in spans])


def read_spans(
    model: ForwardPass,
    spans: Sequence[Span],
    packs: Sequence[Pack],
    taps: Sequence[Tap],
    interventions: Sequence[Intervention] = (),
    on_tokens: Callable[[float], None] = lambda _: None,
) -> Tensor:
    """Fill the taps. Returns bool [span, layer]: where a state that was read is not finite."""
    depth, width = 1 + max(max(tap.layers) for tap in taps), len(spans[0].groups)
    # Each state's largest value, which is finite only if all are, and is cheaper to find.
    largest = torch.zeros(len(spans) * width, depth, dtype=torch.float32, device=model.device)
    first_token = np.cumsum([0, *(len(span.sequence) - span.traced for span in spans)])
    for pack in packs:
        groups = _groups(pack, spans)
        pool = Pooling(list(groups.values()), model)
        slots = upload(np.array(list(groups), np.int64), model.device)
        tokens = [upload(x, model.device) for x in _traced_tokens(pack, spans, first_token)]
        for layer, states in model.run(pack, interventions, depth):
            if watching := [tap for tap in taps if layer in tap.layers]:
                sample = Sample(layer, pool(states), slots, states, *tokens)
                largest[slots, layer] = sample.pooled.abs().amax(dim=-1)
                for tap in watching:
                    tap.see(sample)
            on_tokens(len(pack) / depth)
    return ~largest.isfinite().unflatten(0, (len(spans), width)).all(dim=1)


def reply_losses(
    model: ForwardPass, spans: Sequence[Span], packs: Sequence[Pack]
) -> dict[int, float]:
    """Mean nats per token of each span's reply, by the span's number."""
    losses = {}
    for pack in packs:
        *_, (_, states) = model.run(pack)
        for number, path in pack.paths.items():
            if len(reply := spans[number].reply):
                rows = upload(path[-len(reply) - 1 : -1], model.device).split(LOSS_ROWS)
                targets = upload(reply, model.device).long().split(LOSS_ROWS)
                total = sum(
                    torch.nn.functional.cross_entropy(model.logits(states[r]), t, reduction="sum")
                    for r, t in zip(rows, targets, strict=True)
                )
                losses[number] = float(total) / len(reply)
    return losses


def _groups(pack: Pack, spans: Sequence[Span]) -> dict[int, np.ndarray]:
    """The pack's rows to average for each slot. Paths may lack their starts, but not ends."""
    groups = {}
    for number, path in pack.paths.items():
        span = spans[number]
        for position, tokens in enumerate(span.groups):
            if len(tokens):
                groups[number * len(span.groups) + position] = path[tokens - len(span.sequence)]
    return groups


def _traced_tokens(
    pack: Pack, spans: Sequence[Span], first: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    rows = [path[len(path) - (first[n + 1] - first[n]) :] for n, path in pack.paths.items()]
    slots = [np.arange(first[number], first[number + 1]) for number in pack.paths]
    return np.concatenate(rows), np.concatenate(slots)
