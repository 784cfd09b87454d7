"""What may be released of a request's replies, between vLLM's engine and its parsers."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feelscope.generation.base import Crossing
from feelscope.generation.watching import Watch


class Unwatched(RuntimeError):
    """The engine gave a token that was not read, or one after a crossing."""


@dataclass
class WatchedChoice:
    """One reply. Without `stops`, a crossing only flags it."""

    watch: Watch
    stops: bool
    stop_ids: frozenset[int]
    trim: Callable[[list[int]], list[int]]  # drops the whitespace at a reply's end
    prompt_ids: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)  # without the stop token
    crossing: Crossing | None = None
    cut: bool = False  # The model has not ended it.
    _unsent: list[np.ndarray] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._gate = self.watch.gate()

    @property
    def stopped(self) -> bool:
        return self.stops and self.crossing is not None

    def take(self, output: Any) -> list[np.ndarray]:
        """Judge a CompletionOutput, and give its readings. It holds all so far, a row a token.

        The engine has a gate too, but it knows no text, and so does not judge a reply's end.
        """
        ids, rows, ended = list(output.token_ids), output.routed_experts or [], output.finish_reason
        output.routed_experts = None  # or vLLM would send it as such
        rows = rows[len(self.ids) : len(self.ids) + len(ids)]
        unread = ids[len(rows) :]
        if unread and not (ended == "stop" and len(unread) == 1 and unread[0] in self.stop_ids):
            raise Unwatched("A token has no reading, so the reply was ended.")
        self.ids += ids[: len(rows)]
        self.cut = ended != "stop"
        if rows and not self.crossing:
            self.crossing = self._gate.feed(np.concatenate(rows))
        if ended:
            self.end()
        at_the_last = ended and self.crossing and self.crossing.token + 1 == len(self.ids)
        if self.stopped and not at_the_last:
            raise Unwatched("The engine went on past a limit, so the reply was ended.")
        return rows

    def end(self) -> None:
        """Judge the reply as a whole, as far as it has come."""
        self.crossing = self.crossing or self._gate.finish(len(self.trim(self.ids)))

    def release(self, rows: list[np.ndarray]) -> None:
        self._unsent += rows

    def readings(self, *, waiting: bool = False) -> dict[str, dict[str, list[float]]]:
        """The released readings that are not yet sent, by name and layer. `waiting` gives none."""
        names, layers = self.watch.directions.names, self.watch.layers
        rows, self._unsent = ([], self._unsent) if waiting else (self._unsent, [])
        values = np.reshape(rows, (len(rows), len(layers), len(names))).T.tolist()
        return {
            name: dict(zip(map(str, layers), by_layer, strict=True))
            for name, by_layer in zip(names, values, strict=True)
        }

    def verdict(self) -> dict[str, Any]:
        """What the reply's last chunk says of a crossing."""
        key = "stopped" if self.stops else "flagged"
        return {key: self.crossing._asdict()} if self.crossing else {}


async def released(
    results: AsyncGenerator[Any, None],
    choices: list[WatchedChoice],
    *,
    whole: bool,
    stop_as: str,
    flag: Callable[[WatchedChoice], None],
) -> AsyncGenerator[Any, None]:
    """Pass on the RequestOutputs of one prompt. A stopped reply gets the finish reason `stop_as`.

    With `whole`, nothing passes until all of the replies have ended, and no token of a stopped one.
    """
    held = []
    try:
        async with aclosing(results):  # which aborts the request, if it is still running
            async for result in results:
                for output in result.outputs:
                    choices[output.index].prompt_ids = result.prompt_token_ids
                held.append((result, [choices[x.index].take(x) for x in result.outputs]))
                if result.finished or not whole:
                    for each, rows in held:
                        yield _release(each, rows, choices, whole, stop_as)
                    held.clear()
    finally:  # A client that leaves does not take its flag with it.
        for choice in choices:
            choice.end()
            if choice.crossing:
                flag(choice)


def _release(
    result: Any,
    rows: list[list[np.ndarray]],
    choices: list[WatchedChoice],
    whole: bool,
    stop_as: str,
) -> Any:
    for output, own in zip(result.outputs, rows, strict=True):
        choice = choices[output.index]
        choice.release(own)
        if choice.stopped and output.finish_reason:
            output.finish_reason, output.stop_reason = stop_as, None
        if choice.stopped and whole:
            output.text, output.token_ids, output.sampling_mask = "", [], None
            output.logprobs = output.logprobs and output.logprobs[:0]
    return result
