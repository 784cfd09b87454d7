"""The states of all that a model wrote in each reply, which stay on the disk until needed."""

import logging
import shutil
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.filesize import decimal

from feelscope.engine.pooling import LAST, MEAN
from feelscope.errors import UserError
from feelscope.reading.on_demand import ReaderOnDemand
from feelscope.reading.source import Source
from feelscope.store.blocks import MARKED, BlockStore, RowLabels, state_bytes
from feelscope.store.states import layer_states, read_kept
from feelscope.transcripts.positions import WRITTEN

ENDINGS = {MEAN: "mean", LAST: "end"}  # of the position that holds each pooling
KEEP = "`project --keep-states --at written_mean,written_end` keeps all that a probe reads"

Turns = Mapping[tuple[str, int], bool]  # by conversation and turn: whether it is all speech

log = logging.getLogger(__name__)


class StoredReply(NamedTuple):
    """Where one reply's states are."""

    store: BlockStore
    block: str
    part: str  # the first word of its positions
    number: int  # in the block
    row: RowLabels


Stored = dict[tuple[str, int], StoredReply]


def was_read(row: RowLabels) -> bool:
    """Whether a row has a reply that the model read to its end."""
    return row.reply_tokens > 0 and row.status != "too_long" and not row.branch


def find_stored(
    stores: Iterable[BlockStore],
    blocks: Sequence[str],
    wanted: Turns,
    layers: Iterable[int],
    poolings: Sequence[str],
) -> Stored:
    """The wanted replies that these stores have. Where a model only spoke, what it said will do."""
    found: Stored = {}
    for store in (x for x in stores if set(layers) <= set(x.plan.settings["layers"])):
        for part in (WRITTEN, "reply"):
            if not {f"{part}_{ENDINGS[x]}" for x in poolings} <= set(store.plan.positions):
                continue
            for block in filter(store.has, blocks):
                rows, arrays = store.read(block, [MARKED])
                for number, row in enumerate(rows):
                    place, bare = (row.conversation, row.turn), number not in arrays.get(MARKED, ())
                    # A stopped reply may have begun a call, which its message does not show.
                    fits = part == WRITTEN or (
                        wanted.get(place) and bare and row.status != "stopped"
                    )
                    if not row.branch and place in wanted and fits:
                        found.setdefault(place, StoredReply(store, block, part, number, row))
    return found


def store_anew(
    reader: ReaderOnDemand,
    source: Source,
    wanted: Turns,
    layers: list[int],
    poolings: Sequence[str],
    scratch: Path,
) -> Stored:
    """Have the model read the wanted replies into a scratch folder."""
    part = source.part({conversation for conversation, _ in wanted})
    rows = sum(size.rows for size in part.sizes)
    needed = state_bytes(rows, rows, len(poolings), len(layers), reader.described.hidden)
    if needed > (free := shutil.disk_usage(scratch).free):
        raise UserError(
            f"The states need {decimal(needed)} of disk for a while, and {scratch.parent} has "
            f"{decimal(free)} free. Choose fewer --layers."
        )
    why = f"{len(wanted):,} replies of {source.path} have no kept states that fit: {KEEP}"
    if reader.kept(source):
        log.info("The model reads, because %s.", why)
    positions = [f"{WRITTEN}_{ENDINGS[x]}" for x in poolings]
    store = reader.loaded(max(layers) + 1, why).keep_states(part, scratch, layers, positions)
    return find_stored([store], part.digests, wanted, layers, poolings)


def states_of(replies: Sequence[StoredReply], layer: int, pooling: str) -> np.ndarray:
    """The replies' states at one layer, as [reply, hidden]."""
    states = np.empty((len(replies), replies[0].store.plan.settings["hidden"]), np.float32)
    start = 0
    for (store, block, part), together in groupby(replies, lambda x: x[:3]):
        numbers, positions = [x.number for x in together], store.plan.positions
        found = layer_states(read_kept(store, block, [layer]), layer, len(positions))
        column = positions.index(f"{part}_{ENDINGS[pooling]}")
        states[start : (start := start + len(numbers))] = found[numbers, column]
    return states
