"""Continuous batching around a transformers model.

Each step lays the next tokens of all unfinished rows end to end, so nothing is padded and a row
joins or leaves at any step. The model's layers run as they are; only attention is ours, and it
takes one row at a time, against that row's own keys and values.
"""

import logging
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from feelscope.engine.generation.base import NotFinite
from feelscope.errors import UserError

ATTENTION = "feelscope_rows"
STEP_TOKENS = 256  # prompts are read in chunks, which bounds the attention masks
CACHE_GROWTH = 128  # tokens

log = logging.getLogger(__name__)


class Generation:
    """One request: its tokens so far, and the keys and values of the first `cached` of them."""

    def __init__(
        self, ticket: int, ids: list[int], cap: int, temperature: float, seed: int
    ) -> None:
        self.ticket, self.temperature, self.seed = ticket, temperature, seed
        self.ids, self.start, self.end = list(ids), len(ids), len(ids) + cap
        self.cache: dict[int, Tensor] = {}  # by layer: [key or value, head, token, dim]
        self.cached = 0
        self.random: torch.Generator | None = None

    def borrow(self, others: Iterable["Generation"]) -> None:
        """Copy the longest prefix that another row has computed: an earlier turn, or the puzzle."""
        donor, length = self, self.cached
        for other in others:
            most = min(other.cached, len(self.ids) - 1)  # the last token must run, for its logits
            if most <= length:
                continue
            shared = next((n for n in range(most) if self.ids[n] != other.ids[n]), most)
            if shared > length:
                donor, length = other, shared
        if donor is not self:
            self.cache = {layer: kv[:, :, :length].clone() for layer, kv in donor.cache.items()}
            self.cached = length

    def store(self, layer: int, new: Tensor) -> Tensor:
        """Add this step's keys and values, and return all so far."""
        total = self.cached + new.shape[2]
        held = self.cache.get(layer, new[:, :, :0])
        if held.shape[2] < total:
            grown = new.new_empty(2, new.shape[1], total + CACHE_GROWTH, new.shape[3])
            grown[:, :, : self.cached] = held[:, :, : self.cached]
            held = self.cache[layer] = grown
        held[:, :, self.cached : total] = new
        return held[:, :, :total]

    def sample(self, logits: Tensor) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        if self.random is None:
            self.random = torch.Generator(logits.device).manual_seed(self.seed)
        # The Gumbel-max trick. Unlike a search of the running sum of probabilities, it is hardly
        # ever swayed by the rounding that differs from batch to batch.
        noise = torch.empty_like(logits).exponential_(generator=self.random).log_()
        return int((logits - self.temperature * noise).argmax())


class Batcher:
    def __init__(self, model: Any, stop_ids: Collection[int]) -> None:
        self.model, self.stop_ids = model, stop_ids
        self.rows: list[Generation] = []
        self._just_ended: list[
            Generation
        ] = []  # kept for one step, so that their next turns can borrow
        self._most_rows: int | None = None

    def add(self, row: Generation) -> None:
        row.borrow(self._just_ended)
        self.rows.append(row)

    def clear(self) -> None:
        self.rows, self._just_ended = [], []

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Run one forward pass, and return the rows that it finished."""
        self._just_ended = []
        plan = self._plan()
        try:
            logits = self._forward(plan)
        except torch.OutOfMemoryError as error:
            self._shrink(len(plan), error)
            return []
        if not logits.isfinite().all():
            raise NotFinite("The model's logits are not finite.")
        for (row, count), scores in zip(plan, logits, strict=True):
            row.cached += count
            if row.cached == len(row.ids):
                row.ids.append(row.sample(scores))
                if row.ids[-1] in self.stop_ids or len(row.ids) == row.end:
                    self.rows.remove(row)
                    self._just_ended.append(row)
        return self._just_ended

    @torch.inference_mode()
    def last_logits(self, ids: list[int], count: int) -> Tensor:
        """The logits after each of the last `count` tokens, fed singly beside another row."""
        rows = [Generation(0, ids[::-1], 0, 0, 0), Generation(1, ids, 0, 0, 0)]
        found = []
        for tokens in [len(ids) - count, *[1] * count]:
            found.append(self._forward([(row, tokens) for row in rows])[-1])
            for row in rows:
                row.cached += tokens
        return torch.stack(found[1:])

    def _plan(self) -> list[tuple[Generation, int]]:
        """How many tokens each row gets, oldest first."""
        plan, left = [], STEP_TOKENS
        for row in self.rows[: self._most_rows]:
            if left and not row.cached:
                row.borrow(self.rows)
            wanted = len(row.ids) - row.cached
            count = 1 if wanted == 1 else min(wanted, left)
            if count:
                plan.append((row, count))
                left = max(0, left - count)
        return plan

    def _forward(self, plan: list[tuple[Generation, int]]) -> Tensor:
        """Return the logits after each row's last token of this step."""
        spans = [(row, range(row.cached, row.cached + count)) for row, count in plan]
        ids = [row.ids[position] for row, span in spans for position in span]
        positions = [position for _, span in spans for position in span]
        device = self.model.device
        output = self.model(
            input_ids=torch.tensor([ids], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor([count for _, count in plan], device=device).cumsum(0) - 1,
            use_cache=False,
            plan=plan,
        )
        return output.logits[0].float()

    def _shrink(self, rows: int, error: Exception) -> None:
        """Out of memory: set the younger half of the rows aside, to be computed again later."""
        if rows == 1 and self._most_rows == 1:
            raise UserError(f"One conversation does not fit in the GPU's memory: {error}")
        self._most_rows = max(1, rows // 2)
        log.warning("Out of GPU memory: going on with %d replies at a time.", self._most_rows)
        for row in self.rows[self._most_rows :]:
            row.cache, row.cached = {}, 0


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    plan: list[tuple[Generation, int]],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface. Inputs are [1, head, token, dim]."""
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise NotImplementedError("The batcher's attention has no soft cap and no sinks.")
    layer: Any = module.layer_idx
    counts = [count for _, count in plan]
    queries, news = query.split(counts, dim=2), torch.cat([key, value]).split(counts, dim=2)
    outputs = [
        _attend_row(queries[index], row.store(layer, news[index]), scaling, sliding_window)
        for index, (row, _) in enumerate(plan)
    ]
    return torch.cat(outputs, dim=2).transpose(1, 2), None


def _attend_row(query: Tensor, cache: Tensor, scale: float | None, window: int | None) -> Tensor:
    _, heads, count, dim = query.shape
    if window:
        cache = cache[:, :, -(window + count - 1) :]
    keys, values = cache.chunk(2)
    if count == 1:
        # Heads that share keys become the queries of one head, so the cache is read only once.
        grouped = query.reshape(1, keys.shape[1], -1, dim)
        output = scaled_dot_product_attention(grouped, keys, values, scale=scale)
        return output.reshape(1, heads, 1, dim)
    seen = torch.arange(keys.shape[2], device=keys.device)
    age = seen[-count:, None] - seen
    mask = (age >= 0) & (age < (window or len(seen)))
    return scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True)


AttentionInterface.register(ATTENTION, attend)
