"""What the two local back ends share: text goes in and out as token ids that we keep."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np

from feelscope.engine.steering import Intervention
from feelscope.errors import UserError
from feelscope.generation.base import (
    Backend,
    Failure,
    NotFinite,
    Outcome,
    Reply,
    Request,
    ToolCall,
    read_calls,
)
from feelscope.generation.watching import Watch
from feelscope.models.chat import Chat
from feelscope.models.checkpoint import Checkpoint
from feelscope.models.markers import THOUGHT_KEYS, open_thought
from feelscope.models.template import Rejected
from feelscope.transcripts.thoughts import read_reply

Region = tuple[str, Any]  # a field of the message, and one value for it


class _Prompt(NamedTuple):
    text: str
    ids: list[int]
    prefill: list[int]
    request: Request


class SampledReply(NamedTuple):
    """What an engine wrote for one request. It may go on past a crossing."""

    ticket: int
    ids: list[int]  # with the stop token, if the model ended the reply itself
    readings: np.ndarray | None = None  # [token, layer, direction]; a stop token has none


class LocalBackend(Backend):
    def __init__(self, checkpoint: Checkpoint, capacity: int, watch: Watch | None = None) -> None:
        self.checkpoint, self.capacity, self.watching = checkpoint, capacity, watch
        self.chat = Chat(checkpoint)
        self.context = checkpoint.context
        self.steps = 0  # forward passes so far
        self._open: dict[int, _Prompt] = {}  # by ticket
        self._interventions: Sequence[Intervention] = ()
        self._ended: list[tuple[int, Outcome]] = []

    def submit(self, ticket: int, request: Request) -> None:
        try:
            text = self.chat.render(
                request.messages, request.tools, thinking=request.sampling.thinking
            )
        except Rejected as error:  # As with a full context, asking again cannot help.
            self._ended.append((ticket, Failure(str(error).rstrip("."), context_full=True)))
            return
        prompt, prefill = self.chat.encode([text, request.prefill])
        length = len(prompt) + len(prefill)
        room = self.context - length - bool(self.watching)  # the last reading takes a step more
        if room < 1:
            reason = f"its {length:,} tokens fill the model's context of {self.context:,}"
            self._ended.append((ticket, Failure(reason, context_full=True)))
            return
        self._open[ticket] = _Prompt(text, prompt, prefill, request)
        cap = min(request.sampling.max_new_tokens, room)
        with self._finding_the_cause():
            self._start(ticket, prompt + prefill, cap, request.sampling.temperature, request.seed)

    def collect(self) -> list[tuple[int, Outcome]]:
        if not self._ended:
            with self._finding_the_cause():
                self._ended = [(x.ticket, self._reply(*x)) for x in self._step()]
        ended, self._ended = self._ended, []
        return ended

    def steer(self, interventions: Sequence[Intervention]) -> None:
        layers = self.checkpoint.layers
        if outside := [x.layer for x in interventions if not 0 <= x.layer < layers]:
            raise UserError(f"Cannot steer layer {outside[0]}: the model has 0 to {layers - 1}.")
        self._reset(interventions)
        self._open, self._ended, self._interventions = {}, [], interventions

    def watch(self, watch: Watch | None) -> None:
        self.watching = watch
        self.steer(self._interventions)

    @contextmanager
    def _finding_the_cause(self) -> Iterator[None]:
        try:
            yield
        except NotFinite as error:
            self.checkpoint.require_finite_weights()
            hint = "Is the steering too strong?" if self._interventions else "Its numbers overflow."
            problem = f"The logits of {self.checkpoint.name} are not finite, though its weights are"
            raise UserError(f"{problem}. {hint}") from error

    def _reply(self, ticket: int, sampled: list[int], readings: np.ndarray | None) -> Reply:
        prompt, crossing = self._open.pop(ticket), None
        ended = sampled[-1] in self.checkpoint.stop_ids
        new = sampled[:-1] if ended else sampled
        if self.watching:
            if readings is None or len(readings) != len(new):
                raise UserError("Some of a reply's tokens have no live reading, so it is withheld.")
            gate = self.watching.gate()
            if crossing := gate.feed(readings) or gate.finish(len(self.chat.trim(new))):
                new, readings = new[: crossing.token + 1], readings[: crossing.token + 1]
        ids, opened = prompt.prefill + new, open_thought(prompt.text) is not None
        reply = Reply(self.chat.decode(ids), not (ended or crossing), prompt.ids, ids)
        reply = replace(reply, opened=opened, readings=readings, stopped=crossing)
        tools = prompt.request.tools
        if split := _split_reply(reply, self.chat.tokenizer, prompt.text, tools):
            return split
        if crossing and tools:  # With no parser, any of what it said may be a call.
            thought = read_reply(reply.text, opened=opened).thought
            return replace(reply, said="", thought=thought, opened=False)
        return reply

    @abstractmethod
    def _start(self, ticket: int, ids: list[int], cap: int, temperature: float, seed: int) -> None:
        """Queue a token sequence, to be continued by at most `cap` tokens.

        A token is read as the next is sampled. So if `watching`, sample one more, and drop it.
        """

    @abstractmethod
    def _step(self) -> list[SampledReply]:
        """Work briefly, and give what has ended. A watched reply should end at its crossing."""

    @abstractmethod
    def _reset(self, interventions: Sequence[Intervention]) -> None:
        """Forget all requests and cached keys and values, then apply these and `watching`."""


def _split_reply(
    reply: Reply, tokenizer: Any, prompt: str, tools: Sequence[Mapping[str, Any]]
) -> Reply | None:
    """The reply with its parts, if the checkpoint's own parser exists and can tell them apart."""
    if not getattr(tokenizer, "response_template", None):
        return None
    try:
        parser = tokenizer.get_response_parser(prefix=prompt, tools=list(tools) or None)
        regions = (_regions_before_a_call if reply.stopped else _regions)(parser, reply.text)
        said, thought = _joined(regions, ["content"]), _joined(regions, THOUGHT_KEYS)
        calls = _calls(regions)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None  # as when the cap falls inside a call's JSON
    if not _trusted(regions, reply.text):
        return None
    if said == reply.text.strip():
        return reply
    return replace(reply, said=said, thought=thought, calls=calls, opened=False)


def _regions(parser: Any, text: str) -> list[Region]:
    # `parse_response` runs this same parser, but keeps only the last region of each field.
    events = parser.feed(text) + parser.finalize()[1]
    return [(x["field"], x["value"]) for x in events if x["type"] == "region_close" and x["value"]]


def _regions_before_a_call(parser: Any, text: str) -> list[Region]:
    """A stopped reply's regions. The parser never sees a call's body, which may be half written."""
    events = (event for character in text for event in parser.feed(character))
    before = takewhile(lambda x: x["field"] != "tool_calls", events)
    chunks = groupby((x for x in before if x["type"] == "region_chunk"), lambda x: x["field"])
    regions = [(field, "".join(x["text"] for x in group)) for field, group in chunks]
    return regions or [("content", "")]


def _trusted(regions: list[Region], text: str) -> bool:
    """Whether a parse is sound. A parser may take in the prompt, or give unknown fields."""
    return bool(regions) and all(
        field == "tool_calls" or (field in ("content", *THOUGHT_KEYS) and value.strip() in text)
        for field, value in regions
    )


def _joined(regions: list[Region], fields: Sequence[str]) -> str:
    texts = (value.strip() for field, value in regions if field in fields)
    return "\n\n".join(filter(None, texts))


def _calls(regions: list[Region]) -> tuple[ToolCall, ...]:
    groups = (value for field, value in regions if field == "tool_calls")
    return read_calls([x for group in groups for x in (group if type(group) is list else [group])])
