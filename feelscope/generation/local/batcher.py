"""Continuous batching around a transformers model.

Each step lays the next tokens of all unfinished rows end to end, so a row joins or leaves at any
step. The model's layers run as they are; only attention and its cache are ours. A step launches the
same work however many rows it has, and waits for the device once.

transformers' own batching does not serve. `generate` takes no new row until all have ended, and
copies the cache at each step. Without the flash-attention package, its continuous batching also
copies the cache at each step, and scores each query against the keys of every row.
"""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import chain, compress, count
from operator import ne
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from feelscope.device import upload
from feelscope.errors import UserError
from feelscope.generation.local import slots
from feelscope.generation.local.live_tap import LiveTap
from feelscope.generation.local.sampler import Sampler, sample
from feelscope.generation.watching import Gate

STEP_TOKENS = 2048  # of prompts, with their padding
WORTH_WAITING = 16  # a row waits a step if another is about to read so many of its tokens
# Not cuDNN, which builds a plan for each new shape.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

log = logging.getLogger(__name__)


class Generation:
    """One request: its tokens so far, of which the first `cached` are in the slot `slot`."""

    def __init__(
        self, ticket: int, ids: list[int], cap: int, temperature: float, seed: int
    ) -> None:
        self.ticket, self.sampler = ticket, Sampler(temperature, seed)
        self.ids, self.start, self.end = list(ids), len(ids), len(ids) + cap
        self.gate: Gate | None = None  # if it is watched
        self.on_token: Callable[[int, np.ndarray], object] | None = None
        self.readings: list[np.ndarray] = []  # of the new tokens
        self.forget()

    @property
    def unread(self) -> int:
        return len(self.ids) - self.cached

    def append(self, token: int) -> None:
        self.ids.append(token)
        self.sampler.advance()

    def take(self, token: int, readings: np.ndarray | None, stop_ids: Collection[int]) -> bool:
        """Take the next token, and the readings of the one before. Returns whether the reply ends.

        After a crossing, or at the cap of a watched reply, the token is dropped.
        """
        if self.gate and readings is not None and len(self.ids) > self.start:
            self.readings.append(readings.copy())  # a view would keep the whole step's
            crossing = self.gate.feed(readings[None])
            if self.on_token:
                self.on_token(self.ids[-1], readings.copy())
            if crossing or len(self.ids) == self.end:
                return True
        self.append(token)
        return self.ids[-1] in stop_ids or (len(self.ids) == self.end and not self.gate)

    def forget(self) -> None:
        self.slot = self.cached = 0
        self.reached = 0  # the most tokens that its rings have taken, which says what they lost
        self.saved: tuple[int, slots.Copy] | None = None  # `reached` and the rings, near `start`

    def shares(self, other: "Generation") -> int:
        """How many of this row's first tokens `other` has computed. The last is never shared."""
        most = min(other.cached, len(self.ids) - 1)
        return min(most, next(compress(count(), map(ne, self.ids, other.ids)), most))

    def can_lend(self, length: int, window: int | None) -> bool:
        """Whether its rings still have the window that ends after its first `length` tokens."""
        return window is None or self.reached <= max(length, window) + slots.CHUNK

    def borrow(self, others: Iterable["Generation"], window: int | None) -> None:
        """Take the longest prefix that another row has computed: an earlier turn, or the puzzle."""
        for other in others:
            if other.cached > self.cached and other.ids[self.cached] == self.ids[self.cached]:
                shared = self.shares(other)
                if shared > self.cached and other.can_lend(shared, window):
                    self.slot, self.cached, self.reached = other.slot, shared, other.reached


class Batcher:
    def __init__(self, model: Any, stop_ids: Collection[int]) -> None:
        self.model, self.stop_ids = model, stop_ids
        self.tap: LiveTap | None = None
        self._most_rows: int | None = None
        self.clear()

    def clear(self) -> None:
        self.waiting: deque[Generation] = deque()
        self._rows: list[Generation] = []  # those with a slot, oldest first
        self._just_ended: list[Generation] = []  # kept for one step, for their next turns to borrow
        self._slots = slots.Slots()

    @torch.inference_mode()
    def add(self, row: Generation) -> None:
        last_turn = max(self._just_ended, key=row.shares, default=None)
        if last_turn is None or (shared := row.shares(last_turn)) <= last_turn.start // 2:
            self.waiting.append(row)
            return
        if last_turn.saved and not last_turn.can_lend(shared, self._slots.window):
            last_turn.reached, rings = last_turn.saved
            self._slots.restore_rings(last_turn.slot, rings)
            last_turn.cached, last_turn.saved = last_turn.start, None
        self.waiting.appendleft(row)  # behind others, it might find its history gone

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Run one forward pass, and return the rows that it finished."""
        writing, reading, idle = self._plan()
        self._just_ended = []
        try:
            rows, logits = self._forward(writing, reading, idle)
            copied = self.tap and self.tap.readings()
            tokens = sample(logits, [row.sampler for row in rows])
            self._save_rings()
        except torch.OutOfMemoryError as error:
            self._shrink(error)
            return []
        readings = copied() if copied else [None] * len(rows)
        for row, token, read in zip(rows, tokens, readings, strict=True):
            if not row.unread and row.take(token, read, self.stop_ids):
                self._rows.remove(row)
                self._just_ended.append(row)
        return self._just_ended

    @torch.inference_mode()
    def last_logits(self, ids: list[int], count: int) -> Tensor:
        """The logits after each of the last `count` tokens, fed singly beside another row."""
        texts = ids[::-1], ids
        rows = [Generation(0, text[:-count], 0, 0, 0) for text in texts]
        self._forward([], rows, [])
        found = []
        for position in range(-count, 0):
            for row, text in zip(rows, texts, strict=True):
                row.append(text[position])
            found.append(self._forward(rows, [], [])[1][rows[1].slot])
        return torch.stack(found).float()

    def _plan(self) -> tuple[list[Generation], list[Generation], list[Generation]]:
        """The rows that run one token, those that read a chunk, and those that wait this step."""
        while self.waiting and len(self._rows) != self._most_rows:
            self._rows.append(self.waiting.popleft())
        lenders, window = self._just_ended + self._rows, self._slots.window
        writing: list[Generation] = []
        reading: list[Generation] = []
        idle: list[Generation] = []
        for row in self._rows:
            if row.unread > 1:
                row.borrow(lenders, window)
            if row.unread == 1:
                writing.append(row)
            else:
                (reading if _may_join(row, reading) else idle).append(row)
        return writing, reading, idle

    def _forward(
        self, writing: list[Generation], reading: list[Generation], idle: list[Generation]
    ) -> tuple[list[Generation], Tensor]:
        """The rows that ran, slot by slot, and the logits after each one's last token."""
        rows = self._seat(writing, reading, idle)[: len(writing) + len(reading)]
        spans = [range(row.cached, row.cached + min(row.unread, slots.CHUNK)) for row in rows]
        ids = [row.ids[position] for row in rows for position in spans[row.slot]]
        step = slots.Step(self._slots, spans, len(writing), self.model.device)
        if self.tap:
            self.tap.begin(step.last_tokens)
        with sdpa_kernel(KERNELS):
            logits = self._logits(upload(np.array([ids]), self.model.device), step)
        for row, span in zip(rows, spans, strict=True):
            row.cached, row.reached = span.stop, max(row.reached, span.stop)
        return rows, logits

    def _logits(self, ids: Tensor, step: slots.Step) -> Tensor:
        """[row, vocabulary], from the step's [1, token] ids."""
        at = {"position_ids": step.positions, "logits_to_keep": step.last_tokens}
        logits: Tensor = self.model(input_ids=ids, use_cache=False, step=step, **at).logits
        return logits[0]

    def _seat(self, *groups: list[Generation]) -> list[Generation]:
        """Give each group neighbouring slots, moving as few rows as may be. Returns all by slot."""
        seated: list[Generation] = []
        for group in groups:
            places = range(len(seated), len(seated) + len(group))
            staying = {row.slot: row for row in group if row.cached and row.slot in places}
            others = (row for row in group if staying.get(row.slot) is not row)
            seated += [staying.get(place) or next(others) for place in places]
        moves = {n: row.slot for n, row in enumerate(seated) if row.cached and row.slot != n}
        length = max((seated[slot].cached for slot in moves), default=0)
        self._slots.arrange(len(seated), max(len(row.ids) for row in seated), moves, length)
        for slot, row in enumerate(seated):
            row.slot = slot
        return seated

    def _save_rings(self) -> None:
        """Copy one row's rings before its reply overwrites the prompt's window. Templates may
        rewrite a reply once it is history, and the next turn then goes on from the prompt's end."""
        if window := self._slots.window:
            for row in self._rows:
                if not row.saved and row.cached > max(row.start, window) + slots.CHUNK // 2:
                    row.saved = row.reached, self._slots.copy_rings(row.slot, row.start)
                    return

    def _shrink(self, error: Exception) -> None:
        """Start anew with half of the rows. Memory ran out, perhaps with the cache half moved."""
        if self._most_rows == 1:
            raise UserError(f"One conversation does not fit in the GPU's memory: {error}")
        self._most_rows = max(1, len(self._rows) // 2)
        log.warning("Out of GPU memory: going on with %d replies at a time.", self._most_rows)
        rows = deque(chain(self._rows, self.waiting))
        for row in rows:
            row.forget()
        self.clear()
        self.waiting = rows


def _may_join(row: Generation, reading: list[Generation]) -> bool:
    """Whether the step has room for the row's next chunk, and no other row is reading the same."""
    if not reading:
        return True
    chunk = min(slots.CHUNK, max(other.unread for other in [row, *reading]))
    if chunk * (len(reading) + 1) > STEP_TOKENS:
        return False
    head = row.ids[: row.cached + WORTH_WAITING]
    return row.unread <= WORTH_WAITING or all(x.ids[: len(head)] != head for x in reading)
