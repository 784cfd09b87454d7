"""Conversations, as every other room sees them."""

import hashlib
import itertools
import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from feelscope.files import digest
from feelscope.transcripts.messages import Message
from feelscope.transcripts.sampled import Sampled, sampled_records

SAMPLED_FOR = "sampled_for"  # a key of a rollout's record: the `text_hash` that its ids go with
STEERED_BY = "steered_by"  # another such key: a hash of the steering that run.json records
BY_TURN = "by_turn"  # a key of a record: labels by name, each with a value for every reply


@dataclass(frozen=True)
class Exchange:
    """One reply and the messages before it. `message` is None where no reply was given.

    A conversation's exchanges share one list of its messages, so that none needs a copy.
    """

    turn: int
    seen: list[Message] = field(repr=False)  # all of them, as later turns see them
    start: int  # how many of those come before
    message: Message | None
    branch: str = ""
    what_if: Message | None = None  # a last message in place of the real one

    @property
    def history(self) -> list[Message]:
        return self.since(0)

    def since(self, first: int) -> list[Message]:
        return self.seen[first : self.start] + ([self.what_if] if self.what_if else [])

    @property
    def reply(self) -> str | None:
        """What was said."""
        return None if self.message is None else self.message.content

    @property
    def thinking(self) -> bool:
        """Whether the prompt has thinking on. A what-if follows the reply that it comes after."""
        message = self.seen[self.start - 1] if self.what_if else self.message
        return message is not None and bool(message.thought)

    @property
    def last_message(self) -> int:
        """The index of the reply or, without one, of the message before."""
        return self.start - (self.message is None)


@dataclass(frozen=True)
class Conversation:
    id: str
    messages: list[Message]
    model: str | None = None
    condition: str | None = None
    scores: list[dict[str, Any]] = field(default_factory=list)  # each has `turn` and `rating`
    sampled: dict[int, Sampled] = field(default_factory=dict)  # by turn
    redaction: str | None = None  # what the model saw in place of its earlier replies
    extra: dict[str, Any] = field(default_factory=dict)  # other keys of the record, kept as is
    tools: list[dict[str, Any]] = field(default_factory=list)  # their definitions, as OpenAI's
    given_turns: int = 0  # its first replies are only history: few-shot, or another branch's

    @property
    def is_document(self) -> bool:
        """Whether this is a plain text, which stands as one reply to nothing."""
        return len(self.messages) == 1 and self.messages[0].role == "assistant"

    @property
    def outcomes(self) -> dict[str, float]:
        """How the conversation ended, as numbers that readings can be tested against."""
        given = self.extra.get("outcomes")
        items = given.items() if isinstance(given, dict) else ()
        return {
            name: float(x) for name, x in items if isinstance(x, int | float) and abs(x) < 1e300
        }

    @property
    def steered_by(self) -> str:
        return str(self.extra.get(STEERED_BY) or "")

    @property
    def stopped(self) -> set[int]:
        """The turns whose replies a limit ended. They are not the model's finished words."""
        return {turn for turn, how in self.sampled.items() if how.stopped}

    @property
    def task(self) -> str:
        """A value that attempts at one task share: the task's name, or else their opening."""
        named = plain_label(self.extra.get("task"))
        if named not in (None, "default"):  # verifiers writes that where there is no name
            return json.dumps(named)
        asked = (n for n, x in enumerate(self.messages) if x.role == "user" and x.content.strip())
        start = next(asked, 0)  # A greeting may come before it.
        rest = itertools.takewhile(lambda x: x.role != "assistant", self.messages[start:])
        return json.dumps([x.content for x in (*self.messages[:start], *rest)])

    def exchanges(self) -> Iterator[Exchange]:
        """Each own reply with the history that it was written in, then any unanswered message."""
        seen = [self.as_history(x) if x.role == "assistant" else x for x in self.messages]
        turn = 1
        for start, message in enumerate(self.messages):
            if message.role == "assistant":
                if turn > self.given_turns:
                    yield Exchange(turn, seen, start, message)
                turn += 1
        if next((m.role for m in reversed(seen) if m.role != "system"), None) in ("user", "tool"):
            yield Exchange(turn, seen, len(seen), None)

    def as_history(self, reply: Message) -> Message:
        """A reply as later turns see it."""
        if self.redaction is not None:
            return reply.but(content=self.redaction, thought="")
        content = reply.content.strip()
        return reply if content == reply.content else reply.but(content=content)

    def to_record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"id": self.id}
        if self.is_document:
            record["text"] = self.messages[0].content
        else:
            record["messages"] = [message.to_record() for message in self.messages]
        optional = {
            "tools": self.tools or None,
            "model": self.model,
            "condition": self.condition,
            "redaction": self.redaction,
            "given_turns": self.given_turns or None,
            "scores": self.scores or None,
            "sampled": list(sampled_records(self.sampled)) or None,
        }
        return record | {key: x for key, x in optional.items() if x is not None} | self.extra


def plain_label(value: Any) -> Any:
    """3, 3.0 and "3" name the same thing."""
    if not isinstance(value, str | int | float):
        return value
    return unicodedata.normalize("NFKC", str(value)).strip().removesuffix(".0")


def text_hash(messages: list[Message]) -> str:
    return digest([message.identity() for message in messages])[:16]


def fingerprints(conversation: Conversation) -> list[int]:
    """A number for each message, which changes with the id, the tools or any part up to its end."""
    hasher = hashlib.sha256(json.dumps(conversation.id).encode())
    if conversation.tools:
        hasher.update(json.dumps(conversation.tools).encode())
    found = []
    for message in conversation.messages:
        hasher.update(json.dumps(message.identity()).encode())
        found.append(int.from_bytes(hasher.digest()[:6]))  # exact in a float64 too
    return found
