"""A folder of immutable block files, the plan that lists them, and the bytes they will take.

A block's name hashes text and not tokens, so listing the missing ones needs no model. A name must
never change for stored work, and `tests/transcripts/test_hashes.py` pins them.
"""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from feelscope.errors import Damaged
from feelscope.files import TEMPORARY, atomic_path, digest, read_stored, write_json
from feelscope.ownership import BLOCK_FILES, is_own
from feelscope.settings import require_format
from feelscope.transcripts.positions import POSITIONS

FORMAT = 3
PLAN = "plan.json"
FLOAT = 4  # bytes
REDO = "Delete it, and run `feelscope project` again."
MARKED = "marked"  # among kept states, if there are any: the rows whose plain reply has markup


class RowLabels(NamedTuple):
    """The labels of one reply."""

    conversation: str
    turn: int
    branch: str
    prompt_tokens: int
    reply_tokens: int
    status: str
    fingerprint: int  # of the text so far; 0 for a what-if


class Result(NamedTuple):
    """What a block file holds."""

    rows: list[RowLabels]
    arrays: dict[str, np.ndarray]


@dataclass(frozen=True)
class BlockPlan:
    settings: dict[str, Any]  # all that changes the numbers, the conversations aside
    blocks: list[str]  # a digest of each block's conversations, in the source's order
    rows: int
    shards: int = 1
    branches: str | None = None  # a hash of the what-ifs that the blocks were made with
    label: str | None = None  # the reader's name in reports

    @property
    def positions(self) -> list[str]:
        return self.settings.get("positions", list(POSITIONS))

    @property
    def format(self) -> int:
        """The oldest format that can hold the plan."""
        if self.label:
            return 3
        return 2 if {"positions", "traces"} & self.settings.keys() else 1


@dataclass(frozen=True)
class BlockStore:
    folder: Path
    plan: BlockPlan

    @classmethod
    def open(cls, folder: Path) -> "BlockStore | None":
        path = folder / PLAN
        if not path.exists():
            return None
        stored = read_stored(path, REDO)
        require_format(stored.pop("format", None), FORMAT, path)
        try:
            return cls(folder, BlockPlan(**stored))
        except TypeError as error:
            raise Damaged(path, error, REDO) from error

    def save_plan(self) -> None:
        stored = {key: value for key, value in vars(self.plan).items() if value is not None}
        write_json(self.folder / PLAN, {"format": self.plan.format} | stored)

    def path(self, block: str) -> Path:
        """A block's file. Its name covers the settings, so other results cannot be mixed in."""
        return self.folder / f"{digest([block, self.plan.settings])}.safetensors"

    def has(self, block: str) -> bool:
        return self.path(block).exists()

    def missing(self) -> list[int]:
        return [n for n, block in enumerate(self.plan.blocks) if not self.has(block)]

    def write(self, block: str, result: Result) -> None:
        metadata = {"rows": json.dumps(result.rows), "settings": json.dumps(self.plan.settings)}
        metadata["checksums"] = json.dumps({k: _checksum(x) for k, x in result.arrays.items()})
        with atomic_path(self.path(block)) as temporary:
            temporary.write_bytes(save(result.arrays, metadata))

    def read(self, block: str, names: list[str] | None = None) -> Result:
        path = self.path(block)
        try:
            with safe_open(path, "numpy") as file:
                rows = [RowLabels(*row) for row in json.loads(file.metadata()["rows"])]
                held = file.keys()
                wanted = held if names is None else [x for x in names if x != MARKED or x in held]
                arrays = {name: file.get_tensor(name) for name in wanted}
                checksums = json.loads(file.metadata().get("checksums", "{}"))  # old ones have none
        except SafetensorError as error:
            raise Damaged(path, error, REDO) from error
        for name in checksums.keys() & arrays.keys():
            if _checksum(arrays[name]) != checksums[name]:
                raise Damaged(path, f"the checksum of `{name}` is wrong", REDO)
        return Result(rows, arrays)

    def strays(self) -> list[Path]:
        """Block files that the plan does not list."""
        unlisted = set(self.folder.glob(BLOCK_FILES)) - set(map(self.path, self.plan.blocks))
        return sorted(filter(is_own, unlisted))

    def prune(self) -> None:
        """Delete stray and temporary files. The folder must be locked against other commands."""
        for path in [*self.strays(), *self.folder.glob(TEMPORARY)]:
            path.unlink()

    def discard_damaged(self) -> None:
        for block in filter(self.has, self.plan.blocks):
            try:
                self.read(block)
            except Damaged:
                self.path(block).unlink(missing_ok=True)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def settings_of(block_file: Path) -> dict[str, Any]:
    with safe_open(block_file, "numpy") as file:
        return json.loads(file.metadata()["settings"])


def state_name(layer: int) -> str:
    """The name of a layer's array among kept states."""
    return f"layer.{layer}"


def projection_bytes(readings: float, layers: int, directions: int, shuffles: int) -> int:
    """The size of so many readings. A reading is one row at one position, with its norms."""
    return round(FLOAT * readings * (layers * (directions + 1) + shuffles))


def state_bytes(rows: float, replies: float, positions: int, layers: int, hidden: int) -> int:
    """The size of kept states. A row with no reply, such as a what-if, has only one position."""
    return round(FLOAT * (rows + replies * (positions - 1)) * layers * hidden)


def trace_bytes(tokens: float, layers: int, directions: int) -> int:
    return round(FLOAT * tokens * layers * directions)
