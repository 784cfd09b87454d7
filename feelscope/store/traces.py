"""Reading per-token projections, which are too big to merge and stay in block files."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feelscope.errors import UserError
from feelscope.settings import differences
from feelscope.store.blocks import BlockStore, Result, RowLabels
from feelscope.store.hdf5 import open_projections, stored_settings
from feelscope.store.layout import Layout
from feelscope.transcripts.positions import KINDS

REPLY = KINDS.index("reply")

log = logging.getLogger(__name__)


class Trace(NamedTuple):
    """One turn's tokens."""

    conversation: str
    turn: int
    pieces: list[str]  # the text of each
    layers: list[int]
    values: np.ndarray  # [token, layer, direction]
    kinds: np.ndarray  # each one's place in KINDS
    ids: np.ndarray
    states: np.ndarray | None = None  # [token, layer, hidden], in a reader's trace that has them
    row: RowLabels | None = None


def trace_block_store(path: Path) -> BlockStore | None:
    """Where `project --tokens` stored the traces that go with a projections file, if it did."""
    block_store = BlockStore.open(Layout(path.parent).tokens(path.stem))
    if block_store is None:
        return None
    common = {k: x for k, x in block_store.plan.settings.items() if k not in ("layers", "traces")}
    # The traces may be left from before the file was overwritten.
    return None if differences(stored_settings(path), common) else block_store


def require_traces(path: Path) -> BlockStore:
    with open_projections(path):  # for its messages
        block_store = trace_block_store(path)
    if block_store is None:
        raise UserError(f"{path} has no traces. `feelscope project --tokens LAYER` stores them.")
    projected = BlockStore.open(Layout(path.parent).blocks(path.stem))
    if block_store.missing() or (projected and projected.plan.rows > block_store.plan.rows):
        log.warning("Some rows of %s have no traces. `project --tokens` adds them.", path)
    return block_store


def read_turns(path: Path, left_out: Sequence[int] | np.ndarray = ()) -> Iterator[Trace]:
    if (block_store := trace_block_store(path)) is None:
        return
    with open_projections(path) as file:
        # A reply may have been changed since it was traced.
        current = set(np.delete(file["fingerprint"][:], list(left_out)).tolist())
    for block in filter(block_store.has, block_store.plan.blocks):
        result = block_store.read(block)
        traces = traces_in(result, block_store.plan.settings["layers"])
        for row, trace in zip(result.rows, traces, strict=True):
            if trace.pieces and row.fingerprint in current:
                yield trace


def traces_in(result: Result, layers: list[int]) -> Iterator[Trace]:
    """Yield a trace for each of a block's rows. Format 1 traced only replies, and kept no ids."""
    rows, arrays = result
    count, start = len(arrays["tokens"]), 0
    kinds = arrays.get("kinds", np.full(count, REPLY, np.uint8))
    ids = arrays.get("ids", np.full(count, -1, np.int32))
    for row, pieces in zip(rows, json.loads(arrays["pieces"].tobytes()), strict=True):
        own = slice(start, start := start + len(pieces))
        found = arrays["tokens"][own], kinds[own], ids[own]
        states = arrays["states"][own] if "states" in arrays else None
        yield Trace(row.conversation, row.turn, pieces, layers, *found, states, row)
