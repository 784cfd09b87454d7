"""Progress on stderr: a live bar on a terminal, a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

SECONDS_BETWEEN_LOG_LINES = 30


class Advance:
    """Call it as work gets done. Passing `tokens` adds a tokens/s figure."""

    def __init__(self, bar: Progress, description: str, total: float) -> None:
        self._bar, self._total = bar, total
        self._task = bar.add_task(description, total=total, pace="")
        self._start = self._logged = time.monotonic()
        self._done = self._tokens = 0.0

    def __call__(self, n: float = 1, tokens: float = 0) -> None:
        self._done += n
        self._tokens += tokens
        now = time.monotonic()
        self._bar.update(self._task, completed=self._done, pace=self._pace(now - self._start))
        # rich draws nothing until the end when stderr is a file, as under Slurm.
        if not self._bar.console.is_terminal and now - self._logged > SECONDS_BETWEEN_LOG_LINES:
            self._logged = now
            self._bar.console.print(self._bar.get_renderable())

    def _pace(self, seconds: float) -> str:
        if not self._done or not seconds:
            return ""
        left = timedelta(seconds=round(seconds * max(0, self._total - self._done) / self._done))
        rate = f"{self._tokens / seconds:,.0f} tokens/s, " if self._tokens else ""
        return f"{rate}{left} left"


@contextmanager
def progress(description: str, total: float) -> Iterator[Advance]:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TextColumn("{task.fields[pace]}"),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, redirect_stdout=False, disable=not total) as bar:
        yield Advance(bar, description, total)
