"""A watched run's readings. RUN/live/ is laid out as a projections folder, with one set.

Each conversation's traces are a block, which is written before the conversation itself. So after a
kill no stored reply lacks its readings. The projections file is pooled from those blocks.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from feelscope.files import TEMPORARY
from feelscope.generation.backends import BackendSpec
from feelscope.generation.live_traces import live_block, live_settings
from feelscope.generation.watching import Watch
from feelscope.models.chat import Chat
from feelscope.ownership import require_own
from feelscope.reading.model_choice import describe
from feelscope.store.blocks import BlockPlan, BlockStore, Result
from feelscope.store.hdf5 import write_projections
from feelscope.store.layout import Layout
from feelscope.store.run import LIVE, Run
from feelscope.store.traces import Trace, traces_in
from feelscope.transcripts.conversations import Conversation, fingerprints
from feelscope.transcripts.positions import KINDS
from feelscope.transcripts.turns import Tokeniser

log = logging.getLogger(__name__)


class LiveStore:
    """Use it only while the run is locked, and has the settings of this job."""

    def __init__(self, run: Run, spec: BackendSpec, watch: Watch) -> None:
        self._run, self._spec, self._watch = run, spec, watch
        self._tokeniser = Tokeniser(Chat(spec.checkpoint), spec.checkpoint.context)

    def add(self, conversation: Conversation, readings: Mapping[int, np.ndarray]) -> None:
        block = live_block(self._tokeniser, conversation, readings)
        self._blocks.write(_name(conversation), block)

    def merge(self) -> None:
        """List the blocks of the run's conversations, and write the projections file."""
        run, folder = self._run, self._blocks.folder
        turns = {_name(x): len(x.sampled) for x in run.conversations()}
        held = {name: count for name, count in turns.items() if self._blocks.has(name)}
        if lost := len(turns) - len(held):
            message = "%d conversations in %s were edited, or have lost their live readings."
            log.warning(message, lost, run.folder)
        if not held:
            return
        require_own(run.live_path)
        for leftover in run.live_path.parent.rglob(TEMPORARY):
            leftover.unlink()
        label, rows = run.settings.get("label"), sum(held.values())
        plan = replace(self._blocks.plan, blocks=list(held), rows=rows, label=label)
        BlockStore(folder, plan).save_plan()
        write_projections(_PooledBlocks(folder, plan), run.live_path)

    @cached_property
    def _blocks(self) -> BlockStore:
        folder = Layout(self._run.live_path.parent).tokens(LIVE)
        if not (blocks := BlockStore.open(folder)):
            blocks = BlockStore(folder, BlockPlan(self._settings(), [], 0))
            blocks.save_plan()
        return blocks

    def _settings(self) -> dict[str, Any]:
        spec, run = self._spec, self._run.settings
        model = replace(describe(spec.checkpoint, spec.dtype, "transformers"), engine=spec.backend)
        parts = ["reply", "thought"] if run["sampling"]["thinking"] else ["reply"]
        # A prefill is not read, so a mean over the whole part cannot be had.
        poolings = ["end"] if run["wording"].get("prefill") else ["end", "mean"]
        pooled = {"positions": [f"{x}_{how}" for x in parts for how in poolings], "shuffles": 0}
        return model.settings | {"steering": run["steering"]} | live_settings(self._watch) | pooled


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


def _name(conversation: Conversation) -> str:
    """A block's name, which changes with the conversation's id and text."""
    return str(fingerprints(conversation)[-1])
