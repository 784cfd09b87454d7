"""Playing many runs as one queue, so that the batch does not drain at the end of each."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial

from feelscope.errors import UserError
from feelscope.experiment.rollouts.job import RolloutJob
from feelscope.experiment.rollouts.plan import RolloutPlan
from feelscope.experiment.rollouts.script import OnReply, Played
from feelscope.generation.backends import BackendSpec, LoadedModel
from feelscope.generation.base import Dialogue
from feelscope.progress import progress
from feelscope.store.run import Run
from feelscope.transcripts.conversations import Conversation
from feelscope.transcripts.sampled import Sampled


class Watcher:
    """A listener that is told how each run gets on. This one does nothing about it."""

    def begun(self, run: Run) -> None:
        """The run holds conversations that are there to stay."""

    def added(self, run: Run, conversation: Conversation) -> None:
        """One more conversation has been stored in the run."""

    def ended(self, run: Run) -> None:
        """All of the run's conversations are stored, and in order."""


class RolloutQueue(ExitStack):
    """A queue to `add` runs to and `play`. Runs of one model and steering share the back end."""

    def __init__(
        self,
        loaded: LoadedModel | None = None,
        watcher: Watcher | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        super().__init__()
        self._loaded = loaded or self.enter_context(LoadedModel())
        self._watcher, self._stop = watcher or Watcher(), stop
        self._jobs: list[RolloutJob] = []
        self._resolved: dict[str, BackendSpec] = {}

    def add(self, plan: RolloutPlan, overwrite: bool = False) -> None:
        job = RolloutJob(plan, self._resolve, overwrite)
        self.push(job.close)
        self._jobs.append(job)
        if job.store.begun:
            self._watcher.begun(job.store.run)
        if not job.left:
            self._finish(job)

    def play(self) -> None:
        """Play all runs. A rollout that fails stops no other, and is reported at the end."""
        while waiting := [job for job in self._jobs if job.left]:
            self._play([job for job in waiting if job.setup == waiting[0].setup])
        if failed := [job for job in self._jobs if job.failures]:
            count = sum(len(job.failures) for job in failed)
            total = sum(job.plan.rollouts for job in failed)
            raise UserError(
                f"{count} of {total} rollouts failed. The same command tries them again. "
                f"The first, in {failed[0].plan.folder}, was {failed[0].failures[0]}"
            )

    def _resolve(self, spec: BackendSpec) -> BackendSpec:
        """Resolve a spec once for all runs, as a large model's tokenizer takes seconds to open."""
        if repr(spec) not in self._resolved:
            self._resolved[repr(spec)] = spec.resolved()
        return self._resolved[repr(spec)]

    def _play(self, jobs: list[RolloutJob]) -> None:
        # The longest go first, so that short ones fill the batch as those end.
        jobs = sorted(jobs, key=lambda job: -job.turns)
        first, in_process = jobs[0], not jobs[0].workers.uses_ray
        name = first.script.protocol.name if len(jobs) == 1 else f"{len(jobs)} runs"
        with progress(f"Rollouts of {name}", sum(job.left * job.turns for job in jobs)) as advance:

            def show(reply: Sampled) -> None:
                advance(tokens=len(reply.reply_ids or ()))

            starts, count = _starts(jobs, show if in_process else None), sum(x.left for x in jobs)
            setup = first.spec, first.workers, first.interventions
            results = self._loaded.converse(*setup, starts, count, self._stop, first.plan.watch)
            with closing(results):
                for number, played in results:
                    self._take(jobs[number], played)
                    replies = played.conversation.sampled.values()
                    for reply in () if in_process else replies:  # a worker reports only at the end
                        show(reply)
                    advance(jobs[number].turns - len(replies))

    def _take(self, job: RolloutJob, played: Played) -> None:
        begun = job.store.begun
        if job.take(played):
            if begun:
                self._watcher.added(job.store.run, played.conversation)
            else:
                self._watcher.begun(job.store.run)
        if not job.left:
            self._finish(job)

    def _finish(self, job: RolloutJob) -> None:
        job.finish()
        if not job.failures:
            self._watcher.ended(job.store.run)


def _starts(
    jobs: list[RolloutJob], on_reply: OnReply | None
) -> Iterator[Callable[[], Dialogue[tuple[int, Played]]]]:
    for number, job in enumerate(jobs):
        for rollout in job.store.missing:
            yield partial(_numbered, number, job.script.starter(int(rollout), on_reply))


def _numbered(number: int, start: Callable[[], Dialogue[Played]]) -> Dialogue[tuple[int, Played]]:
    return number, (yield from start())
