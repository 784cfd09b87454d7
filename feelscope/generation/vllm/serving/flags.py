"""The log of replies that crossed a limit, as conversations that `feelscope import` reads."""

import json
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from feelscope.credentials import STAND_IN, replace_secrets
from feelscope.errors import UserError
from feelscope.files import json_line
from feelscope.generation.base import Reply
from feelscope.generation.replies import add_reply
from feelscope.generation.vllm.serving.choices import WatchedChoice
from feelscope.models.chat import Chat
from feelscope.models.markers import open_thought
from feelscope.transcripts.conversations import SAMPLED_FOR, STEERED_BY, text_hash
from feelscope.transcripts.formats.values import as_messages
from feelscope.transcripts.parsing import parse_conversation
from feelscope.transcripts.records import LeftOut, shaped_as

OPENING = b'{"id":"flag-'
PRIVATE = 0o600

log = logging.getLogger(__name__)


def claim(path: Path) -> None:
    """Make sure that the file is there, is private, and holds nothing but flags."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch(PRIVATE)
    if not (path.is_file() and _holds_flags(path)):
        raise UserError(f"{path} is not a log of flags. Give --flags another file.")
    path.chmod(PRIVATE)


def _holds_flags(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(OPENING)) in (b"", OPENING)


def _append(path: Path, line: bytes) -> None:
    with path.open("ab+") as file:
        # An editor may have dropped the last newline. A Journal would cut that line off.
        last = os.pread(file.fileno(), 1, max(0, file.tell() - 1))
        file.write(line if last in (b"", b"\n") else b"\n" + line)


@dataclass(frozen=True)
class FlagLog:
    path: Path
    chat: Chat
    steered_by: str = ""
    keys: Collection[str] = ()  # of the API

    def add(self, body: dict[str, Any], request_id: str, choice: WatchedChoice) -> None:
        """Log one reply to the request `body`. A failure here must not undo the stop."""
        assert choice.crossing
        flag = {"id": request_id, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        flag |= choice.crossing._asdict()
        record = self._without_keys(self._record(body, choice) | {"flag": flag})
        try:
            claim(self.path)  # It may have been moved away.
            _append(self.path, json_line(record))
        except (OSError, UserError) as error:
            log.error("The flag %s could not be logged: %s", flag, error)

    def _record(self, body: dict[str, Any], choice: WatchedChoice) -> dict[str, Any]:
        prompt = self.chat.tokenizer.decode(choice.prompt_ids)
        reply = Reply(
            self.chat.decode(choice.ids),
            choice.cut and not choice.stopped,
            choice.prompt_ids,
            choice.ids,
            opened=open_thought(prompt) is not None,
            stopped=choice.crossing if choice.stopped else None,
        )
        messages = body.get("messages") or body.get("input")
        asked = {"system": body.get("instructions"), "tools": body.get("tools")}
        # One line that cannot be read would keep the whole file from being imported.
        with suppress(UserError), shaped_as("a conversation", "A request"):
            if isinstance(messages, list):  # perhaps of the Responses API's items
                messages = as_messages(messages, "user", LeftOut())
            return self._conversation(asked, messages, reply)
        return self._conversation({}, prompt, reply)

    def _conversation(self, asked: dict[str, Any], messages: Any, reply: Reply) -> dict[str, Any]:
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        given = {key: x for key, x in asked.items() if x} | {"messages": listed}
        chat = parse_conversation(given, 1, "A request")
        earlier = sum(x.role == "assistant" for x in chat.messages)  # which the client wrote
        chat = replace(chat, id=f"flag-{uuid4().hex}", model=self.chat.name, given_turns=earlier)
        add_reply(chat, reply, self.chat.name)
        record = chat.to_record() | {SAMPLED_FOR: text_hash(chat.messages)}
        parse_conversation(record, 1, "A flag")
        return record | ({STEERED_BY: self.steered_by} if self.steered_by else {})

    def _without_keys(self, record: dict[str, Any]) -> dict[str, Any]:
        """A conversation may quote the server's key, and then its token ids spell it too."""
        text = json.dumps(record)
        hidden = replace_secrets(text, [key for key in self.keys if len(key) >= STAND_IN])
        if hidden != text:
            record = json.loads(hidden)
            del record["sampled"][0]["prompt_ids"], record["sampled"][0]["reply_ids"]
        return record
