"""Claude as a judge, through the anthropic SDK."""

import os
import re
import threading
from collections.abc import Iterator
from itertools import islice
from queue import SimpleQueue
from typing import Any

import anthropic

from feelscope.engine.generation.base import Failure, Outcome, Reply
from feelscope.errors import UserError
from feelscope.experiment.judges.judge import MAX_TOKENS, Judge
from feelscope.experiment.judges.question import Question

RETRIES = 4
GIVE_UP_AFTER = 32  # failures in a row that are the service's, not one reply's
# The SDK does not validate bodies, so junk in a 200 shows as one of these when it is read.
JUNK = (ValueError, TypeError, AttributeError)

_NO_CREDIT = re.compile(r"billing_error|credit balance|(usage|spend)[ _]limit", re.IGNORECASE)


class Claude:
    def __init__(self, judge: Judge, base_url: str | None) -> None:
        self.judge = judge
        self._key = os.environ.get("ANTHROPIC_API_KEY", "").strip()
        if not self._key:
            raise UserError(
                f"Set ANTHROPIC_API_KEY to use {judge.model}. "
                "`--judge offline` needs no key, but is only an approximation."
            )
        if not re.fullmatch(r"[!-~]+", self._key):
            raise UserError("ANTHROPIC_API_KEY holds a space or a character that no key has.")
        # The SDK's own API version refuses a temperature.
        headers = None if judge.temperature is None else {"anthropic-version": "2023-06-01"}
        self.client = anthropic.Anthropic(
            api_key=self._key, base_url=base_url, default_headers=headers, max_retries=RETRIES
        )

    def body(self, question: Question) -> dict[str, Any]:
        body = {
            "model": self.judge.model,
            "max_tokens": MAX_TOKENS,
            "system": self.judge.rubric.prompt,
            "messages": [{"role": "user", "content": question.message}],
        }
        temperature = self.judge.temperature
        return body if temperature is None else body | {"temperature": temperature}

    def ask_all(
        self, questions: Iterator[Question], concurrency: int
    ) -> Iterator[tuple[Question, Outcome]]:
        """Yield outcomes as they come. Before an error is raised, those paid for are yielded."""
        ended: SimpleQueue[tuple[Question, Outcome | Exception]] = SimpleQueue()

        def work(question: Question) -> None:
            try:
                ended.put((question, self._ask(question)))
            except Exception as error:
                ended.put((question, error))

        fatal: Exception | None = None
        room, running, failures = 1, 0, 0  # The first goes alone: a wrong key costs one request.
        while True:
            for question in islice(questions, 0 if fatal else room - running):
                # Daemon threads, because an executor would hold up Ctrl-C through a long retry.
                threading.Thread(target=work, args=(question,), daemon=True).start()
                running += 1
            if not running:
                break
            question, outcome = ended.get()
            room, running = concurrency, running - 1
            if isinstance(outcome, Exception):
                fatal = fatal or outcome
                continue
            yield question, outcome
            if isinstance(outcome, Reply):
                failures = 0
            elif not outcome.context_full and (failures := failures + 1) == GIVE_UP_AFTER:
                fatal = UserError(f"{failures} requests in a row failed. {outcome.reason}")
        if fatal:
            raise fatal

    def failure(self, error: Exception) -> Failure:
        """Describe an error, or raise it if every other request would meet it too."""
        if isinstance(error, anthropic.APITimeoutError):
            return Failure("The request timed out.")
        if isinstance(error, anthropic.APIConnectionError):
            host = self.client.base_url.host
            raise UserError(f"Cannot reach {host}: {error.__cause__ or error}") from error
        if not isinstance(error, anthropic.APIStatusError):
            return Failure("The API's answer was not in its documented form.")
        status, said = error.status_code, self.scrub(error.body)
        if status == 402 or _NO_CREDIT.search(str(error.body)):
            raise UserError(f"The Anthropic account is out of credit. The API said: {said}")
        if status in (401, 403):
            raise UserError(f"The API refused the key: check ANTHROPIC_API_KEY. It said: {said}")
        if status == 404:
            raise UserError(f"The API does not serve {self.judge.model!r}. It said: {said}")
        return Failure(f"The API answered {status}: {said}", status == 413 or "too long" in said)

    def scrub(self, body: Any) -> str:
        """The message in an error's body, fit to be shown and stored: a proxy may echo the key."""
        detail = body.get("error", body) if isinstance(body, dict) else body
        message = detail.get("message", detail) if isinstance(detail, dict) else detail
        return " ".join(str(message).replace(self._key, "[key]").split())[:300]

    def _ask(self, question: Question) -> Outcome:
        body = self.body(question)
        extra = {"temperature": body.pop("temperature")} if "temperature" in body else None
        try:
            return read_message(self.client.messages.create(**body, extra_body=extra))
        except (anthropic.APIError, *JUNK) as error:
            return self.failure(error)


def read_message(message: anthropic.types.Message) -> Reply:
    """A refusal or a cut answer raises nothing in the SDK. It comes back marked as cut."""
    text = "".join(block.text for block in message.content if block.type == "text")
    if message.stop_reason == "end_turn":
        return Reply(text, cut=False)
    return Reply(f"[stop reason: {message.stop_reason}] {text}", cut=True)
