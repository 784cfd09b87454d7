"""A back end inside a worker. Each task is one whole dialogue, so its turns share one cache."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from feelscope.engine.generation.base import Backend, Dialogue, Dialogues
from feelscope.engine.workers import Workers

if TYPE_CHECKING:
    from feelscope.engine.steering import Intervention


class Task(NamedTuple):
    job: str  # one job's tasks share their interventions, and end before the next job's begin
    interventions: Sequence[Intervention]
    start: Callable[[], Dialogue[Any]]


class Replica:
    """Many threads call it, each with a task. One thread of its own runs them all as one batch."""

    def __init__(
        self,
        open_backend: Callable[[Sequence[Intervention]], Backend],
        interventions: Sequence[Intervention],
    ) -> None:
        self._backend = open_backend(interventions)
        self._inbox: SimpleQueue[tuple[Task, Future[Any]]] = SimpleQueue()
        self._owed: set[Future[Any]] = set()
        threading.Thread(target=self._serve, daemon=True).start()

    def __call__(self, task: Task) -> Any:
        result: Future[Any] = Future()
        self._inbox.put((task, result))
        return result.result()

    def _serve(self) -> None:
        while True:
            try:
                self._run_tasks()
            except Exception as error:  # each caller raises it again
                while self._owed:
                    self._owed.pop().set_exception(error)

    def _run_tasks(self) -> None:
        running: Dialogues[None] = Dialogues(self._backend)
        job = None
        while True:
            if running and self._inbox.empty():
                list(running.step())
                continue
            task, result = self._inbox.get()
            self._owed.add(result)
            if task.job != job:
                self._backend.steer(task.interventions)
                job = task.job
            running.advance(self._deliver(task, result))

    def _deliver(self, task: Task, result: Future[Any]) -> Dialogue[None]:
        result.set_result((yield from task.start()))
        self._owed.remove(result)


def count_workers(workers: Workers) -> int:
    if workers.count:
        return workers.count
    from feelscope.engine.cluster import connected

    with connected(workers.address, None) as cluster:
        return cluster.workers
