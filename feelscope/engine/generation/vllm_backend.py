"""Generation with vLLM's engine, stepped in this process."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from feelscope.engine.checkpoint import Checkpoint
from feelscope.engine.device import free_memory
from feelscope.engine.generation.local import LocalBackend
from feelscope.engine.steering import Intervention
from feelscope.errors import UserError, first_line

# vLLM reads these as it is imported. By default it logs to stdout and reports its usage.
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_NO_USAGE_STATS": "1",
}
STEERED_WORKER = "feelscope.engine.generation.vllm_worker.SteeredWorker"

log = logging.getLogger(__name__)


class VllmBackend(LocalBackend):
    """`engine_args` are passed on to vLLM's EngineArgs, and win over ours."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: str,
        *,
        interventions: Sequence[Intervention] = (),
        concurrency: int,
        engine_args: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(checkpoint, concurrency)
        self._dtype, self._engine_args = dtype, dict(engine_args or {})
        self._slots: Counter[int] = Counter()  # how many interventions each layer's hook can hold
        self.engine: Any = None
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self.steer(interventions)

    def close(self) -> None:
        if self.engine is not None:
            self.engine.engine_core.shutdown()
            self.engine = None
            free_memory()

    def _start(self, ticket: int, ids: list[int], cap: int, temperature: float, seed: int) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = SamplingParams(
            temperature=temperature,
            top_p=1.0,
            top_k=0,
            max_tokens=cap,
            seed=seed,
            stop_token_ids=sorted(self.checkpoint.stop_ids),
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self.engine.add_request(str(ticket), {"type": "token", "prompt_token_ids": ids}, sampling)

    def _step(self) -> list[tuple[int, list[int]]]:
        ended = [(out.request_id, out.outputs[0]) for out in self.engine.step() if out.finished]
        for _, output in ended:
            if output.finish_reason not in ("stop", "length"):
                raise UserError(f"vLLM ended a reply with {output.finish_reason!r}: see its log.")
        return [(int(ticket), list(output.token_ids)) for ticket, output in ended]

    def _reset(self, interventions: Sequence[Intervention]) -> None:
        slots = self._slots | Counter(x.layer for x in interventions)
        if self.engine is None or slots != self._slots:
            # A hook that is added after compilation never fires, so a new layer means a new engine.
            self.close()
            self._slots = slots
            self._launch()
        else:
            self.engine.abort_request([str(ticket) for ticket in self._open])
            # The prefix cache knows nothing of steering.
            if not self.engine.reset_prefix_cache(reset_running_requests=True):
                raise RuntimeError("vLLM could not clear its prefix cache")
        if slots:
            self.engine.collective_rpc("set_interventions", args=(list(interventions),))

    def _launch(self) -> None:
        from vllm import EngineArgs, LLMEngine

        arguments: dict[str, Any] = {
            "model": str(self.checkpoint.folder),
            "dtype": self._dtype,
            "load_format": "safetensors",
            "generation_config": "vllm",
            "skip_tokenizer_init": True,
            "language_model_only": True,
            "enable_prefix_caching": True,
            "max_model_len": -1,  # the model's context, or as much of it as the memory holds
            "disable_log_stats": True,
        } | self._engine_args
        if self._slots:
            # additional_config is part of the key of vLLM's compile cache; worker_cls is not.
            hooks = {"feelscope_slots": sorted(map(list, self._slots.items()))}
            arguments["additional_config"] = (arguments.get("additional_config") or {}) | hooks
            arguments.setdefault("worker_cls", STEERED_WORKER)
        try:
            self.engine = LLMEngine.from_engine_args(EngineArgs(**arguments))
        except (TypeError, ValueError, RuntimeError) as error:
            message = f"vLLM cannot start {self.checkpoint.name}: {first_line(error)}"
            raise UserError(message) from error
        self.context = min(self.checkpoint.context, self.engine.model_config.max_model_len)
        if self.context < self.checkpoint.context:
            log.warning("vLLM holds only %d tokens of the model's context.", self.context)
