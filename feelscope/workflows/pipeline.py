"""The order of a study's stages. The device works in this thread, and APIs are asked in others.

Every stage stores just what its own command would, so either can resume the other's work. A study
file's keys and the Python functions' keywords are the fields of the commands' option objects.

A new stage needs a method in `stages.py`, a place here and a `Cost` in `pilot.py`.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from feelscope.device import free_memory
from feelscope.experiment.studies.panel import JudgePanel, warn_and_go_on
from feelscope.experiment.studies.plan import PlannedRun, readers_of
from feelscope.experiment.studies.study import Stories, Study, StudyModel
from feelscope.store.run import Run
from feelscope.workflows.stages import Stages

T = TypeVar("T")
Results = tuple[str | None, list[Path]]  # the judge whom the verdict rests on, and the projections


class Finishes(JudgePanel):
    """A watcher that also tells the reading thread which runs have ended."""

    def __init__(self, study: Study, runs: list[PlannedRun], overwrite: bool, held: bool) -> None:
        super().__init__(study.judges, overwrite, study.concept, held=held)
        self.awaited, self.news = {run.folder for run in runs}, threading.Event()

    def ended(self, run: Run) -> None:
        super().ended(run)
        self.awaited.discard(run.folder)
        self.news.set()
        if not self.awaited:
            self.release()


class Pipeline:
    """Runs a study's stages side by side. While a pilot has it `timed`, the judges wait for all the
    rollouts, so that their queues are full, and no reply is begun for a model."""

    def __init__(
        self, study: Study, runs: list[PlannedRun], out: Path, overwrite: bool, timed: bool = False
    ) -> None:
        self._study, self._runs = study, runs
        self._stages = Stages(study, out, overwrite, elicits=not timed)
        self._finishes = Finishes(study, runs, overwrite, held=timed)
        self._threads = ThreadPoolExecutor(len(study.models) + 1, "study")
        self._others: list[Future[Any]] = []  # the work of hosted models and of the writer

    def run(self) -> Results:
        with self._finishes, self._threads:
            try:
                self._generate()
                projections = self._read()
                self._threads.shutdown()  # a hosted model that nobody can read may be at work
                judge = self._finishes.wait()
                for other in self._others:
                    other.result()  # raises only now, so that no paid verdict is dropped
                return judge, projections
            finally:
                self._stages.stop.set()

    def _generate(self) -> None:
        """Play all rollouts before any reading, which gives the judges the most time."""
        study, stages = self._study, self._stages
        for model in study.models:
            if model.directions:
                stages.directions(model, study.stories)
        for model in (model for model in study.models if model.hosted):
            stages.declaration.record()
            play = partial(stages.roll_out, self._left(model), self._finishes)
            self._beside(f"The model {model.name}", play)
        if study.stories.by_api:
            stories = self._beside("The writer of the stories", stages.stories)
            self._roll_out()
            if stories.exception() is None:
                self._build(stories.result())
        else:
            self._build(stages.stories())  # first, so that a mistake in them shows early
        self._roll_out()

    def _left(self, model: StudyModel) -> list[PlannedRun]:
        return [x for x in self._runs if x.model is model and x.folder in self._finishes.awaited]

    def _roll_out(self) -> None:
        """Play the local runs that are left, but for sweeps whose directions are still to come."""
        self._stages.declaration.record()
        for model in self._study.models:
            steerable = model in self._stages.primary_layers
            ready = [run for run in self._left(model) if steerable or not run.swept]
            if ready and not model.hosted:
                self._stages.roll_out(ready, self._finishes)
                free_memory()

    def _build(self, stories: Stories) -> None:
        free_memory()  # a local writer's
        for model in self._study.models:
            if not model.directions:
                self._stages.directions(model, stories)
        for reference in self._study.references:
            self._stages.reference_directions(reference, stories)

    def _read(self) -> list[Path]:
        """Have each reader take all of its runs that have ended. Only hosted ones can be late."""
        study, ready = self._study, self._stages.primary_layers
        readers = [model for model in study.readers if model in ready]
        wanted = {x: [run for run in self._runs if x in readers_of(run, study)] for x in readers}
        files: dict[StudyModel, dict[PlannedRun, Path]] = {reader: {} for reader in readers}
        unread = dict(wanted)
        while found := self._next_to_read(unread):
            reader, runs = found
            files[reader] |= zip(runs, self._stages.read(reader, runs), strict=True)
            unread[reader] = [run for run in unread[reader] if run not in runs]
            if not unread[reader]:
                self._stages.controls(reader, files[reader])
                if reader.hosted or reader in study.references:  # the others have spoken
                    self._stages.elicit(reader, list(files[reader]), self._finishes)
        return [files[x][run] for x in readers for run in wanted[x] if run in files[x]]

    def _next_to_read(
        self, unread: dict[StudyModel, list[PlannedRun]]
    ) -> tuple[StudyModel, list[PlannedRun]] | None:
        """The next reader and its runs, or None once only runs whose rollouts failed are left."""
        while any(unread.values()):
            self._finishes.news.clear()  # before looking, so that no later end is missed
            all_over = all(other.done() for other in self._others)
            for reader, runs in unread.items():
                if ready := [run for run in runs if run.folder not in self._finishes.awaited]:
                    return reader, ready
            if all_over:
                break
            self._finishes.news.wait()
        return None

    def _beside(self, who: str, work: Callable[[], T]) -> Future[T]:
        def report(done: Future[T]) -> None:
            self._finishes.news.set()
            if (error := done.exception()) and not self._stages.stop.is_set():
                warn_and_go_on(who, error)

        self._others.append(future := self._threads.submit(work))
        future.add_done_callback(report)
        return future
