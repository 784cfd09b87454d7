"""vLLM's engine, as it runs in its own process. Only that process imports vllm."""

import os
import pickle
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from feelscope.files import socket_folder
from feelscope.generation.vllm.check import LiveCheck
from feelscope.generation.vllm.process import Continuation, Finished
from feelscope.generation.vllm.watched import crossing_in, handed_over
from feelscope.generation.watching import Watch

# vLLM reads these as it is imported. By default it starts yet another process, reports usage,
# and samples from logits that are NaN.
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_RAISE_ON_LOGIT_NANS": "1",
}
ADAPTER_ID = 1
SOCKET_NAME = 37  # characters that vLLM adds to the folder of its sockets


class VllmEngine:
    def __init__(
        self,
        arguments: dict[str, Any],
        stop_ids: Collection[int],
        steered: bool,
        adapter: str | None = None,
        watch: Watch | None = None,
        check: LiveCheck | None = None,
    ) -> None:
        self._stop_ids, self._steered, self._watch = sorted(stop_ids), steered, watch
        self._steps = 0
        with handed_over(watch) if watch else nullcontext("") as key:
            self.engine, self._key = _launch(arguments), key
        self.context: int = self.engine.model_config.max_model_len
        self._lora = _load_adapter(self.engine, adapter) if adapter else None
        if check:
            self.run_check(check)

    def run_check(self, check: LiveCheck) -> None:
        requests, ended = check.requests(self._key), dict[int, Any]()
        for number, (ids, sampling) in enumerate(requests):
            self._add(number, ids, sampling)
        while len(ended) < len(requests):
            ended |= {int(x.request_id): x.outputs[0] for x in self.engine.step() if x.finished}
        check.verify([ended[number] for number in sorted(ended)], self.engine.vllm_config)

    def start(self, request: Continuation) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = SamplingParams(
            temperature=request.temperature,
            top_p=1.0,
            top_k=0,
            max_tokens=request.cap,
            seed=request.seed,
            stop_token_ids=self._stop_ids,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            extra_args={self._key: request.limits} if self._watch else None,
        )
        self._add(request.ticket, request.ids, sampling)

    def step(self) -> list[Finished]:
        self._steps += 1
        return [self._finished(output) for output in self.engine.step() if output.finished]

    def reset(self, interventions: Sequence[Any]) -> None:
        self.engine.abort_request(list(self.engine.output_processor.external_req_ids))
        # The prefix cache knows nothing of steering.
        if not self.engine.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("it could not clear its prefix cache")
        if self._steered:
            self.engine.collective_rpc("set_interventions", args=(pickle.dumps(interventions),))

    def close(self) -> None:
        self.engine.engine_core.shutdown()

    def _add(self, ticket: int, ids: list[int], sampling: Any) -> None:
        prompt = {"type": "token", "prompt_token_ids": ids}
        # The longest prompt goes first. If more conversations are open than the cache holds, a
        # next turn would otherwise wait behind all the others, and find its history evicted.
        options = {"lora_request": self._lora, "priority": -len(ids)}
        self.engine.add_request(str(ticket), prompt, sampling, **options)

    def _finished(self, output: Any) -> Finished:
        (reply,) = output.outputs
        if reply.finish_reason not in ("stop", "length") and not crossing_in(reply):
            ending = f"it ended a reply with {reply.finish_reason!r}"
            raise RuntimeError(reply.stop_reason or ending)
        cached, readings = output.num_cached_tokens or 0, None
        if self._watch and (readings := reply.routed_experts) is None:  # it stopped at once
            shape = 0, len(self._watch.layers), len(self._watch.directions.names)
            readings = np.empty(shape, np.float32)
        ids = list(reply.token_ids)
        return Finished(int(output.request_id), ids, cached, self._steps, readings)


def _load_adapter(engine: Any, folder: str) -> Any:
    """Load the adapter now, so that one that does not fit fails before any reply is begun."""
    engine.add_lora(request := adapter_request(folder))
    require_all_used(engine.collective_rpc(unused_modules))
    return request


def adapter_request(folder: str) -> Any:
    from vllm.lora.request import LoRARequest

    return LoRARequest("adapter", ADAPTER_ID, folder)


def require_all_used(unused_by_worker: list[list[str]]) -> None:
    # Each worker of a pipeline has only some of the layers.
    if unused := set.intersection(*map(set, unused_by_worker)):
        raise ValueError(
            f"it would leave out the adapter's {min(unused)}. "
            "Use --backend transformers, or merge the adapter with peft"
        )


def unused_modules(worker: Any) -> list[str]:
    """The adapter's modules that vLLM's model has no place for, and would silently ignore."""
    manager = worker.model_runner.lora_manager._adapter_manager
    adapter = manager.get_adapter(ADAPTER_ID)
    used = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
    return [name for name, weights in adapter.loras.items() if id(weights) not in used]


def set_environment(defaults: dict[str, str]) -> None:
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_RPC_BASE_PATH"] = socket_folder("VLLM_RPC_BASE_PATH", SOCKET_NAME)


def _launch(arguments: dict[str, Any]) -> Any:
    set_environment(ENVIRONMENT)
    from pydantic import ValidationError
    from vllm import EngineArgs, LLMEngine
    from vllm.usage.usage_lib import UsageContext

    try:
        # Told that this is offline work, vLLM sizes its steps by the GPU's memory.
        return LLMEngine.from_engine_args(EngineArgs(**arguments), UsageContext.LLM_CLASS)
    except ValidationError as error:  # its own text starts with a count, and ends in a link
        causes = (" ".join([*map(str, found["loc"]), found["msg"]]) for found in error.errors())
        raise ValueError("; ".join(causes)) from None  # it quotes pieces of the arguments
