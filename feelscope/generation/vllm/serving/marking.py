"""Adding readings and crossings to what vLLM's handlers give, streamed or whole."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from feelscope.generation.vllm.serving.choices import WatchedChoice

STOPPED = "content_filter"


def mark_completion(completion: Any, choices: list[WatchedChoice]) -> None:
    """Mark a chat completion, or a plain one."""
    for part in completion.choices:
        choice = choices[part.index]
        _set(part, {"readings": choice.readings(), **choice.verdict()})


async def marked_chunks(
    frames: AsyncGenerator[str, None], choices: list[WatchedChoice]
) -> AsyncGenerator[str, None]:
    """A chunk has the readings of the tokens since its choice's last chunk."""
    async with aclosing(frames):
        async for frame in frames:
            if not frame.startswith("data: {"):
                yield frame
                continue
            chunk = json.loads(frame.removeprefix("data: "))
            for part in chunk.get("choices", ()):
                choice, last = choices[part["index"]], part.get("finish_reason")
                greeting = "role" in part.get("delta", ()) and not last  # ahead of the first token
                part["readings"] = choice.readings(waiting=greeting)
                part |= choice.verdict() if last else {}
            yield f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"


def mark_response(response: Any, choices: list[WatchedChoice]) -> None:
    """Mark a response of the Responses API, to which vLLM was told that it reached its cap."""
    (choice,) = choices
    _set(response, {"readings": choice.readings(), **choice.verdict()})
    if choice.stopped:
        response.incomplete_details.reason = STOPPED


async def marked_events(
    events: AsyncGenerator[Any, None], choices: list[WatchedChoice]
) -> AsyncGenerator[Any, None]:
    """A delta has the readings since the last one, and the closing response has any others."""
    async with aclosing(events):
        async for event in events:
            if event.type.endswith(".delta"):
                event.readings = choices[0].readings()
            elif event.type in ("response.completed", "response.incomplete"):
                mark_response(event.response, choices)
            yield event


def _set(model: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(model, name, value)
