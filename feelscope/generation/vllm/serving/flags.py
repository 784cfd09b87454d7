"""The log of replies that crossed a limit. It is a run, so it says who wrote them, and how."""

import json
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from feelscope.credentials import STAND_IN, replace_secrets
from feelscope.engine.steering import Intervention, save_interventions
from feelscope.errors import UserError
from feelscope.files import Journal, digest, exclusive, whole_lines
from feelscope.generation.base import Reply
from feelscope.generation.replies import add_reply
from feelscope.generation.vllm.serving.choices import WatchedChoice
from feelscope.models.chat import Chat
from feelscope.models.markers import open_thought
from feelscope.settings import differences
from feelscope.store.run import FORMAT, Run
from feelscope.transcripts.conversations import SAMPLED_FOR, STEERED_BY, text_hash
from feelscope.transcripts.formats.values import as_messages
from feelscope.transcripts.parsing import parse_conversation
from feelscope.transcripts.records import LeftOut, shaped_as

PRIVATE = 0o600

log = logging.getLogger(__name__)


class FlagRun:
    """The folder of the flags. Servers of the same model and steering may share it."""

    def __init__(
        self, folder: Path, model: str, revision: str, interventions: Sequence[Intervention]
    ) -> None:
        self.folder, self._interventions = folder, interventions
        steering = [x.describe() for x in interventions]
        self._mark = {STEERED_BY: digest(steering)} if steering else {}
        self._settings: dict[str, Any] = {"backend": "imported", "protocol": "flagged"}
        self._settings |= {"model": model, "revision": revision, "steering": steering}

    def append(self, *records: dict[str, Any]) -> None:
        """Add these records, if any. The run is made if it is missing, as after being moved."""
        run = Run(self.folder)
        path = run.conversations_path
        if self.folder.is_file():
            raise UserError(f"{self.folder} is a file, but --flags must be a folder.")
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # Readings of it spell its text too.
        with exclusive(path, wait=True):
            self._claim(run)
            path.touch(PRIVATE)
            path.chmod(PRIVATE)
            _end_last_record(path)
            Journal(path).append(*(record | self._mark for record in records))

    def _claim(self, run: Run) -> None:
        if not (run.settings_path.exists() or run.conversations_path.exists()):
            run.write_settings({"format": FORMAT} | self._settings)
        stored = run.settings if run.settings_path.exists() else {}
        if changed := differences(stored, self._settings):
            raise UserError(
                f"{self.folder} holds other work than this server's flags: {changed[0]}. "
                "Give --flags another folder."
            )
        if self._interventions and not run.steering_path.exists():
            save_interventions(self._interventions, run.steering_path)


def _end_last_record(path: Path) -> None:
    """An editor may have dropped the last newline, and a Journal would take that line for torn."""
    with path.open("ab+") as file, suppress(ValueError):
        file.seek(whole_lines(file.fileno()))
        json.loads(file.read())
        file.write(b"\n")


@dataclass(frozen=True)
class FlagLog:
    run: FlagRun
    chat: Chat
    keys: Collection[str] = ()  # of the API

    def add(self, body: dict[str, Any], request_id: str, choice: WatchedChoice) -> None:
        """Log one reply to the request `body`. A failure here must not undo the stop."""
        assert choice.crossing
        flag = {"id": request_id, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        flag |= choice.crossing._asdict()
        record = self._without_keys(self._record(body, choice) | {"flag": flag})
        try:
            self.run.append(record)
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
        return record

    def _without_keys(self, record: dict[str, Any]) -> dict[str, Any]:
        """A conversation may quote the server's key, and then its token ids spell it too."""
        text = json.dumps(record)
        hidden = replace_secrets(text, [key for key in self.keys if len(key) >= STAND_IN])
        if hidden != text:
            record = json.loads(hidden)
            del record["sampled"][0]["prompt_ids"], record["sampled"][0]["reply_ids"]
        return record
