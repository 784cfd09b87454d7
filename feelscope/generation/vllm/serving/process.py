"""The server as its caller sees it. It has a process of its own, with the signals and the loop."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feelscope.credentials import hide, secrets_in
from feelscope.engine.steering import Intervention
from feelscope.errors import UserError
from feelscope.generation.vllm.process import GRACE, kill_group, spawn
from feelscope.generation.vllm.serving.flags import FlagRun
from feelscope.generation.watching import Watch


@dataclass(frozen=True)
class Service:
    """All that the server's process needs to know."""

    model: str
    revision: str
    template: str | None  # the model whose chat template it borrows
    name: str  # that clients ask for
    dtype: str
    watch: Watch
    stops: bool
    interventions: Sequence[Intervention]
    flags: FlagRun
    port: int
    options: Sequence[str]  # as on vLLM's command line
    check: Any  # the readings that the engine must give before it serves, or None


class WatchedServer(AbstractContextManager["WatchedServer"]):
    """A server that is accepting requests. Its log goes to stderr, without any secret."""

    url: str  # the base URL for a client
    flags: Path  # the run of the replies that crossed a limit

    def __init__(self, service: Service) -> None:
        self.flags = service.flags.folder
        # The server keeps its key, even if our own environment changes.
        self._secrets = [*secrets_among(service.options), os.getenv("VLLM_API_KEY", "")]
        self.process, self._pipe = spawn("feelscope.generation.vllm.serving.launch")
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self._copier.start()
        with ExitStack() as failing:
            failing.callback(self.close)
            with suppress(OSError):  # It has gone, and the next line says so.
                self._pipe.send_bytes(pickle.dumps(service))
            self.url = self._hear("cannot start")
            failing.pop_all()

    def wait(self) -> None:
        """Serve until interrupted. If the server ends by itself, this raises."""
        self._hear("has ended")

    def close(self) -> None:
        """Stop the server, and return once it and its engine are gone."""
        if self._pipe.closed:
            return
        self._pipe.close()  # at which it shuts down, as it does if we are killed
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(GRACE)
        finally:
            kill_group(self.process)
        self._copier.join(GRACE)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hear(self, failure: str) -> str:
        kind, value = "failed", "see its log above"
        with suppress(EOFError, OSError):
            kind, value = self._pipe.recv()
        if kind == "failed":
            raise UserError(f"The server {failure}: {hide(value, self._secrets).rstrip('.')}.")
        return value

    def _copy_output(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                with suppress(OSError, ValueError):  # The server must not wait for a closed log.
                    sys.stderr.write(hide(line.decode(errors="replace"), self._secrets))


def secrets_among(options: Sequence[str]) -> Iterator[str]:
    """The values of options such as --api-key, which may have several."""
    name = ""
    for value in options:
        if value.startswith("-"):
            name, _, value = value.partition("=")
        yield from filter(None, secrets_in({name: value}))
