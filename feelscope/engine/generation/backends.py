"""Choosing a back end and starting it. Only the chosen one is imported."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from feelscope.engine.checkpoint import Checkpoint
from feelscope.engine.generation.base import Backend
from feelscope.errors import UserError

if TYPE_CHECKING:
    from feelscope.engine.steering import Intervention

BACKENDS = ("auto", "vllm", "transformers", "openai")
# Arguments of vLLM that change speed or memory only, and so may differ when a run is resumed.
VLLM_TUNING = (
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_batched_tokens",
    "max_num_seqs",
    "tensor_parallel_size",
)


@dataclass(frozen=True)
class BackendSpec:
    """All that is needed to start a back end, in this process or in a worker."""

    model: str
    backend: str = "auto"
    dtype: str = "auto"
    base_url: str | None = None
    provider: str | None = None
    concurrency: int | None = None
    revision: str | None = None
    vllm_args: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise UserError(f"--backend must be one of {', '.join(BACKENDS)}, not {self.backend}.")
        if self.concurrency is not None and self.concurrency < 1:
            raise UserError(f"--concurrency must be 1 or more, not {self.concurrency}.")
        if (self.base_url or self.provider) and not self.hosted:
            raise UserError("--base-url and --provider need --backend openai.")
        if self.hosted and self.dtype != "auto":
            raise UserError("--dtype is the server's choice with --backend openai.")
        if self.vllm_args and (self.hosted or self.backend == "transformers"):
            raise UserError("--vllm-args needs --backend vllm.")

    @property
    def hosted(self) -> bool:
        named_server = self.backend == "auto" and bool(self.base_url or self.provider)
        return self.backend == "openai" or named_server

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.model, self.revision)

    def resolved(self) -> BackendSpec:
        """This spec with nothing left to `auto`, and its model's revision pinned."""
        if self.hosted:
            return replace(self, backend="openai")
        from feelscope.engine.device import choose_dtype

        spec = replace(
            self,
            backend=self._local_backend(),
            dtype=choose_dtype(self.dtype),
            model=self.checkpoint.name,
            revision=self.checkpoint.revision,
        )
        return self if spec == self else spec  # self has its checkpoint open already

    def settings(self) -> dict[str, Any]:
        """What changes the replies. A server's address does not: it may move between jobs."""
        spec = self.resolved()
        vllm_args = {key: x for key, x in self.vllm_args.items() if key not in VLLM_TUNING}
        return {
            "model": spec.model,
            "revision": spec.revision,
            "backend": spec.backend,
            "dtype": None if self.hosted else spec.dtype,
            "provider": spec.provider,
            "vllm_args": vllm_args or None,
        }

    def open(self, interventions: Sequence[Intervention] = ()) -> Backend:
        spec = self.resolved()
        if spec.backend == "openai":
            from feelscope.engine.generation.openai_backend import OpenAIBackend

            backend = OpenAIBackend(
                self.model,
                base_url=self.base_url,
                provider=self.provider,
                concurrency=self.concurrency or 16,
            )
            backend.steer(interventions)
            return backend
        options: dict[str, Any] = {"interventions": interventions, "concurrency": self.concurrency}
        if spec.backend == "vllm":
            from feelscope.engine.generation.vllm_backend import VllmBackend

            return VllmBackend(self.checkpoint, spec.dtype, engine_args=self.vllm_args, **options)
        from feelscope.engine.generation.transformers_backend import TransformersBackend

        return TransformersBackend(self.checkpoint, spec.dtype, **options)

    def _local_backend(self) -> str:
        from feelscope.engine.device import default_device

        install = "pip install 'feelscope[vllm]'"
        if self.backend == "vllm" or self.vllm_args:
            if not find_spec("vllm"):
                raise UserError(f"The vllm back end is not installed. Run: {install}")
            return "vllm"
        if self.backend == "auto" and default_device().type == "cuda":
            if find_spec("vllm"):
                return "vllm"
            logging.getLogger(__name__).warning("Using transformers. For speed, run: %s", install)
        return "transformers"


class LoadedModel:
    """Keeps one back end open from job to job. It loads on first use, and again for a new spec."""

    def __init__(self) -> None:
        self._open: tuple[BackendSpec, Backend] | None = None

    def backend(self, spec: BackendSpec, interventions: Sequence[Intervention] = ()) -> Backend:
        if self._open and self._open[0] == spec:
            self._open[1].steer(interventions)
        else:
            self.close()
            self._open = spec, spec.open(interventions)
        return self._open[1]

    def close(self) -> None:
        if self._open:
            self._open[1].close()
            self._open = None

    def __enter__(self) -> LoadedModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
