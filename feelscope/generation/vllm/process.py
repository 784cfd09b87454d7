"""A generation engine in a process of its own.

When the process ends, the driver takes its GPU memory back, whatever the engine had cached or
leaked. Meanwhile the engine never waits for us to tokenise a turn or to write a conversation.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn, Protocol

from feelscope.credentials import hide
from feelscope.errors import UserError
from feelscope.generation.base import NotFinite

GLANCE = 0.02  # seconds that `step` waits, so that its caller can soon hand over more work
GRACE = 10  # seconds that an engine gets to shut down, before it is killed
NAN_LOGITS = "NaNs detected in logits"  # vLLM's words

log = logging.getLogger(__name__)


class Continuation(NamedTuple):
    """Asks for at most `cap` tokens after `ids`."""

    ticket: int
    ids: list[int]
    cap: int
    temperature: float
    seed: int
    limits: Sequence[Any] = ()  # for a watched engine


class Finished(NamedTuple):
    ticket: int
    ids: list[int]  # those sampled, with the stop token
    cached: int  # how many of the prompt's tokens were not computed again
    step: int  # how many steps the engine has taken in all
    readings: Any = None  # from a watched engine; the stop token has none


class Engine(Protocol):
    context: int

    def start(self, request: Continuation) -> None: ...
    def step(self) -> list[Finished]: ...
    def reset(self, interventions: Sequence[Any]) -> None: ...
    def close(self) -> None: ...


class EngineProcess:
    """Stands in for the engine that `make`, which is pickled, builds in the other process.

    That process writes to a log, which is kept only if it fails, and never holds the `secrets`.
    """

    def __init__(self, make: Callable[[], Engine], name: str, secrets: Iterable[str] = ()) -> None:
        self._name, self._ready, self._failed = name, False, False
        self._secrets, output = list(secrets), _new_log()
        self.log = Path(output.name)
        self.process, self._pipe = spawn(__name__)
        self._copier = threading.Thread(target=self._copy_output, args=(output,), daemon=True)
        self._copier.start()
        log.info("Starting %s. Its log is %s.", name, self.log)
        try:
            self._send("make", make)
            self.context: int = self._await("ready")
        except BaseException:
            self.close()
            raise
        self._ready = True

    def start(self, request: Continuation) -> None:
        self._send("start", request)

    def step(self) -> list[Finished]:
        """What has ended by now. The engine steps by itself for as long as it has work."""
        return self._receive()[1] or []

    def reset(self, interventions: Sequence[Any]) -> None:
        self._send("reset", list(interventions))
        self._await("reset")

    def close(self) -> None:
        """Stop the engine, and return once it and its own workers are gone."""
        if self._pipe.closed:
            return
        try:
            if self._ready and not self._failed:
                with suppress(OSError, subprocess.TimeoutExpired):
                    _send(self._pipe, "close", None)
                    self.process.wait(GRACE)
        finally:
            self._pipe.close()
            kill_group(self.process)
        self._copier.join(GRACE)
        if not self._failed:
            self.log.unlink(missing_ok=True)

    def _copy_output(self, output: Any) -> None:
        assert self.process.stdout
        with output, self.process.stdout as lines:
            for line in lines:
                with suppress(OSError):  # On a full disk, the engine must not wait for its log.
                    output.write(hide(line.decode(errors="replace"), self._secrets).encode())

    def _send(self, kind: str, value: Any) -> None:
        try:
            _send(self._pipe, kind, value)
        except OSError:
            self._await("failed")  # it has gone, and may have said why

    def _await(self, wanted: str) -> Any:
        """Wait for an answer of this kind. Replies that end in the meantime are dropped."""
        while True:
            kind, value = self._receive()
            if kind == wanted:
                return value

    def _receive(self) -> tuple[str | None, Any]:
        alive = self.process.poll() is None  # asked first, so that its last words are not missed
        with suppress(EOFError, OSError):
            if self._pipe.poll(GLANCE):
                kind, value = pickle.loads(self._pipe.recv_bytes())
                return self._fail(value) if kind == "failed" else (kind, value)
            if alive:
                return None, None
        code = self.process.wait()
        how = f"was killed by signal {-code}" if code < 0 else f"ended with the status {code}"
        self._fail(f"its process {how}")

    def _fail(self, cause: str) -> NoReturn:
        self._failed = True
        verb = "failed" if self._ready else "cannot start"
        kind = NotFinite if NAN_LOGITS in cause else UserError
        cause = " ".join(hide(cause, self._secrets).split())[:1000].rstrip(".")
        raise kind(f"{self._name} {verb}: {cause}. Its log is {self.log}.")


def spawn(module: str) -> tuple[subprocess.Popen[bytes], Connection]:
    """Start a process that calls the module's `serve` with its end of the pipe."""
    ours, theirs = Pipe()
    with theirs:
        # Not multiprocessing's own start, which would run an unguarded script a second time.
        code = f"from {module} import serve; serve({theirs.fileno()})"
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", code],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # one signal then reaches all that it starts
        )
    return process, ours


def log_folder() -> Path:
    """The folder of the logs. It is not in $TMPDIR, which a scheduler empties as a job fails."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "feelscope", "logs")


def _new_log() -> Any:
    folder = log_folder()
    folder.mkdir(parents=True, exist_ok=True)
    prefix = time.strftime("%Y%m%d-%H%M%S-")
    return tempfile.NamedTemporaryFile(
        buffering=0, dir=folder, prefix=prefix, suffix=".log", delete=False
    )


def kill_group(leader: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + GRACE  # a killed process that nobody reaps stays in its group
    with suppress(ProcessLookupError):
        while time.monotonic() < deadline:
            os.killpg(leader.pid, signal.SIGKILL)
            leader.wait()
            time.sleep(GLANCE)


def _send(pipe: Connection, kind: str, value: Any) -> None:
    # `Connection.send` would put tensors into shared memory.
    pipe.send_bytes(pickle.dumps((kind, value)))


def serve(descriptor: int) -> None:
    """Run the other process. One thread builds and steps the engine, as a stream is a thread's."""
    pipe, inbox = Connection(descriptor), SimpleQueue[bytes]()
    threading.Thread(target=_listen, args=(pipe, inbox), daemon=True).start()
    try:
        engine = pickle.loads(inbox.get())[1]()
        _send(pipe, "ready", engine.context)
        _work(engine, pipe, inbox)
        engine.close()
    except Exception as error:
        traceback.print_exc()
        _send(pipe, "failed", str(error).strip() or type(error).__name__)
    os._exit(0)  # tearing an interpreter of this size down takes seconds, and frees no more


def _listen(pipe: Connection, inbox: SimpleQueue[bytes]) -> None:
    with suppress(EOFError, OSError):
        while True:
            inbox.put(pipe.recv_bytes())
    os.killpg(0, signal.SIGKILL)  # our parent is gone, perhaps by kill -9


def _work(engine: Engine, pipe: Connection, inbox: SimpleQueue[bytes]) -> None:
    unfinished = 0
    while True:
        if unfinished and inbox.empty():
            if finished := engine.step():
                unfinished -= len(finished)
                _send(pipe, "finished", finished)
            continue
        kind, value = pickle.loads(inbox.get())
        if kind == "start":
            engine.start(value)
            unfinished += 1
        elif kind == "reset":
            engine.reset(value)
            unfinished = 0
            _send(pipe, "reset", None)
        else:
            return
