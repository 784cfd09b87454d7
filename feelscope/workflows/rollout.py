"""`feelscope rollout`: play a protocol against a model, into a run folder."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from feelscope.engine.chat import Chat
from feelscope.engine.checkpoint import canonical_name
from feelscope.engine.generation.backends import BackendSpec, LoadedModel
from feelscope.engine.generation.base import Sampling
from feelscope.engine.workers import Workers
from feelscope.errors import UserError
from feelscope.experiment.conversations import Sampled
from feelscope.experiment.openings import read_leads
from feelscope.experiment.protocols import load_protocol
from feelscope.experiment.records import text_of
from feelscope.experiment.rollout_store import RolloutStore, rollout_store
from feelscope.experiment.rollouts import Played, Script
from feelscope.experiment.run import Run
from feelscope.progress import progress

if TYPE_CHECKING:
    from feelscope.engine.steering import Intervention

MAX_ROLLOUTS = 10_000_000

log = logging.getLogger(__name__)


def rollout(
    *,
    model: str,
    protocol: str | Path,
    rollouts: int,
    out: str | Path,
    seed: int = 0,
    temperature: float | None = None,
    max_new_tokens: int = Sampling.max_new_tokens,
    backend: str = "auto",
    dtype: str = "auto",
    base_url: str | None = None,
    provider: str | None = None,
    reader: str | None = None,
    concurrency: int | None = None,
    vllm_args: Mapping[str, Any] | None = None,
    prompts: str | Path | None = None,
    steer: Sequence[str] = (),
    clamp: Sequence[str] = (),
    prefill: str | None = None,
    continue_from: str | Path | None = None,
    from_turn: int | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    overwrite: bool = False,
    loaded: LoadedModel | None = None,
) -> Run:
    """Make or complete the run at `out`. The options are those of `feelscope rollout`.

    Calls that share one `loaded` share one copy of the model.
    """
    if not 1 <= rollouts <= MAX_ROLLOUTS:
        raise UserError(f"--rollouts must be from 1 to {MAX_ROLLOUTS:,}, not {rollouts}.")
    if (continue_from is None) != (from_turn is None) or (from_turn is not None and from_turn < 1):
        raise UserError("--continue-from goes with --from-turn, which counts from 1.")
    run, rules = Run(out), load_protocol(protocol, prompts=prompts)
    if prefill is not None:
        rules = replace(rules, prefill=text_of(prefill, "the text", "--prefill"))
    sampling = Sampling(rules.temperature if temperature is None else temperature, max_new_tokens)
    leads = read_leads(Path(continue_from), from_turn) if continue_from and from_turn else ()
    script = Script(rules, str(model), sampling, seed, leads, from_turn or 1)

    spec = BackendSpec(
        str(model), backend, dtype, base_url, provider, concurrency, None, vllm_args or {}
    )
    spec = spec if overwrite else _as_begun(spec, run)
    if reader and not spec.hosted:
        raise UserError("--reader names the open weights of a hosted model. This one is local.")
    if spec.hosted and (steer or clamp or rules.prefill):
        raise UserError("The openai back end cannot steer or prefill: use vllm or transformers.")
    spec = spec.resolved()
    script = replace(script, model=spec.model)
    replicas = _workers(spec, workers, ray_address)
    interventions = _interventions(steer, clamp, spec)
    settings = spec.settings() | script.settings() | _source(spec)
    settings |= {"rollouts": rollouts, "steering": [x.describe() for x in interventions]}
    settings |= {"reader": canonical_name(reader)} if reader else {}

    with ExitStack() as stack:
        store = stack.enter_context(
            rollout_store(run, settings, interventions, overwrite=overwrite)
        )
        loaded = loaded or stack.enter_context(LoadedModel())
        converse = partial(loaded.converse, spec, replicas, interventions)
        failures = (
            _play(script, store, converse, not replicas.uses_ray) if store.missing.size else []
        )
        store.put_in_order()
    if failures:
        raise UserError(
            f"{len(failures)} of {rollouts} rollouts failed. The same command tries them again. "
            f"The first was {failures[0]}"
        )
    return Run(out)


def _as_begun(spec: BackendSpec, run: Run) -> BackendSpec:
    """What is left to `auto` follows the run, on any machine. So does the revision."""
    stored = run.settings if run.conversations_path.exists() and run.settings_path.is_file() else {}
    if spec.hosted or not stored.get("revision") or stored["model"] != canonical_name(spec.model):
        return spec
    followed = {key: stored[key] for key in ("backend", "dtype") if getattr(spec, key) == "auto"}
    return replace(spec, revision=stored["revision"], **followed)


def _workers(spec: BackendSpec, count: int | None, address: str | None) -> Workers:
    several = address is not None or count not in (None, 1)
    if spec.hosted:
        if several:
            log.info("A server needs no workers: --concurrency sets the requests at a time.")
        return Workers()
    if spec.vllm_args.get("tensor_parallel_size", 1) != 1:
        if several:
            raise UserError("A worker has one GPU, so tensor_parallel_size needs --workers 1.")
        return Workers()
    return Workers.choose(count, address)


def _interventions(
    steer: Sequence[str], clamp: Sequence[str], spec: BackendSpec
) -> list[Intervention]:
    if not (steer or clamp):
        return []
    from feelscope.experiment.interventions import parse_interventions  # imports torch

    steer, clamp = ([texts] if isinstance(texts, str) else texts for texts in (steer, clamp))
    return parse_interventions(steer, clamp, spec.checkpoint)


def _source(spec: BackendSpec) -> dict[str, str]:
    """The local model's template, or the server's address without any password in it."""
    if not spec.hosted:
        return {"template": Chat(spec.checkpoint).template}
    from feelscope.engine.generation.openai_backend import server_url

    url = urlsplit(server_url(spec.base_url))
    return {"base_url": f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"}


def _play(
    script: Script,
    store: RolloutStore,
    converse: Callable[..., Generator[Played, None, None]],
    in_process: bool,
) -> list[str]:
    """Store each finished conversation at once, and return what went wrong with the others."""
    failures, cut, count = [], 0, len(store.missing)
    turns = script.protocol.turns - script.from_turn + 1
    with progress(f"Rollouts of {script.protocol.name}", count * turns) as advance:

        def show(reply: Sampled) -> None:
            advance(tokens=len(reply.reply_ids or ()))

        starts = (script.starter(int(n), show if in_process else None) for n in store.missing)
        with closing(converse(starts, count)) as rollouts:
            for conversation, failure in rollouts:
                replies = conversation.sampled.values()
                if failure and not (failure.context_full and replies):
                    failures.append(f"{conversation.id}, at {failure.reason}")
                else:
                    store.add(conversation)
                    cut += sum(reply.cut for reply in replies)
                    if failure:
                        log.warning("%s ends early, before %s.", conversation.id, failure.reason)
                for reply in () if in_process else replies:  # a worker reports only at the end
                    show(reply)
                advance(turns - len(replies))
    if cut:
        log.warning("%d replies reached the token cap, and are marked as cut.", cut)
    return failures
