"""A watched run's readings. RUN/live/ is laid out as a projections folder, with one set.

Each conversation's traces are a block, which is written before the conversation itself. So after a
kill no stored reply lacks its readings. The projections file is pooled from those blocks.
"""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from feelscope.files import TEMPORARY
from feelscope.ownership import require_own
from feelscope.store.blocks import BlockStore, Result
from feelscope.store.hdf5 import write_projections
from feelscope.store.layout import Layout
from feelscope.store.run import LIVE, Run
from feelscope.store.traces import Trace, traces_in
from feelscope.transcripts.conversations import Conversation, fingerprints
from feelscope.transcripts.positions import KINDS

log = logging.getLogger(__name__)


def live_folder(run: Run) -> Path:
    """The folder of a run's live blocks."""
    return Layout(run.live_path.parent).tokens(LIVE)


def block_name(conversation: Conversation) -> str:
    """A block's name, which changes with the conversation's id and text."""
    return str(fingerprints(conversation)[-1])


def merge_live(run: Run) -> list[Path]:
    """List the blocks of a locked run's conversations, and write the projections file."""
    if not (blocks := BlockStore.open(live_folder(run))):
        return []
    turns = {block_name(x): len(x.sampled) for x in run.conversations()}
    held = {name: count for name, count in turns.items() if blocks.has(name)}
    if lost := len(turns) - len(held):
        message = "%d conversations in %s were edited, or have lost their live readings."
        log.warning(message, lost, run.folder)
    if not held:
        return []
    require_own(run.live_path)
    for leftover in run.live_path.parent.rglob(TEMPORARY):
        leftover.unlink()
    label, rows = run.settings.get("label"), sum(held.values())
    plan = replace(blocks.plan, blocks=list(held), rows=rows, label=label)
    pooled = _PooledBlocks(blocks.folder, plan)
    pooled.save_plan()
    write_projections(pooled, run.live_path)
    return [run.live_path]


class _PooledBlocks(BlockStore):
    """Reads blocks of traces as blocks of projections. A mean state reads as the mean reading."""

    def read(self, block: str, names: list[str] | None = None) -> Result:
        traced, positions = super().read(block), self.plan.positions
        traces = traces_in(traced, self.plan.settings["layers"])
        values = np.array([[_pooled(trace, at) for at in positions] for trace in traces])
        norms = np.full(values.shape[:3], np.nan)  # the states never left the device
        return Result(traced.rows, {"projections": values, "norms": norms})


def _pooled(trace: Trace, position: str) -> np.ndarray:
    part, _, how = position.partition("_")
    values = trace.values[trace.kinds == KINDS.index(part)]
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    return values[-1] if how == "end" else values.mean(0, dtype=np.float64)
