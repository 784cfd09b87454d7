"""A cohort's replies as a table: the parts of each, and what it came after."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from feelscope.experiment.puzzles.answers import answers
from feelscope.transcripts.conversations import Conversation, fingerprints
from feelscope.transcripts.messages import Message

# The column that holds each of `positions.PARTS`.
PART_COLUMNS = {
    "reply": "text",
    "thought": "thought",
    "call": "calls",
    "user": "message",
    "result": "results",
}


class ReplyRow(NamedTuple):
    conversation: str
    turn: int
    message: str  # the user's, since the previous reply
    results: str  # the tools', likewise
    thought: str
    text: str  # what was said
    calls: str
    answer: str
    cut: bool
    stopped: bool
    wording: str | None  # the follow-up that it answers, however many tool turns ago
    tools_only: bool  # since the first reply, nobody but tools has spoken
    fingerprint: int  # of the text up to its end


def replies_of(conversation: Conversation, from_turn: int) -> Iterator[ReplyRow]:
    classes, stopped, turn = answers(conversation), conversation.stopped, 0
    since: list[Message] = []
    asked, followed_up = "", False
    for message, mark in zip(conversation.messages, fingerprints(conversation), strict=True):
        if message.role == "user":
            asked, followed_up = message.content, turn > 0
        if message.role != "assistant":
            since.append(message)
            continue
        turn += 1
        said, results = (_text_of(since, role) for role in ("user", "tool"))
        tools_only = turn > 1 and not followed_up and any(x.role == "tool" for x in since)
        wording = results if tools_only else asked if turn > 1 else None
        since = []
        if turn >= from_turn and turn > conversation.given_turns:
            calls = "\n".join(f"{call.name}({call.arguments})" for call in message.calls)
            cut = turn in conversation.sampled and conversation.sampled[turn].cut
            answer = "" if turn in stopped else classes.get(turn, "")
            yield ReplyRow(
                *(conversation.id, turn, said, results, message.thought, message.content, calls),
                *(answer, cut, turn in stopped, wording, tools_only, mark),
            )


def replies_table(replies: list[ReplyRow]) -> pd.DataFrame:
    """The replies as a table. Tools' results count as wordings only if no user follows up.

    Otherwise they must not count as wordings: two follow-ups would pass for dozens.
    """
    table = pd.DataFrame(replies, columns=ReplyRow._fields)
    table = table.astype({"turn": int, "cut": bool, "stopped": bool, "tools_only": bool})
    if (table.wording.notna() & ~table.tools_only).any():
        table["wording"] = table.wording.mask(table.tools_only)
    return table


def _text_of(messages: list[Message], role: str) -> str:
    return "\n\n".join(message.content for message in messages if message.role == role)
