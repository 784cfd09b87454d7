"""Starting points from the user's files: opening prompts, and conversations to continue."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from feelscope.errors import UserError
from feelscope.store.run import Run, is_run
from feelscope.transcripts.messages import Message
from feelscope.transcripts.parsing import (
    MESSAGE_KEYS,
    parse_conversation,
    read_conversations,
    warn_of_left_out,
)
from feelscope.transcripts.records import LeftOut, Record, read_lines, read_records, text_of
from feelscope.transcripts.sources import read_file

PROMPT_KEYS = ("prompt", "text", "question")


class Beginning(NamedTuple):
    """The first messages of another conversation, with its id and the tools that it offers."""

    id: str
    messages: list[Message]
    tools: Sequence[Record] = ()
    opening: str = ""  # the first words of the reply that comes next

    def identity(self) -> list[object]:
        said = [message.identity() for message in self.messages]
        return [self.id, said, *self.tools, *filter(None, [self.opening])]


def read_prompts(path: Path) -> tuple[str, ...]:
    """The lines of a .txt file, or one prompt from each record of any other."""
    if path.suffix.lower() == ".txt":
        texts = list(read_lines(path))
    elif path.suffix.lower() in (".eval", ".parquet", ".traj"):
        texts = [_prompt(record, place) for place, record in read_file(path, LeftOut())]
    else:
        texts = [_prompt(record, place) for place, record in read_records(path)]
    if not (prompts := tuple(filter(None, map(str.strip, texts)))):
        raise UserError(f"{path} holds no prompts.")
    return prompts


def _prompt(record: Record, place: str) -> str:
    if key := next((key for key in PROMPT_KEYS if record.get(key) is not None), None):
        text = text_of(record[key], f'"{key}"', place)
    elif any(key in record for key in MESSAGE_KEYS):
        messages = parse_conversation(record, 1, place).messages
        text = next(content for role, content in messages if role == "user")
    else:
        raise UserError(f'{place}: expected a "prompt", "text", "question" or "messages".')
    if not text.strip():
        raise UserError(f"{place}: the prompt is blank.")
    return text


def read_beginnings(source: Path, turn: int) -> tuple[Beginning, ...]:
    """What comes before reply number `turn`, in each conversation of a run or file that has it."""
    beginnings, short, left_out = [], 0, LeftOut()
    stored = Run(source).conversations(migrated=True) if is_run(source) else None
    for whole in stored or read_conversations(source, left_out=left_out):
        if whole.is_document:
            raise UserError(
                f"{source}: {whole.id!r} is a plain text, and --continue-from needs conversations. "
                "To open each rollout with a text of yours, use --prompts."
            )
        replies = [n for n, (role, _) in enumerate(whole.messages) if role == "assistant"]
        if min(len(replies), min(whole.stopped, default=turn) - 1) < turn - 1:
            short += 1
        else:
            end = replies[turn - 1] if len(replies) >= turn else None
            beginnings.append(Beginning(whole.id, whole.messages[:end], whole.tools))
    warn_of_left_out(left_out, source)
    if not beginnings:
        raise UserError(f"No conversation in {source} has the {turn - 1} replies to continue from.")
    if short:
        message = "%d conversations in %s have fewer than %d finished replies, and are left out."
        logging.getLogger(__name__).warning(message, short, source, turn - 1)
    return tuple(beginnings)
