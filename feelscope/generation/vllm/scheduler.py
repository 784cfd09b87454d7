"""vLLM's scheduler, made to release each token only with its reading.

A token is read in the step after the one that sampled it, so its output waits for that step. The
reading travels in `routed_experts`, the one array that vLLM carries to a request's result.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.request import RequestStatus

from feelscope.generation.vllm.watched import received, stop_reason_of
from feelscope.generation.watching import Gate, Limit, UnreadableToken

UNREAD = "A token has no live reading. Is the worker_cls your own?"


class HeldReply:
    """One request's newest output, which waits for its reading."""

    def __init__(self, gate: Gate, cap: int) -> None:
        self._gate, self._room = gate, cap
        self._held: EngineCoreOutput | None = None

    def release(self, new: EngineCoreOutput, reading: np.ndarray | None) -> list[EngineCoreOutput]:
        """Take a step's output and its reading of the token before, and give what may go out."""
        held, self._held = self._held, new
        released, crossing = [], None
        if held is not None:
            if reading is None:
                raise UnreadableToken(UNREAD)
            held.routed_experts = reading[None].copy()  # a view would keep the whole step's
            released, crossing = [held], self._gate.feed(held.routed_experts)
            self._room -= 1
        if not (crossing or new.finished):
            return released
        last = held or EngineCoreOutput(new.request_id, [], prefill_stats=new.prefill_stats)
        if crossing:  # A reply's end is judged by whoever has the tokenizer.
            # Not STOP, for which vLLM would leave the last token out of the text.
            last.finish_reason, last.stop_reason = FinishReason.ABORT, stop_reason_of(crossing)
        elif not self._room:
            last.finish_reason = FinishReason.LENGTH
        elif new.finish_reason == FinishReason.STOP:
            return [*released, new]  # the stop token is no part of the reply
        else:
            last.finish_reason, last.stop_reason = new.finish_reason, new.stop_reason
        return [last]


class WatchingScheduler(Scheduler):
    def __new__(cls, vllm_config: Any, **_: Any) -> Any:
        # Naming a scheduler turns off vLLM's own choice between its two.
        overlaps = vllm_config.scheduler_config.async_scheduling
        return super().__new__(AsyncWatchingScheduler if overlaps else cls)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._watch, self._key = received()
        self.replies: dict[str, HeldReply] = {}  # by request

    def add_request(self, request: Any) -> None:
        # A resumable request gets more prompt between its tokens. It has no entry, and so fails.
        if not request.resumable:
            watch, extra = self._watch, request.sampling_params.extra_args or {}
            if self._key in extra:
                watch = replace(watch, limits=tuple(Limit(*x) for x in extra[self._key]))
            self.replies[request.request_id] = HeldReply(watch.gate(), request.max_tokens)
            request.max_tokens += 1  # the step that reads the last token
        super().add_request(request)

    def finish_requests(self, request_ids: Any, finished_status: Any) -> Any:
        finished = super().finish_requests(request_ids, finished_status)
        for request in finished:
            self.replies.pop(request.request_id, None)
        return finished

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        rows = model_runner_output.aux_output_connector_output
        readings = {} if rows is None else dict(zip(model_runner_output.req_ids, rows, strict=True))
        by_client = super().update_from_output(scheduler_output, model_runner_output)
        for batch in by_client.values():
            batch.outputs = [x for new in batch.outputs for x in self._release(new, readings)]
        return by_client

    def _release(self, new: Any, readings: dict[str, np.ndarray]) -> list[EngineCoreOutput]:
        name = new.request_id
        try:
            if not new.new_token_ids:  # vLLM has ended it with an error of its own
                released = [new]
            elif name in self.replies:
                released = self.replies[name].release(new, readings.get(name))
            else:
                raise UnreadableToken("A request with streamed input cannot be watched.")
        except UnreadableToken as error:
            failed = EngineCoreOutput(name, [], finish_reason=FinishReason.ERROR)
            failed.stop_reason, failed.error = str(error), RequestError("unreadable", str(error))
            released = [failed]
        if released and released[-1].finished:
            self.replies.pop(name, None)
            self.finish_requests(name, RequestStatus.FINISHED_ABORTED)  # unless vLLM has ended it
        return released


class AsyncWatchingScheduler(WatchingScheduler, AsyncScheduler):
    pass
