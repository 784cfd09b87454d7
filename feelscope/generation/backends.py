"""Choosing a back end and starting it. Only the chosen one is imported."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from feelscope.credentials import without_secrets
from feelscope.engine.resident import Resident
from feelscope.engine.workers import Workers
from feelscope.errors import UserError, install_command
from feelscope.generation.base import Backend, Dialogue, T, converse
from feelscope.generation.hosted.client import CONCURRENCY
from feelscope.generation.replicas import DialogueTask, DialogueWorker, count_workers
from feelscope.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from feelscope.engine.steering import Intervention
    from feelscope.generation.watching import Watch

BACKENDS = ("auto", "vllm", "transformers", "openai")
CAPACITY = {"vllm": 256, "transformers": 32, "openai": CONCURRENCY}  # conversations at a time
# Arguments of vLLM that change speed or memory only, and so may differ when a run is resumed.
VLLM_TUNING = (
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_batched_tokens",
    "max_num_seqs",
    "prefix_cache_retention_interval",
    "tensor_parallel_size",
)

log = logging.getLogger(__name__)


def is_claude(model: str, backend: str) -> bool:
    """Whether the model is Claude, which writes stories but plays no rollouts, and has no spec."""
    return backend == "anthropic" or (backend == "auto" and model.startswith("claude-"))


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
    template: str | None = None  # a model whose chat template and tokenizer stand in for its own
    resident: Resident | None = None  # the model, if a reader has it loaded

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise UserError(f"--backend must be one of {', '.join(BACKENDS)}, not {self.backend}.")
        if self.concurrency is not None and self.concurrency < 1:
            raise UserError(f"--concurrency must be 1 or more, not {self.concurrency}.")
        if (self.base_url or self.provider) and not self.hosted:
            raise UserError("--base-url and --provider need --backend openai.")
        if self.hosted and self.dtype != "auto":
            raise UserError("--dtype is the server's choice with --backend openai.")
        if self.hosted and self.revision:
            raise UserError("--revision is the server's choice with --backend openai.")
        if self.vllm_args and (self.hosted or self.backend == "transformers"):
            raise UserError("--vllm-args needs --backend vllm.")

    @property
    def hosted(self) -> bool:
        named_server = self.backend == "auto" and bool(self.base_url or self.provider)
        return self.backend == "openai" or named_server

    @property
    def capacity(self) -> int:
        return self.concurrency or CAPACITY[self.resolved().backend]

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if self.resident:
            return self.resident.open(self.revision, self.template)
        return Checkpoint(self.model, self.revision, self.template)

    def resolved(self) -> BackendSpec:
        """This spec with nothing left to `auto`, and its model's revision pinned."""
        if self.hosted:
            return replace(self, backend="openai")
        from feelscope.device import choose_dtype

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
            "vllm_args": without_secrets(vllm_args) or None,
        }

    def open(
        self, interventions: Sequence[Intervention] = (), watch: Watch | None = None
    ) -> Backend:
        spec = self.resolved()
        if spec.backend == "openai":
            from feelscope.generation.hosted.backend import OpenAIBackend

            backend = OpenAIBackend(
                self.model,
                base_url=self.base_url,
                provider=self.provider,
                concurrency=spec.capacity,
            )
            backend.steer(interventions)
            backend.watch(watch)
            return backend
        from feelscope.device import default_device, describe_device

        # A worker's node may have other files at the same path.
        if self.revision and (now := self.checkpoint.revision_now(self.revision)) != self.revision:
            raise UserError(f"{spec.model} has changed: revision was {self.revision}, now {now}.")
        how = spec.backend, describe_device(default_device()), spec.dtype
        log.info("Generating with %s through %s, on %s, in %s.", spec.model, *how)
        options: dict[str, Any] = {"interventions": interventions, "concurrency": spec.capacity}
        options["watch"] = watch
        if spec.backend == "vllm":
            from feelscope.generation.vllm.backend import VllmBackend

            return VllmBackend(self.checkpoint, spec.dtype, engine_args=self.vllm_args, **options)
        from feelscope.generation.local.backend import TransformersBackend

        loaded = self.resident.forward_pass if self.resident else None
        return TransformersBackend(self.checkpoint, spec.dtype, loaded=loaded, **options)

    def require_installed(self) -> None:
        if (self.backend == "vllm" or self.vllm_args) and not find_spec("vllm"):
            raise UserError(f"The vllm back end is not installed. Run: {install_command('vllm')}")

    def _local_backend(self) -> str:
        from feelscope.device import default_device

        self.require_installed()
        if self.backend == "vllm" or self.vllm_args:
            return "vllm"
        if self.backend == "auto" and default_device().type == "cuda":
            if find_spec("vllm"):
                return "vllm"
            log.warning("Using transformers. For speed, run: %s", install_command("vllm"))
        return "transformers"


class LoadedModel(AbstractContextManager["LoadedModel"]):
    """Keeps a model open from job to job, in this process or on workers.

    It loads on first use, and again only when a job asks for another spec, watch or workers.
    """

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._key: tuple[BackendSpec, Workers, Watch | None] | None = None
        self._runner: Any = None  # a back end, or a pool of workers
        self._share = 0

    def converse(
        self,
        spec: BackendSpec,
        workers: Workers,
        interventions: Sequence[Intervention],
        starts: Iterable[Callable[[], Dialogue[T]]],
        count: int,
        stop: threading.Event | None = None,
        watch: Watch | None = None,
    ) -> Generator[T, None, None]:
        """Run the `count` dialogues that `starts` make, and yield each one's result as it ends."""
        # Each worker gets at most its share, or the first to load would take a small job whole.
        share = min(spec.capacity, math.ceil(count / count_workers(workers)))
        try:
            if self._key != (spec, workers, watch) or (workers.uses_ray and share > self._share):
                self.close()
                # A copy of the spec, so that each node finds the model's files for itself.
                load = partial(DialogueWorker, partial(replace(spec).open, interventions, watch))
                self._runner = self._resources.enter_context(
                    workers.start(load, threads=share)
                    if workers.uses_ray
                    else spec.open(interventions, watch)
                )
                self._key, self._share = (spec, workers, watch), share
            if workers.uses_ray:
                job = uuid4().hex
                tasks = (DialogueTask(job, interventions, start) for start in starts)
                yield from (result for _, result in self._runner.map(tasks))
            else:
                self._runner.steer(interventions)
                yield from converse(self._runner, (start() for start in starts), stop)
        except BaseException:
            self.close()  # unfinished dialogues must not spill into the next job
            raise

    def close(self) -> None:
        self._key = self._runner = None
        self._resources.close()

    def __exit__(self, *_: object) -> None:
        self.close()
