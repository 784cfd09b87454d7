"""Claude, through the anthropic SDK."""

import os
import re
import threading
from collections.abc import Iterable, Iterator
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

import anthropic

from feelscope.engine.generation.base import Failure, Outcome, Reply, Request
from feelscope.engine.generation.hosted import GIVE_UP_AFTER, RETRIES, check_url, error_message
from feelscope.errors import UserError
from feelscope.experiment.judges.judge import takes_temperature

T = TypeVar("T")

# The SDK does not validate bodies, so junk in a 200 shows as one of these when it is read.
JUNK = (ValueError, TypeError, AttributeError)

_NOT_UNDERSTOOD = Failure("The API's answer was not in its documented form.")
_NO_CREDIT = re.compile(r"billing_error|credit balance|(usage|spend)[ _]limit", re.IGNORECASE)


class Claude:
    def __init__(self, model: str, *, base_url: str | None = None, concurrency: int = 8) -> None:
        self.model, self._concurrency = model, concurrency
        self._key = os.environ.get("ANTHROPIC_API_KEY", "").strip()
        if not self._key:
            raise UserError(f"Set ANTHROPIC_API_KEY to use {model}.")
        if not re.fullmatch(r"[!-~]+", self._key):
            raise UserError("ANTHROPIC_API_KEY holds a space or a character that no key has.")
        base_url = base_url or os.environ.get("ANTHROPIC_BASE_URL") or None
        if base_url:
            check_url(base_url, "http://localhost:8000")
        # The SDK's own API version refuses a temperature.
        headers = {"anthropic-version": "2023-06-01"} if takes_temperature(model) else None
        self.client = anthropic.Anthropic(
            api_key=self._key, base_url=base_url, default_headers=headers, max_retries=RETRIES
        )

    def body(self, request: Request) -> dict[str, Any]:
        messages = [dict(message) for message in request.messages]
        body = {"model": self.model, "max_tokens": request.sampling.max_new_tokens}
        if messages[0]["role"] == "system":
            body["system"] = messages.pop(0)["content"]
        if takes_temperature(self.model):
            body["temperature"] = request.sampling.temperature
        return body | {"messages": messages}

    def generate(self, requests: Iterable[tuple[T, Request]]) -> Iterator[tuple[T, Outcome]]:
        """Answer (label, request) pairs as they end. Those under way precede any error."""
        unsent = iter(requests)
        ended: SimpleQueue[tuple[T, Outcome | Exception]] = SimpleQueue()

        def work(label: T, request: Request) -> None:
            try:
                ended.put((label, self._ask(request)))
            except Exception as error:
                ended.put((label, error))

        fatal: Exception | None = None
        room, running, failures = 1, 0, 0  # The first goes alone: a wrong key costs one request.
        while True:
            for pair in islice(unsent, 0 if fatal else room - running):
                # Daemon threads, because an executor would hold up Ctrl-C through a long retry.
                threading.Thread(target=work, args=pair, daemon=True).start()
                running += 1
            if not running:
                break
            label, outcome = ended.get()
            room, running = self._concurrency, running - 1
            if isinstance(outcome, Exception):
                fatal = fatal or outcome
                continue
            yield label, outcome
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
            return _NOT_UNDERSTOOD
        status, said = error.status_code, self.scrub(error.body)
        if status == 402 or _NO_CREDIT.search(str(error.body)):
            raise UserError(f"The Anthropic account is out of credit. The API said: {said}")
        if status in (401, 403):
            raise UserError(f"The API refused the key: check ANTHROPIC_API_KEY. It said: {said}")
        if status == 404:
            path = error.request.url.path  # A base URL that ends in /v1 shows here.
            raise UserError(f"The API does not serve {self.model!r} at {path}. It said: {said}")
        return Failure(f"The API answered {status}: {said}", status == 413 or "too long" in said)

    def scrub(self, body: Any) -> str:
        return error_message(body, self._key)

    def _ask(self, request: Request) -> Outcome:
        body = self.body(request)
        extra = {"temperature": body.pop("temperature")} if "temperature" in body else None
        try:
            return read_message(self.client.messages.create(**body, extra_body=extra))
        except (anthropic.APIError, *JUNK) as error:
            return self.failure(error)


def read_message(message: anthropic.types.Message) -> Outcome:
    """A refusal or a cut answer raises nothing in the SDK. It comes back marked as cut."""
    try:
        text = "".join(block.text for block in message.content if block.type == "text")
    except JUNK:
        return _NOT_UNDERSTOOD
    if message.stop_reason == "end_turn":
        return Reply(text, cut=False)
    return Reply(f"[stop reason: {message.stop_reason}] {text}", cut=True)
