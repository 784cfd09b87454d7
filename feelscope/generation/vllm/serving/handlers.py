"""vLLM's handlers of the routes that generate, each given a watched engine for every request."""

import json
from collections.abc import AsyncGenerator
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from inspect import isasyncgen
from typing import Any

from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import output_processor

from feelscope.generation.vllm.serving import marking
from feelscope.generation.vllm.serving.allowed import refused_field
from feelscope.generation.vllm.serving.choices import WatchedChoice, released
from feelscope.generation.vllm.serving.flags import FlagLog
from feelscope.generation.watching import Watch

COMPLETIONS = marking.STOPPED, marking.mark_completion, marking.marked_chunks
# By its name in the app's state: a handler's method, a stop's finish reason, and the two markers.
HANDLERS = {
    "openai_serving_chat": ("create_chat_completion", *COMPLETIONS),
    "openai_serving_completion": ("create_completion", *COMPLETIONS),
    "openai_serving_responses": (
        "create_responses",
        "length",
        marking.mark_response,
        marking.marked_events,
    ),
}


@dataclass(frozen=True)
class Rules:
    """What the operator has set for all requests."""

    watch: Watch
    stops: bool
    stop_ids: frozenset[int]
    flags: FlagLog
    adapter: Any  # a LoRARequest, or None


class ReadingState(output_processor.RequestState):
    """Gives every output the reply's readings so far. vLLM would give them only with the last."""

    def _new_completion_output(self, *args: Any) -> Any:
        output = super()._new_completion_output(*args)
        output.routed_experts = self.routed_experts_chunks
        return output


@dataclass
class WatchedEngine:
    """Stands in for the engine while one request is handled."""

    engine: Any
    rules: Rules
    body: dict[str, Any]
    offers_tools: bool
    stop_as: str
    choices: list[WatchedChoice] = field(default_factory=list)  # in the order of their indices

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def generate(
        self, prompt: Any, sampling: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[Any, None]:
        watch, stops, stop_ids = self.rules.watch, self.rules.stops, self.rules.stop_ids
        if sampling.prompt_logprobs is not None:
            raise _refusal("echo")  # which asks for them too
        trim = self.rules.flags.chat.trim
        choices = [WatchedChoice(watch, stops, stop_ids, trim) for _ in range(sampling.n)]
        self.choices += choices
        # A call is held back with all of its reply. Only a parser knows where it begins, and the
        # logprobs, the token ids or an unparsed rest would spell it out anyway.
        whole = stops and bool(watch.limits) and (self.offers_tools or watch.decides_at_the_end)
        # Every reply is taken token by token, so that one whose client times out is still flagged.
        streamed = sampling.output_kind == RequestOutputKind.DELTA
        sampling.output_kind, options["lora_request"] = RequestOutputKind.DELTA, self.rules.adapter
        results = self.engine.generate(prompt, sampling, request_id, **options)
        flag = partial(self.rules.flags.add, self.body, request_id)
        passing = released(results, choices, whole=whole, stop_as=self.stop_as, flag=flag)
        return passing if streamed else _joined(passing)


async def _joined(deltas: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    first, *others = [delta async for delta in deltas]
    for delta in others:
        first.add(delta, aggregate=True)
    first.outputs.sort(key=lambda output: output.index)
    yield first


def watch_handlers(state: Any, rules: Rules) -> None:
    output_processor.RequestState = ReadingState
    for name, how in HANDLERS.items():
        handler = getattr(state, name)
        setattr(handler, how[0], partial(_handle, copy(handler), rules, how))


async def _handle(shared: Any, rules: Rules, how: Any, request: Any, raw_request: Any) -> Any:
    method, stop_as, mark, marked = how
    if name := refused_field(request, rules.stop_ids):
        raise _refusal(name)
    if not request.ignore_eos:
        request.stop_token_ids = sorted(rules.stop_ids)
    sent = json.loads(await raw_request.body())  # afresh, since vLLM changes its own copy
    body = {name: x for name, x in sent.items() if name in type(request).model_fields}
    tools = bool(getattr(request, "tools", None))  # with those that came among the input's items
    handler = copy(shared)
    engine = handler.engine_client = WatchedEngine(
        shared.engine_client, rules, body, tools, stop_as
    )
    answer = await getattr(handler, method)(request, raw_request)
    if isasyncgen(answer):
        return marked(answer, engine.choices)
    if not isinstance(answer, ErrorResponse):
        mark(answer, engine.choices)
    return answer


def _refusal(name: str) -> Exception:
    return VLLMValidationError(f"A watched server does not take this `{name}`.", parameter=name)
