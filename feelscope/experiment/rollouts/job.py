"""One run's rollouts, from the settings that they are stored under to the last conversation."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from feelscope.experiment.rollouts.plan import RolloutOptions, RolloutPlan
from feelscope.experiment.rollouts.script import Played
from feelscope.experiment.rollouts.writer import rollout_store
from feelscope.generation.backends import VLLM_TUNING, BackendSpec
from feelscope.models.chat import Chat
from feelscope.models.identity import ModelId, canonical_name
from feelscope.models.markers import ALL
from feelscope.models.template import Template
from feelscope.store.run import Run

if TYPE_CHECKING:
    from feelscope.engine.steering import Intervention
    from feelscope.experiment.rollouts.live_store import LiveStore

log = logging.getLogger(__name__)


class RolloutJob:
    """The playing of one run. It holds the run's lock from when it is made until `close`."""

    def __init__(
        self, plan: RolloutPlan, resolve: Callable[[BackendSpec], BackendSpec], overwrite: bool
    ) -> None:
        self.plan, run = plan, Run(plan.folder)
        begun = plan.spec if overwrite else _as_begun(plan.spec, run, plan.options.revision)
        self.spec = resolve(begun)
        self.script = replace(plan.script, model=self.spec.model)
        self.workers = plan.options.replicas(self.spec)
        self.interventions = _interventions(plan.options, self.spec)
        self._steering = [x.describe() for x in self.interventions]
        self._source = _source(self.spec, plan.options.thinking)
        live = _live_store(plan, self.spec)
        self.failures: list[str] = []
        self._lock, self._counts = ExitStack(), Counter[str]()
        self._unbegun: list[str] = []
        self.store = self._lock.enter_context(
            rollout_store(run, self._settings(), self.interventions, live, overwrite=overwrite)
        )
        self.left = len(self.store.missing)

    @property
    def turns(self) -> int:
        """The replies that each rollout is to get."""
        return self.script.protocol.turns - self.script.from_turn + 1

    @property
    def setup(self) -> tuple[Any, ...]:
        """Jobs in which this is equal can be played together."""
        return self.spec, self.workers, self._steering, self.plan.watch

    def take(self, played: Played) -> bool:
        """Store a rollout that has ended, unless it failed. Returns whether it was stored."""
        conversation, readings, failure, _ = played
        self.left -= 1
        if failure and failure.context_full and self.store.run.holds_continuations:
            # The conversation is stored with no reply, so as not to be tried again.
            self._unbegun.append(f"{conversation.extra['continues']!r}, at {failure.reason}")
            self.store.add(conversation)
            return True
        if failure and not (failure.context_full and conversation.sampled):
            self.failures.append(f"{conversation.id}, at {failure.reason}")
            return False
        self.store.add(conversation, readings)
        self._count(played)
        if failure:
            message = "%s ends early, before %s, in %s."
            log.warning(message, conversation.id, failure.reason, self.plan.folder)
        return True

    def finish(self) -> None:
        self.store.finish()
        counts, folder = self._counts, self.plan.folder
        if counts["cut"] and not self.store.run.holds_continuations:
            message = "%d replies reached the token cap in %s, and are marked as cut."
            log.warning(message, counts["cut"], folder)
        if counts["stopped"]:
            message = "%d replies crossed a limit in %s, and their conversations end there."
            log.warning(message, counts["stopped"], folder)
        if self._unbegun:
            message = "%d replies could not be begun in %s. The first follows %s."
            log.warning(message, len(self._unbegun), folder, self._unbegun[0])
        if counts["unanswered"]:
            message = "%d replies in %s are a thought with no answer, and will get no rating."
            log.warning(message, counts["unanswered"], folder)
        if counts["awaiting"]:
            message = "%d conversations in %s end early, at a tool call: a rollout runs no tools."
            log.warning(message, counts["awaiting"], folder)
        if self.script.sampling.thinking and counts["replies"] and not counts["thoughts"]:
            log.warning("Thinking was asked for, but no new reply in %s has a thought.", folder)
        self.close()

    def close(self, *error: Any) -> None:
        self._lock.__exit__(*error or (None, None, None))

    def _count(self, played: Played) -> None:
        sampled = played.conversation.sampled
        own = [x for x in played.conversation.messages if x.role == "assistant"][-len(sampled) :]
        self._counts.update(
            replies=len(own),
            cut=sum(reply.cut for reply in sampled.values()),
            stopped=len(played.conversation.stopped),
            thoughts=sum(bool(x.thought) for x in own),
            unanswered=sum(bool(x.thought) and not (x.content or x.calls) for x in own),
            awaiting=played.awaits_result,
        )

    def _settings(self) -> dict[str, Any]:
        reader, label = self.plan.options.reader, self.plan.options.label
        settings = self.spec.settings() | self.script.settings() | self._source
        settings |= {"rollouts": self.plan.rollouts, "steering": self._steering}
        settings |= {"label": label} if label else {}
        settings |= {"watch": self.plan.watch.describe()} if self.plan.watch else {}
        if tuning := {key: x for key, x in self.spec.vllm_args.items() if key in VLLM_TUNING}:
            settings["vllm_tuning"] = tuning  # which a model may need in order to fit at all
        return settings | ({"reader": canonical_name(reader)} if reader else {})


def _as_begun(spec: BackendSpec, run: Run, asked: str | None) -> BackendSpec:
    """What is left to `auto` follows the run, and so does the revision unless one is `asked`."""
    stored = run.settings if run.conversations_path.exists() and run.settings_path.is_file() else {}
    begun_with = ModelId(stored.get("model") or "")
    if spec.hosted or not (stored.get("revision") and begun_with.same_weights(ModelId(spec.model))):
        return spec
    followed = {key: stored[key] for key in ("backend", "dtype") if getattr(spec, key) == "auto"}
    return replace(spec, revision=asked or stored["revision"], **followed)


def _interventions(options: RolloutOptions, spec: BackendSpec) -> list[Intervention]:
    if not options.steered:
        return []
    from feelscope.generation.interventions import interventions_of  # imports torch

    return interventions_of(options.steer, spec.checkpoint, options.clamp, options.force)


def _live_store(plan: RolloutPlan, spec: BackendSpec) -> LiveStore | None:
    if plan.watch is None:
        return None
    from feelscope.experiment.rollouts.live_store import LiveStore  # imports torch

    plan.watch.require_fit(spec.checkpoint, plan.options.force)
    return LiveStore(Run(plan.folder), spec, plan.watch)


def _source(spec: BackendSpec, thinking: bool) -> dict[str, str]:
    """The local model's template, or the server's address without any password in it."""
    if not spec.hosted:
        template = Chat(spec.checkpoint).template
        if thinking and not _can_think(template):
            message = "The chat template of %s has no way to think, so --thinking changes nothing."
            log.warning(message, spec.model)
        return {"template": template.source}
    from feelscope.generation.hosted.backend import choose_server

    return {"base_url": choose_server(spec.base_url).address}


def _can_think(template: Template) -> bool:
    """Whether a template has a switch for thinking, or the markers of a model that always does."""
    on, off = (template.probe([], prompt=True, thinking=x) for x in (True, False))
    marks = ["<|channel|>", *(mark for x in ALL for mark in (x.opening, x.closing))]
    return on != off or any(mark in template.source for mark in marks)
