"""A message, its parts (text, a thought, tool calls or a result), and where they lie in a text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON, unless the model wrote it wrongly

    def to_record(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str  # what is said, with no thought or call in it
    thought: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # of a result: the call that it answers
    name: str = ""  # of a result: the tool that gave it

    def __iter__(self) -> Iterator[str]:
        """A message unpacks as `role, content`."""
        return iter((self.role, self.content))

    @property
    def plain(self) -> bool:
        return not (self.thought or self.calls or self.call_id or self.name)

    @property
    def characters(self) -> int:
        calls = sum(len(call.name) + len(call.arguments) for call in self.calls)
        return len(self.content) + len(self.thought) + calls

    @property
    def written(self) -> str:
        """The text of all its parts."""
        calls = (f"{call.name} {call.arguments}" for call in self.calls)
        return "\n".join(filter(None, [self.thought, self.content, *calls])).strip()

    def but(self, **changes: Any) -> "Message":
        return replace(self, **changes)

    def to_record(self) -> dict[str, Any]:
        """The message in OpenAI's shape."""
        parts = {
            "reasoning_content": self.thought,
            "tool_calls": [call.to_record() for call in self.calls],
            "tool_call_id": self.call_id,
            "name": self.name,
        }
        return {"role": self.role, "content": self.content} | {k: x for k, x in parts.items() if x}

    def identity(self) -> Any:
        """What is hashed. For plain text it must never change: stored work is found by it."""
        return list(self) if self.plain else self.to_record()


class Part(NamedTuple):
    kind: str  # system, user, result, thought, reply or call
    start: int  # in characters
    stop: int
    call: Call | None = None


def trimmed(kind: str, text: str, start: int, stop: int) -> list[Part]:
    """The part without its outer whitespace, or none if that is all there is."""
    inner = text[start:stop]
    start += len(inner) - len(inner.lstrip())
    return [Part(kind, start, start + len(inner.strip()))] if inner.strip() else []


def message_of(text: str, parts: list[Part]) -> Message:
    """The reply that has these parts. Parts of one kind become paragraphs."""

    def joined(kind: str) -> str:
        return "\n\n".join(text[x.start : x.stop] for x in parts if x.kind == kind)

    calls = tuple(part.call for part in parts if part.call)
    return Message("assistant", joined("reply"), thought=joined("thought"), calls=calls)
