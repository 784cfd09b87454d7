"""Parsing records into conversations and documents."""

import logging
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from feelscope.errors import UserError
from feelscope.transcripts.conversations import SAMPLED_FOR, Conversation, text_hash
from feelscope.transcripts.formats.layouts import Map, parse_map
from feelscope.transcripts.formats.messages import read_messages
from feelscope.transcripts.formats.openai import read_text, read_tools
from feelscope.transcripts.messages import Message
from feelscope.transcripts.records import (
    MAX_MESSAGES,
    MESSAGE_KEYS,
    LeftOut,
    Record,
    read_records,
    text_of,
)
from feelscope.transcripts.sampled import Sampled
from feelscope.transcripts.sources import read_source
from feelscope.transcripts.thoughts import without_label

MAX_TURNS = 1000
TOOL_KEYS = ("tools", "functions")
KNOWN_KEYS = {"id", "system", "model", "condition", "redaction", "scores", "sampled", *MESSAGE_KEYS}
KNOWN_KEYS |= {"given_turns"}


def read_conversations(
    path: Path, *, growing: bool = False, left_out: LeftOut | None = None, layout: Map = None
) -> Iterator[Conversation]:
    """Read a file or folder in any known format, or a run's `growing` file, which is in ours.
    `left_out` counts what is passed over. `layout` is what `--map` takes."""
    counts = LeftOut() if left_out is None else left_out
    given = parse_map(layout)
    records = read_records(path, growing=True) if growing else read_source(path, counts, given)
    return parse_conversations(records)


def describe_left_out(left_out: LeftOut) -> str:
    return "; ".join(f"{what}: {count:,}" for what, count in (+left_out).items())


def warn_of_left_out(left_out: LeftOut, where: object) -> None:
    if described := describe_left_out(left_out):
        logging.getLogger(__name__).warning("Left out of %s: %s.", where, described)


def parse_conversations(records: Iterable[tuple[str, Record]]) -> Iterator[Conversation]:
    """Parse records, each of which comes with its place for error messages."""
    # A set of a large table's ids would fill the memory. This spills into a temporary file.
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")
        for number, (place, record) in enumerate(records, 1):
            conversation = parse_conversation(record, number, place)
            if not seen.execute("INSERT OR IGNORE INTO ids VALUES (?)", [conversation.id]).rowcount:
                raise UserError(
                    f"{place}: the id {conversation.id!r} is used twice. If it names a task with "
                    "several attempts, `feelscope import FILE --out RUN --map task=id` reads it "
                    "so. The rows of one conversation must be adjacent, and if two fields name "
                    "it, the map is conversation=A+B."
                )
            yield conversation


def parse_conversation(record: Record, number: int, place: str) -> Conversation:
    items = next((record[key] for key in MESSAGE_KEYS if record.get(key) is not None), None)
    known, tools, model = KNOWN_KEYS, None, _label(record, "model", place)
    if items is None and "text" in record:
        messages = [Message("assistant", text_of(record["text"], '"text"', place))]
        known = known | {"text"}
    else:
        messages = _messages(items, record, place)
        if key := next((key for key in TOOL_KEYS if record.get(key)), None):
            tools = read_tools(record[key], place)
            known = known if tools is None else known | {*TOOL_KEYS}
        messages = [without_label(x, model) for x in messages]
    turns = sum(message.role == "assistant" for message in messages)
    if (given := _whole(record.get("given_turns") or 0)) is None or given >= max(1, turns):
        raise UserError(f'{place}: "given_turns" must be a count below that of the replies.')
    sampled = _sampled(_by_turn(record, "sampled", turns, place), place)
    if SAMPLED_FOR in record and record[SAMPLED_FOR] != text_hash(messages):
        # The conversation has been edited, so its ids would give readings of the old text.
        sampled = {turn: x.without_ids() for turn, x in sampled.items()}
    return Conversation(
        id=_label(record, "id", place) or str(number),
        messages=messages,
        model=model,
        condition=_label(record, "condition", place),
        scores=_scores(_by_turn(record, "scores", turns, place), place),
        sampled=sampled,
        redaction=_label(record, "redaction", place),
        extra={key: value for key, value in record.items() if key not in known},
        tools=tools or [],
        given_turns=given,
    )


def _label(record: Record, key: str, place: str) -> str | None:
    value = record.get(key)
    if value is None:
        return None
    label = text_of(str(value) if type(value) in (int, float) else value, f'"{key}"', place)
    if "\0" in label:
        raise UserError(f'{place}: "{key}" holds a NUL character.')
    return label


def _messages(items: Any, record: Record, place: str) -> list[Message]:
    if not isinstance(items, list) or not items:
        raise UserError(f'{place}: "messages" must be a list of {{"role": …, "content": …}}.')
    if len(items) > MAX_MESSAGES:
        raise UserError(f"{place}: over the limit of {MAX_MESSAGES:,} messages a conversation.")
    messages = read_messages(items, place)
    if sum(message.role != "tool" for message in messages) > 2 * MAX_TURNS + 1:
        raise UserError(f"{place}: over the limit of {MAX_TURNS:,} turns a conversation.")
    if record.get("system"):
        messages.insert(0, Message("system", read_text(record["system"], f'{place}, "system"')))
    if next((m.role for m in messages if m.role != "system"), None) != "user":
        raise UserError(f"{place}: a user message must come before the first reply.")
    return messages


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
    """A value as a whole number, if it is one, such as 3, 3.0, "3" or numpy's -0.0."""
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
    before, length = None, 0  # the last turn that has ids, and how many it has
    for turn, item in items.items():
        how = bool(item.get("cut")), _label(item, "provider", place)
        if not isinstance(stopped := item.get("stopped") or None, dict | None):
            raise UserError(f'{place}: "stopped" must be an object that says why, at turn {turn}.')
        if "reply_ids" not in item:
            sampled[turn] = Sampled(None, None, *how, stopped=stopped)
            continue
        shared = _whole(item.get("shared", 0))
        rest, reply = _ids(item.get("prompt_ids"), place), _ids(item["reply_ids"], place)
        if shared is None or shared > length or not shared + len(rest):
            raise UserError(f'{place}: "sampled" has a broken prompt for turn {turn}.')
        before = sampled[turn] = Sampled(rest, reply, *how, shared, before, stopped)
        length = shared + len(rest) + len(reply)
    return sampled


def _ids(value: Any, place: str) -> list[int]:
    if not isinstance(value, list) or not all(type(x) is int and 0 <= x < 2**31 for x in value):
        raise UserError(f'{place}: "sampled" must hold lists of token ids.')
    return value
