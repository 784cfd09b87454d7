"""Writing files so that a kill, a full disk or a second command cannot ruin them."""

import fcntl
import hashlib
import json
import os
import tomllib
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from feelscope.errors import Damaged, UserError

MAX_TEXT = 2**20  # bytes
LOCK = ".lock"
TEMPORARY = f".{'[0-9a-f]' * 8}-{'[0-9a-f]' * 32}.partial"
MAX_SOCKET_PATH = 107  # bytes, on Linux

Paths = str | Path | Iterable[str | Path]


def as_path(given: object, what: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        hint = " Write it with .save(path) first." * hasattr(given, "save")
        raise UserError(f"{what} must be a path, not {type(given).__name__}.{hint}")
    return Path(given)


def stamp_of(path: Path) -> tuple[int, ...]:
    """Numbers that change when the file is written to or replaced."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def as_paths(paths: Paths) -> list[Path]:
    """One path or several, as a list without repeats."""
    several = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    return list(dict.fromkeys(as_path(x, "Each file or folder") for x in several))


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary name; what is written there replaces `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = _temporary(path, uuid.uuid4().hex)
    try:
        with _writing(path):
            yield temporary
            _sync(temporary)
            temporary.replace(path)
            _sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def clear_partials(path: Path) -> None:
    """Remove what killed writers of this file have left. No other may be at work on it."""
    for leftover in path.parent.glob(_temporary(path, "*").name):
        leftover.unlink(missing_ok=True)


def _temporary(path: Path, writer: str) -> Path:
    return path.with_name(f".{digest(path.name)[:8]}-{writer}.partial")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Name `path` in the error of a failed write, which has no file or only the temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and (not error.filename or Path(str(error.filename)).match(TEMPORARY)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, content: bytes) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def read_stored(path: Path, remedy: str) -> dict[str, Any]:
    """Read a JSON object that we wrote. Anything else in its place is damage."""
    try:
        stored = read_json(path)
    except UserError as error:
        raise Damaged(path, f"not valid JSON: {error.__cause__}", remedy) from error
    if not isinstance(stored, dict):
        raise Damaged(path, "it holds no JSON object", remedy)
    return stored


def read_text(path: Path) -> str:
    """A small file that a user has written, such as a study or a template."""
    if path.stat().st_size > MAX_TEXT:
        raise UserError(f"{path} is over the limit of {MAX_TEXT >> 20} MiB for such a file.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}") from error


def socket_folder(variable: str, added: int) -> str:
    """Where a library should put sockets whose names add so many characters to the folder's.

    That is the folder in its own `variable`, or $TMPDIR, unless they would not fit there.
    """
    chosen = str(Path(os.environ.get(variable) or os.environ.get("TMPDIR") or "/tmp").absolute())
    return chosen if len(os.fsencode(chosen)) + added <= MAX_SOCKET_PATH else "/tmp"


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@contextmanager
def exclusive(path: Path, *, shared: bool = False, wait: bool = False) -> Iterator[None]:
    """Keep other commands off a folder or file. The system frees the lock when a process dies.

    Holders that all pass `shared` admit each other, and nobody else. With `wait`, none is refused.
    """
    lock = path / LOCK if path.is_dir() else path.with_name(f".{path.name}.lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    hurry = 0 if wait else fcntl.LOCK_NB
    with lock.open("a+") as handle:
        try:
            fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | hurry)
        except BlockingIOError:
            raise UserError(
                f"Another feelscope command is writing to {path}. Wait for it to end."
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot lock {lock}: {error.strerror}. Write to a disk that supports flock; "
                "Lustre must be mounted with that option."
            ) from error
        yield


@contextmanager
def locked_folder(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Make a folder if need be, and hold `exclusive` on it."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, but the output must be a folder.")
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder, shared=shared):
        try:
            yield
        except UserError:
            # A refused command leaves no empty folders, unless others may be about to use them.
            if new and not shared and [path.name for path in folder.iterdir()] == [LOCK]:
                (folder / LOCK).unlink()
                with suppress(OSError):
                    for path in new:
                        path.rmdir()
            raise


class Journal:
    """Append-only JSON Lines. A record counts once its newline is on the disk.

    One writer at a time: hold `exclusive` while appending.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.endswith(b"\n") and line.strip():
                    try:
                        yield json.loads(line)
                    except ValueError as error:
                        where = f"{self.path}, line {number}"
                        raise Damaged(
                            where, error, "Remove the line, and run the command again."
                        ) from error

    def append(self, *records: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with _writing(self.path), self.path.open("ab+") as file:
            file.truncate(whole_lines(file.fileno()))
            file.write(b"".join(json_line(record) for record in records))
            file.flush()
            os.fsync(file.fileno())


def json_line(record: dict[str, Any]) -> bytes:
    # A lone surrogate can only stand inside a string, where its backslash form is valid JSON.
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "backslashreplace") + b"\n"


def whole_lines(descriptor: int) -> int:
    """The length of a file without the torn line that a killed writer may have left."""
    stop = os.fstat(descriptor).st_size
    while stop:
        start = max(0, stop - 4096)
        newline = os.pread(descriptor, stop - start, start).rfind(b"\n")
        if newline >= 0:
            return start + newline + 1
        stop = start
    return 0
