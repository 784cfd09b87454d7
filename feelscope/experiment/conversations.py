"""Conversations, as every other room sees them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Message(NamedTuple):
    role: str  # system, user or assistant
    content: str


@dataclass(frozen=True)
class Sampled:
    """How one reply was generated. A hosted back end gives no ids."""

    prompt_ids: list[int] | None = None
    reply_ids: list[int] | None = None  # with or without the stop token
    cut: bool = False  # it reached the token cap
    provider: str | None = None


@dataclass(frozen=True)
class Exchange:
    """One reply and the messages before it. `reply` is None where none was given."""

    turn: int
    history: list[Message]
    reply: str | None
    branch: str = ""

    @property
    def last_message(self) -> int:
        """The index of the reply or, without one, of the message before."""
        return len(self.history) - (self.reply is None)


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

    def exchanges(self) -> Iterator[Exchange]:
        """Each reply with the history that it was written in, then a last unanswered message."""
        history: list[Message] = []
        turn = 1
        for message in self.messages:
            if message.role == "assistant":
                yield Exchange(turn, list(history), message.content)
                turn += 1
                message = self.as_history(message.content)
            history.append(message)
        if next((m.role for m in reversed(history) if m.role != "system"), None) == "user":
            yield Exchange(turn, history, None)

    def as_history(self, reply: str) -> Message:
        """A reply as later turns see it."""
        return Message("assistant", reply.strip() if self.redaction is None else self.redaction)

    def to_record(self) -> dict[str, Any]:
        optional = {
            "model": self.model,
            "condition": self.condition,
            "redaction": self.redaction,
            "scores": self.scores or None,
            "sampled": list(self._sampled_records()) or None,
        }
        record = {"id": self.id, "messages": [message._asdict() for message in self.messages]}
        return record | _without_none(optional) | self.extra

    def _sampled_records(self) -> Iterator[dict[str, Any]]:
        """Each prompt is stored as its difference from the turn before, to keep size linear."""
        before: list[int] = []
        for turn, sampled in sorted(self.sampled.items()):
            record: dict[str, Any] = {
                "turn": turn,
                "cut": sampled.cut,
                "provider": sampled.provider,
            }
            if sampled.prompt_ids is not None and sampled.reply_ids is not None:
                shared = len(os.path.commonprefix([before, sampled.prompt_ids]))  # noqa: RUF071
                record |= {
                    "shared": shared,
                    "prompt_ids": sampled.prompt_ids[shared:],
                    "reply_ids": sampled.reply_ids,
                }
                before = sampled.prompt_ids + sampled.reply_ids
            yield _without_none(record)


def _without_none(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value is not None}
