"""Generation by a server that speaks OpenAI's chat API: OpenRouter, `vllm serve` and the like."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import openai

from feelscope.engine.generation.base import Backend, Failure, Outcome, Reply, Request
from feelscope.engine.generation.hosted import GIVE_UP_AFTER, RETRIES, check_url, error_message
from feelscope.errors import UserError

if TYPE_CHECKING:
    from feelscope.engine.steering import Intervention

OPENROUTER = "https://openrouter.ai/api/v1"
RETRY_PAUSE = 0.5  # seconds, doubled each time; only for failures that the SDK cannot see
TIMEOUT = 1800  # seconds: 8,192 tokens from a slow provider outlast the SDK's ten minutes
CONTEXT_ERROR = re.compile(r"context[ _](length|window|size)|max_model_len", re.IGNORECASE)


def server_url(base_url: str | None) -> str:
    """The server that is meant: the given one, else $OPENAI_BASE_URL, else OpenRouter."""
    url = (base_url or os.environ.get("OPENAI_BASE_URL") or OPENROUTER).rstrip("/")
    check_url(url, "http://localhost:8000/v1")
    return url


class ServerError(Exception):
    """An error that the server reported, by HTTP status or inside the body of a 200."""

    def __init__(self, status: Any, detail: Any, *, in_body: bool) -> None:
        self.status, self.detail, self.in_body = str(status), detail, in_body
        self.out_of_credit = self.status == "402" or "insufficient_quota" in str(detail)
        self.over_context = self.status == "400" and bool(CONTEXT_ERROR.search(str(detail)))


class OpenAIBackend(Backend):
    """At most `concurrency` requests at a time. `provider` pins one of OpenRouter's providers."""

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        provider: str | None = None,
        concurrency: int = 16,
    ) -> None:
        self.model, self.provider, self.capacity = model, provider, concurrency
        self.url = server_url(base_url)
        self._host = urlsplit(self.url).hostname
        self._key_name = self._choose_key()
        self._key = os.environ.get(self._key_name, "").strip()
        if not self._key and self._host in ("openrouter.ai", "api.openai.com"):
            raise UserError(f"Set {self._key_name} to use {self.url}.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{self._key_name} holds a character that no key has. Copy it again.")
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            max_retries=RETRIES,
            timeout=openai.Timeout(TIMEOUT, connect=10),
        )
        self._ended: SimpleQueue[tuple[int, Outcome | Exception]] = SimpleQueue()
        self._closed = threading.Event()
        self._failures = 0
        self._has_reasoning_switch = self._host == "openrouter.ai"

    def submit(self, ticket: int, request: Request) -> None:
        if request.prefill:
            raise UserError("The openai back end cannot prefill a reply: use vllm or transformers.")
        # Daemon threads, because an executor would hold up Ctrl-C until every reply has come.
        threading.Thread(target=self._work, args=(ticket, request), daemon=True).start()

    def collect(self) -> list[tuple[int, Outcome]]:
        ticket, outcome = self._ended.get()
        if isinstance(outcome, Exception):
            raise outcome
        if isinstance(outcome, Reply) or outcome.context_full:
            self._failures = 0
        else:
            self._failures += 1
            if self._failures >= GIVE_UP_AFTER:
                raise UserError(f"{GIVE_UP_AFTER} requests in a row failed: {outcome.reason}")
        return [(ticket, outcome)]

    def steer(self, interventions: Sequence[Intervention]) -> None:
        if interventions:
            raise UserError("The openai back end cannot steer: use vllm or transformers.")

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def _choose_key(self) -> str:
        """OpenRouter's key goes only to OpenRouter, or to a proxy on this machine."""
        local = self._host in ("localhost", "127.0.0.1", "::1")
        if self._host == "openrouter.ai" or (local and not os.environ.get("OPENAI_API_KEY")):
            return "OPENROUTER_API_KEY"
        return "OPENAI_API_KEY"

    def _work(self, ticket: int, request: Request) -> None:
        try:
            self._ended.put((ticket, self._answer(request)))
        except Exception as error:  # raised again by collect
            self._ended.put((ticket, error))

    def _answer(self, request: Request) -> Outcome:
        body = self._body(request)
        attempt = 0
        while True:
            try:
                return self._post(body)
            except openai.APITimeoutError:
                return Failure(f"{self.url} timed out.")
            except openai.APIConnectionError as error:
                raise UserError(f"Cannot reach {self.url}: {error.__cause__ or error}") from error
            except ServerError as error:
                if error.status == "404" and body.pop("reasoning", None):
                    # With require_parameters, a model that never thinks has no matching endpoint.
                    self._has_reasoning_switch = False
                    continue
                if error.over_context and body.pop("max_tokens", None):
                    continue  # the context leaves less than the cap, and the server knows how much
                failure = self._failure(error)
                spent = error.over_context or not error.in_body or attempt == RETRIES
                if spent or self._closed.wait(RETRY_PAUSE * 2**attempt):
                    return failure
                attempt += 1

    def _failure(self, error: ServerError) -> Failure:
        """Describe the error, or raise it if every other request would meet it too."""
        said = error_message(error.detail, self._key)
        if error.status == "401":
            raise UserError(f"{self.url} refused the key: check {self._key_name}. It said: {said}")
        if error.out_of_credit:
            raise UserError(f"The account at {self.url} is out of credit. It said: {said}")
        if error.status == "404":
            raise UserError(f"{self.url} does not serve {self.model!r} as asked. It said: {said}")
        return Failure(f"{self.url} answered {error.status}: {said}", error.over_context)

    def _body(self, request: Request) -> dict[str, Any]:
        """State all of the sampling: servers fill what is left out from the model's defaults."""
        body: dict[str, Any] = {
            "model": self.model,
            "messages": [dict(message) for message in request.messages],
            "temperature": request.sampling.temperature,
            "top_p": 1.0,
            "max_tokens": request.sampling.max_new_tokens,
            "seed": request.seed,
        }
        if self._host == "api.openai.com":  # it refuses the fields that other servers ignore
            return body
        body |= {"top_k": 0, "provider": {"require_parameters": True}}
        if self.provider:
            body["provider"] |= {"only": [self.provider], "allow_fallbacks": False}
        if self._has_reasoning_switch:
            body["reasoning"] = {"enabled": False}
        if self._host != "openrouter.ai":
            body |= {"min_p": 0.0, "repetition_penalty": 1.0}
            body["chat_template_kwargs"] = {"enable_thinking": False}
        return body

    def _post(self, body: dict[str, Any]) -> Reply:
        try:
            return _read_reply(self._client.post("/chat/completions", body=body, cast_to=object))
        except openai.APIStatusError as error:
            raise ServerError(error.status_code, error.body, in_body=False) from error
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise ServerError(200, "the body is not a chat completion", in_body=True) from error


def _read_reply(body: Any) -> Reply:
    """A 200 can carry a failure in three places, with or without partial text."""
    if error := body.get("error") or body["choices"][0].get("error"):
        status = error.get("code", 200) if isinstance(error, dict) else 200
        raise ServerError(status, error, in_body=True)
    choice = body["choices"][0]
    text, finish = choice["message"].get("content") or "", choice.get("finish_reason")
    if finish in ("error", "content_filter"):
        raise ServerError(200, f"the reply ended with {finish}", in_body=True)
    if not text.strip():
        raise ServerError(200, choice["message"].get("refusal") or "an empty reply", in_body=True)
    # Half of an emoji, cut off by the cap, cannot be written as UTF-8.
    text = text.encode(errors="replace").decode()
    provider = body["provider"] if isinstance(body.get("provider"), str) else None
    return Reply(text, cut=finish == "length", provider=provider)
