"""Parsing transcripts: our own form, OpenAI's and Anthropic's messages, and ShareGPT."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from feelscope.errors import UserError
from feelscope.experiment.conversations import Conversation, Message, Sampled
from feelscope.experiment.records import Record, read_records, text_of

MAX_TURNS = 1000
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "chatgpt", "bot", "ai"),
}
MESSAGE_KEYS = ("messages", "conversations", "conversation")
KNOWN_KEYS = {"id", "system", "model", "condition", "redaction", "scores", "sampled", *MESSAGE_KEYS}


def read_conversations(path: Path, *, growing: bool = False) -> Iterator[Conversation]:
    seen: set[str] = set()
    for number, (place, record) in enumerate(read_records(path, growing=growing), 1):
        conversation = parse_conversation(record, number, place)
        if conversation.id in seen:
            raise UserError(f"{place}: the id {conversation.id!r} is used twice.")
        seen.add(conversation.id)
        yield conversation


def parse_conversation(record: Record, number: int, place: str) -> Conversation:
    messages = _messages(record, place)
    turns = sum(message.role == "assistant" for message in messages)
    return Conversation(
        id=_label(record, "id", place) or str(number),
        messages=messages,
        model=_label(record, "model", place),
        condition=_label(record, "condition", place),
        scores=_scores(_by_turn(record, "scores", turns, place), place),
        sampled=_sampled(_by_turn(record, "sampled", turns, place), place),
        redaction=_label(record, "redaction", place),
        extra={key: value for key, value in record.items() if key not in KNOWN_KEYS},
    )


def _label(record: Record, key: str, place: str) -> str | None:
    value = record.get(key)
    if value is None:
        return None
    label = text_of(str(value) if type(value) in (int, float) else value, f'"{key}"', place)
    if "\0" in label:
        raise UserError(f'{place}: "{key}" holds a NUL character.')
    return label


def _messages(record: Record, place: str) -> list[Message]:
    items = next((record[key] for key in MESSAGE_KEYS if record.get(key) is not None), None)
    if not isinstance(items, list) or not items:
        raise UserError(f'{place}: "messages" must be a list of {{"role": …, "content": …}}.')
    if len(items) > 2 * MAX_TURNS + 1:
        raise UserError(f"{place}: over the limit of {MAX_TURNS:,} turns a conversation.")
    messages = [_message(item, f"{place}, message {n}") for n, item in enumerate(items, 1)]
    if record.get("system"):
        messages.insert(0, Message("system", _content(record["system"], f'{place}, "system"')))
    if next((m.role for m in messages if m.role != "system"), None) != "user":
        raise UserError(f"{place}: a user message must come before the first reply.")
    return messages


def _message(item: Any, place: str) -> Message:
    if not isinstance(item, dict):
        raise UserError(f'{place}: expected {{"role": …, "content": …}}.')
    name = text_of(item.get("role", item.get("from")), '"role"', place)
    role = next((role for role, names in ROLES.items() if name.strip().lower() in names), None)
    if role is None:
        raise UserError(f"{place}: the role {name!r} is not system, user or assistant.")
    if item.get("tool_calls") or item.get("function_call"):
        raise UserError(f"{place}: tool calls cannot be read, only text.")
    content = item.get("content", item.get("value"))
    if content is None and role == "assistant" and "content" in item:
        content = item.get("refusal") or ""  # OpenAI's form for an empty reply or a refusal
    return Message(role, _content(content, place))


def _content(content: Any, place: str) -> str:
    if isinstance(content, list):
        return "".join(_part(part, place) for part in content)
    return text_of(content, '"content"', place)


def _part(part: Any, place: str) -> str:
    if not isinstance(part, dict):
        return text_of(part, "a content part", place)
    kind = part.get("type", "text")
    if kind in ("thinking", "redacted_thinking"):
        return ""  # not part of the reply, and templates drop it from the history too
    if kind not in ("text", "input_text", "output_text"):
        raise UserError(f"{place}: a content part of type {kind!r} cannot be read, only text.")
    return text_of(part.get("text"), 'a content part\'s "text"', place)


def _by_turn(record: Record, key: str, turns: int, place: str) -> dict[int, Record]:
    items = record.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise UserError(f'{place}: "{key}" must be a list of objects, each with a "turn".')
    found: dict[int, Record] = {}
    for item in items:
        turn = _whole(item.get("turn"))
        if turn is None or not 1 <= turn <= turns:
            raise UserError(
                f'{place}: "{key}" names turn {item.get("turn")!r}, but there are {turns} '
                "replies, counted from 1."
            )
        if turn in found:
            raise UserError(f'{place}: "{key}" names turn {turn} twice.')
        found[turn] = item
    return dict(sorted(found.items()))


def _whole(value: Any) -> int | None:
    """3, 3.0 and "3" are all 3. Rounding in numpy can leave -0.0, which is 0."""
    text = str(value).strip().replace("-0.0", "0.0").removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _scores(items: dict[int, Record], place: str) -> list[Record]:
    scores = []
    for turn, item in items.items():
        given = item.get("rating")
        rating = _whole(given)
        unrated = given in (None, "") or given != given  # pandas writes NaN for a gap
        if not unrated and (rating is None or rating > 10):
            raise UserError(
                f"{place}: turn {turn} is rated {given!r}, not a whole number from 0 to 10. "
                "Write null where there is no rating."
            )
        scores.append(item | {"turn": turn, "rating": rating})
    return scores


def _sampled(items: dict[int, Record], place: str) -> dict[int, Sampled]:
    sampled = {}
    before: list[int] = []
    for turn, item in items.items():
        prompt = reply = None
        if "reply_ids" in item:
            shared = _whole(item.get("shared", 0))
            rest, reply = _ids(item.get("prompt_ids"), place), _ids(item["reply_ids"], place)
            if shared is None or shared > len(before) or not shared + len(rest):
                raise UserError(f'{place}: "sampled" has a broken prompt for turn {turn}.')
            prompt = before[:shared] + rest
            before = prompt + reply
        provider = _label(item, "provider", place)
        sampled[turn] = Sampled(prompt, reply, bool(item.get("cut")), provider)
    return sampled


def _ids(value: Any, place: str) -> list[int]:
    if not isinstance(value, list) or not all(type(x) is int and 0 <= x < 2**31 for x in value):
        raise UserError(f'{place}: "sampled" must hold lists of token ids.')
    return value
