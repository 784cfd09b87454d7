"""What a run's rollouts are to be: the options, and all that follows from them without a model."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feelscope.engine.options import ModelOptions
from feelscope.engine.workers import Workers
from feelscope.errors import UserError
from feelscope.experiment.rollouts.openings import read_beginnings
from feelscope.experiment.rollouts.protocols import load_protocol
from feelscope.experiment.rollouts.script import Script
from feelscope.generation.backends import BackendSpec
from feelscope.generation.base import Sampling
from feelscope.generation.hosted.prefill import require_possible
from feelscope.transcripts.records import text_of

if TYPE_CHECKING:
    from feelscope.generation.watching import Watch

MAX_ROLLOUTS = 10_000_000

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RolloutOptions(ModelOptions):
    """The options of `rollout`. Each is also a key of a study file."""

    seed: int = 0
    temperature: float | None = None
    max_new_tokens: int = Sampling.max_new_tokens
    backend: str = "auto"
    base_url: str | None = None
    provider: str | None = None
    reader: str | None = None
    concurrency: int | None = None
    vllm_args: dict[str, Any] = field(default_factory=dict)
    prompts: Path | None = None
    steer: list[Any] = field(default_factory=list)  # each a `Steer`, or the text of --steer
    clamp: list[str] = field(default_factory=list)
    force: bool = False
    prefill: str | None = None
    continue_from: Path | None = None
    from_turn: int | None = None
    workers: int | None = None
    ray_address: str | None = None
    thinking: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(
            vllm_args=dict(self.vllm_args or {}),
            prompts=self.prompts and Path(self.prompts),
            steer=_listed(self.steer),
            clamp=_listed(self.clamp),
            continue_from=self.continue_from and Path(self.continue_from),
        )
        turn = self.from_turn
        if (self.continue_from is None) != (turn is None) or (turn is not None and turn < 1):
            raise UserError("--continue-from goes with --from-turn, which counts from 1.")

    @property
    def steered(self) -> bool:
        return bool(self.steer or self.clamp)

    def spec(self, model: str) -> BackendSpec:
        where = self.base_url, self.provider, self.concurrency
        how = self.backend, self.dtype, *where, self.revision, self.vllm_args
        return BackendSpec(model, *how, resident=self.resident(model))

    def replicas(self, spec: BackendSpec) -> Workers:
        several = self.ray_address is not None or self.workers not in (None, 1)
        if spec.hosted:
            if several:
                log.info("A server needs no workers: --concurrency sets the requests at a time.")
            return Workers()
        if spec.vllm_args.get("tensor_parallel_size", 1) != 1:
            if several:
                raise UserError("A worker has one GPU, so tensor_parallel_size needs --workers 1.")
            return Workers()
        return Workers.choose(self.workers, self.ray_address)


@dataclass(frozen=True)
class RolloutPlan:
    """A run to play. Making a plan checks its options and its protocol, and writes nothing."""

    model: str
    protocol: str | Path
    rollouts: int
    folder: Path
    options: RolloutOptions
    watch: "Watch | None" = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not 1 <= self.rollouts <= MAX_ROLLOUTS:
            raise UserError(f"--rollouts must be from 1 to {MAX_ROLLOUTS:,}, not {self.rollouts}.")
        prefill, hosted = self.script.protocol.prefill, self.spec.hosted
        if self.options.reader and not hosted:
            raise UserError("--reader names the open weights of a hosted model. This one is local.")
        if hosted and self.options.steered:
            raise UserError("The openai back end cannot steer: use vllm or transformers.")
        if hosted and self.watch:
            raise UserError("The openai back end cannot be watched: use vllm or transformers.")
        if hosted and prefill:
            from feelscope.generation.hosted.backend import choose_server

            url = choose_server(self.options.base_url).address
            require_possible(prefill, url, self.options.thinking)

    @property
    def spec(self) -> BackendSpec:
        return self.options.spec(self.model)

    @cached_property
    def script(self) -> Script:
        options = self.options
        rules = load_protocol(self.protocol, prompts=options.prompts)
        if options.prefill is not None:
            rules = replace(rules, prefill=text_of(options.prefill, "the text", "--prefill"))
        temperature = rules.temperature if options.temperature is None else options.temperature
        sampling = Sampling(temperature, options.max_new_tokens, options.thinking)
        turn = options.from_turn or 1
        beginnings = read_beginnings(options.continue_from, turn) if options.continue_from else ()
        return Script(rules, self.model, sampling, options.seed, beginnings, turn)


def _listed(given: Any) -> list[Any]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if several else [given] if given else []
