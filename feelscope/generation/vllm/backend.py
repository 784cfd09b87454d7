"""Generation with vLLM, whose engine runs in a process of its own."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from feelscope.credentials import secrets_in
from feelscope.engine.steering import Intervention
from feelscope.errors import UserError
from feelscope.generation.token_backend import LocalBackend, SampledReply
from feelscope.generation.vllm import watched
from feelscope.generation.vllm.check import expected_readings
from feelscope.generation.vllm.engine import VllmEngine
from feelscope.generation.vllm.process import Continuation, Engine, EngineProcess
from feelscope.generation.watching import Watch
from feelscope.models.adapter import Adapter
from feelscope.models.checkpoint import Checkpoint

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM makes room for

log = logging.getLogger(__name__)


class VllmBackend(LocalBackend):
    """Generates with vLLM. `engine_args` are passed on to its EngineArgs, and win over ours."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: str,
        *,
        interventions: Sequence[Intervention] = (),
        concurrency: int,
        engine_args: Mapping[str, Any] | None = None,
        watch: Watch | None = None,
    ) -> None:
        super().__init__(checkpoint, concurrency, watch)
        checkpoint.weight_files()  # which downloads them
        self._dtype, self._engine_args = dtype, dict(engine_args or {})
        self._slots: Counter[int] = Counter()  # how many interventions each layer's hook can hold
        self._read: tuple[str, list[int]] | None = None  # the watched directions' hash, and layers
        self.engine: Engine | None = None
        self._files = ExitStack()  # that the engine reads
        self.cached_tokens = 0  # of all prompts so far
        try:
            self.steer(interventions)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self.engine is not None:
            self.engine.close()
            self.engine = None
        self._files.close()

    def _start(self, ticket: int, ids: list[int], cap: int, temperature: float, seed: int) -> None:
        assert self.engine
        limits = self.watching.limits if self.watching else ()
        self.engine.start(Continuation(ticket, ids, cap, temperature, seed, limits))

    def _step(self) -> list[SampledReply]:
        assert self.engine
        finished = self.engine.step()
        for reply in finished:
            self.steps, self.cached_tokens = reply.step, self.cached_tokens + reply.cached
        return [SampledReply(reply.ticket, reply.ids, reply.readings) for reply in finished]

    def _reset(self, interventions: Sequence[Intervention]) -> None:
        require_steerable(self.checkpoint, interventions)
        slots = self._slots | Counter(x.layer for x in interventions)
        read = (self.watching.directions.hash, self.watching.layers) if self.watching else None
        if self.engine is None or (slots, read) != (self._slots, self._read):
            # A hook that is added after compilation never fires, so a new layer means a new engine.
            self.close()
            self._slots, self._read = slots, read
            self.engine = self._launch()
        self.engine.reset(interventions)

    def _launch(self) -> Engine:
        arguments, adapter, check = self._arguments(), self._adapter_folder(), None
        if self.watching and watched.is_checked():
            check = expected_readings(self.checkpoint, self._dtype, self.watching)
        stop_ids, steered = self.checkpoint.stop_ids, bool(self._slots)
        make = partial(VllmEngine, arguments, stop_ids, steered, adapter, self.watching, check)
        engine = EngineProcess(make, f"vLLM with {self.checkpoint.name}", secrets_in(arguments))
        self.context = min(self.checkpoint.context, engine.context)
        if self.context < self.checkpoint.context:
            log.warning("vLLM holds only %d tokens of the model's context.", self.context)
        return engine

    def _adapter_folder(self) -> str | None:
        if self.checkpoint.adapter is None:
            return None
        # peft takes seconds to import.
        from feelscope.generation.vllm.adapter import write_for_vllm

        folder = self._files.enter_context(TemporaryDirectory(prefix="feelscope-"))
        write_for_vllm(self.checkpoint, Path(folder))
        return folder

    def _arguments(self) -> dict[str, Any]:
        offline = {
            "generation_config": "vllm",
            "skip_tokenizer_init": True,
            "scheduling_policy": "priority",
            "disable_log_stats": True,
        }
        arguments = model_arguments(self.checkpoint, self._dtype) | offline | self._engine_args
        if not arguments.get("max_num_batched_tokens"):  # else vLLM fits the sequences to that
            # Room for more than we send would only cost memory, and CUDA graphs to capture.
            arguments.setdefault("max_num_seqs", self.capacity)
        if self._slots:
            slots = sorted(map(list, self._slots.items()))
            arguments = watched.hooked_arguments(arguments, feelscope_slots=slots)
        if self.watching:
            arguments = watched.watched_arguments(arguments, self.checkpoint, self.watching)
        return arguments


def model_arguments(checkpoint: Checkpoint, dtype: str) -> dict[str, Any]:
    """How vLLM is to load a model, for our own engine or for its server."""
    return _lora_arguments(checkpoint.adapter) | {
        "model": str(checkpoint.base_folder()),
        "dtype": dtype,
        "load_format": "safetensors",
        "language_model_only": True,
        "enable_prefix_caching": True,
        # By default, sliding layers keep only a prompt's end, and so lose the reply after it.
        "prefix_cache_retention_interval": None,
        "max_model_len": -1,  # the model's context, or as much of it as the memory holds
    }


def require_steerable(checkpoint: Checkpoint, interventions: Sequence[Intervention]) -> None:
    if interventions and checkpoint.hidden != checkpoint.config.hidden_size:
        raise UserError(
            f"The state of {checkpoint.name} has several streams, which vLLM cannot steer. "
            "Use --backend transformers."
        )
    if any(x.kind == "clamp" for x in interventions):
        watched.require_known_state(checkpoint, "clamp")


def _lora_arguments(adapter: Adapter | None) -> dict[str, Any]:
    if adapter is None:
        return {}
    if why := adapter.why_not_in_vllm():
        raise UserError(
            f"vLLM cannot apply the adapter {adapter.name}, which {why}. "
            "Use --backend transformers, or merge it with peft."
        )
    rank = next((x for x in LORA_RANKS if x >= adapter.rank), adapter.rank)
    return {"enable_lora": True, "max_lora_rank": rank}
