"""What a generation back end takes and gives, and the loop that keeps one busy."""

from __future__ import annotations

import json
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from feelscope.errors import UserError

if TYPE_CHECKING:
    import numpy as np

    from feelscope.engine.steering import Intervention
    from feelscope.generation.watching import Watch

T = TypeVar("T")
ToolCall = tuple[str, str, str]  # its id, if any; the tool's name; the arguments as JSON


@dataclass(frozen=True)
class Sampling:
    """Plain sampling from the whole distribution. Temperature 0 is greedy."""

    temperature: float = 1.0
    max_new_tokens: int = 8192
    thinking: bool = False  # the cap is then on the thought and the answer together

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise UserError(f"The temperature must be 0 or more, not {self.temperature}.")
        if not isinstance(self.max_new_tokens, Integral) or self.max_new_tokens < 1:
            raise UserError(f"The token cap must be 1 or more, not {self.max_new_tokens}.")

    def to_record(self) -> dict[str, Any]:
        """Every sampling setting, with those that the back ends hold fixed."""
        return {
            "temperature": float(self.temperature),
            "max_new_tokens": self.max_new_tokens,
            "top_p": 1.0,
            "top_k": None,
            "thinking": bool(self.thinking),
        }


@dataclass(frozen=True)
class Request:
    """Asks for the next reply to `messages`, starting with the text `prefill`.

    The messages and the definitions of `tools` are in OpenAI's shape.
    """

    messages: Sequence[Mapping[str, Any]]
    sampling: Sampling
    seed: int
    prefill: str = ""
    tools: Sequence[Mapping[str, Any]] = ()
    # A watched transformers back end calls it with each new token's id and readings.
    on_token: Callable[[int, np.ndarray], object] | None = None


class Crossing(NamedTuple):
    """Where and why a limit stopped a reply."""

    name: str
    layer: int
    token: int  # the last one that was released, counted from 0 among the new tokens
    reading: float  # as it was pooled
    above: float
    pooling: str  # "token", or a probe's; a reply that is shorter than a window has only a mean


@dataclass(frozen=True)
class Reply:
    """A model's reply. Local back ends give `reply_ids`, with the prefill but no stop token.

    `text` is as it came, so it may have a thought in it.
    """

    text: str
    cut: bool
    prompt_ids: list[int] | None = None
    reply_ids: list[int] | None = None
    provider: str | None = None
    # As a server or the checkpoint's own parser has told them apart:
    thought: str = ""
    calls: tuple[ToolCall, ...] = ()
    said: str | None = None  # what is left of `text`, if those two were taken out of it
    opened: bool = False  # the prompt began a thought, which `text` carries on
    billed: tuple[int, int] | None = field(default=None, compare=False)  # tokens in and out
    server: str | None = field(default=None, compare=False)  # its address, if it was hosted
    # If it was watched. The readings are [token, layer, direction], and leave out the prefill.
    readings: np.ndarray | None = field(default=None, compare=False)
    stopped: Crossing | None = None


def read_billed(sent: object, received: object) -> tuple[int, int] | None:
    """The tokens sent and received, or None if the server does not say."""
    return (sent, received) if isinstance(sent, int) and isinstance(received, int) else None


def read_calls(calls: Iterable[Any]) -> tuple[ToolCall, ...]:
    """Read calls in OpenAI's shape. A parser gives arguments as an object, and a server as text."""
    found = []
    for call in calls:
        function = call.get("function", call)
        given = function.get("arguments") or {}
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        id, name = str(call.get("id") or ""), function["name"]
        found.append((encodable(id), encodable(name), encodable(arguments)))
    return tuple(found)


def encodable(text: str) -> str:
    """The text without what UTF-8 cannot hold, such as half of an emoji that the cap cut off."""
    return text.encode(errors="replace").decode()


@dataclass(frozen=True)
class Failure:
    """No reply came. Asking again later may help, unless the context is full."""

    reason: str
    context_full: bool = False


class NotFinite(UserError):
    """A model's logits hold a NaN or an infinity."""


Outcome = Reply | Failure
Dialogue = Generator[Request, Outcome, T]


class Backend(ABC):
    """Works on many requests at once and hands each back as it ends. Use it in a `with` block."""

    capacity: int
    """How many requests it should hold at a time."""

    @abstractmethod
    def submit(self, ticket: int, request: Request) -> None:
        """Queue a request under a number that no other one has."""

    @abstractmethod
    def collect(self) -> list[tuple[int, Outcome]]:
        """Work for a while, and return what has ended. Raise UserError if nothing ever can."""

    @abstractmethod
    def steer(self, interventions: Sequence[Intervention]) -> None:
        """Replace the interventions for all later requests. Call it only when idle."""

    def watch(self, watch: Watch | None) -> None:
        """Read the new tokens of all later requests, or none. Call it only when idle."""
        if watch:
            raise UserError(
                "Only a local model can be watched: use --backend vllm or transformers."
            )

    @abstractmethod
    def close(self) -> None:
        """Drop unfinished requests and free the model's memory."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Dialogues(Generic[T]):
    """The dialogues in progress on a back end.

    A dialogue yields requests and is sent their outcomes. Its next turn is submitted as soon as its
    last one ends, so there is no barrier between turns.
    """

    _tickets = count()

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._waiting: dict[int, Dialogue[T]] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def advance(self, dialogue: Dialogue[T], outcome: Outcome | None = None) -> list[T]:
        """Start a dialogue or send it an outcome, and return its result if that ends it."""
        try:
            request = next(dialogue) if outcome is None else dialogue.send(outcome)
        except StopIteration as end:
            return [end.value]
        ticket = next(self._tickets)
        self._waiting[ticket] = dialogue
        self._backend.submit(ticket, request)
        return []

    def step(self) -> Iterator[T]:
        """Let the back end work, and yield the results of the dialogues that have ended."""
        for ticket, outcome in self._backend.collect():
            if ticket in self._waiting:  # otherwise left over from a job that was interrupted
                yield from self.advance(self._waiting.pop(ticket), outcome)


def converse(
    backend: Backend, dialogues: Iterable[Dialogue[T]], stop: threading.Event | None = None
) -> Iterator[T]:
    """Run dialogues, `backend.capacity` at a time, and yield each one's result as it ends.

    Another thread can set `stop` to end it with a UserError.
    """
    running: Dialogues[T] = Dialogues(backend)

    def step() -> Iterator[T]:
        yield from running.step()
        require_not_stopped(stop)

    for dialogue in dialogues:
        yield from running.advance(dialogue)
        while len(running) >= backend.capacity:
            yield from step()
    while running:
        yield from step()


def generate(
    backend: Backend, requests: Iterable[tuple[T, Request]], stop: threading.Event | None = None
) -> Iterator[tuple[T, Outcome]]:
    """Answer (label, request) pairs, and yield (label, outcome) pairs as they end."""

    def single(label: T, request: Request) -> Dialogue[tuple[T, Outcome]]:
        return label, (yield request)

    return converse(backend, (single(label, request) for label, request in requests), stop)


def require_not_stopped(stop: threading.Event | None) -> None:
    if stop and stop.is_set():
        raise UserError("Stopped before the end. The same command carries on from here.")
