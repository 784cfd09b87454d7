"""Results in memory from a run's kept states, in place of a forward pass."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feelscope.engine.directions import Directions
from feelscope.engine.taps import DeviceDirections
from feelscope.errors import Damaged
from feelscope.kernels.registry import load_kernels
from feelscope.reading.model_choice import USUAL, ReadingModel
from feelscope.reading.outputs import Output
from feelscope.reading.projector import Done, reproject
from feelscope.reading.source import Source
from feelscope.settings import differences
from feelscope.store.blocks import BlockPlan, BlockStore, Result, state_name
from feelscope.store.layout import Layout

REJECTED = "The template could not express it when its states were kept."
INSTEAD = "%s The model reads in its place."

log = logging.getLogger(__name__)


def from_kept_states(
    source: Source, reader: ReadingModel, outputs: list[Output], directions: Directions | None
) -> Iterator[tuple[str, Done]]:
    """The digest and the results of each block whose states this reader kept in the run.

    A block is found by a hash of its conversations, so one with an edit is never among them.
    """
    wanted, left = outputs[0].block_store.plan, set(source.digests)
    for kept in kept_stores(source):
        if not _serves(kept.plan, wanted, reader, source):
            continue
        try:
            on_cpu = load_kernels("torch"), torch.device("cpu")
            probe = DeviceDirections(directions, *on_cpu) if directions else None
            for block in sorted(filter(kept.has, left)):
                results = [
                    reproject(kept, block, probe, x)
                    if probe and x.kind == "projections"
                    else _states(kept, block, x)
                    for x in outputs
                ]
                rejected = (x.conversation for x in results[0].rows if x.status == "rejected")
                yield block, Done(results, 0, dict.fromkeys(rejected, REJECTED))
                left.remove(block)
        except Damaged as error:
            log.warning(INSTEAD, error)


def kept_stores(source: Source) -> Iterator[BlockStore]:
    """Every reader's kept states, in the places where `project` puts them by default."""
    parents = [source.origin.projections_folder] if source.origin else []
    parents += [Path("projections", source.name)] * (not source.run and source.path.exists())
    for folder in (x for parent in parents for x in sorted(parent.glob("*/"))):
        try:
            if kept := BlockStore.open(Layout(folder).states):
                yield kept
        except Damaged as error:
            log.warning(INSTEAD, error)


def kept_by(kept: BlockPlan, reader: ReadingModel, source: Source, steering: list[Any]) -> bool:
    """Weights are known by their revision, so a folder that was moved is still the same reader."""
    then = replace(reader, model=kept.settings["model"])
    return (
        not differences(USUAL | kept.settings, USUAL | then.settings | {"steering": steering})
        and then.own(source) == reader.own(source)  # which decides whether sampled ids are read
    )


def _serves(kept: BlockPlan, wanted: BlockPlan, reader: ReadingModel, source: Source) -> bool:
    return (
        kept_by(kept, reader, source, wanted.settings["steering"])
        and set(kept.settings["layers"]) >= set(wanted.settings["layers"])
        and set(kept.positions) >= set(wanted.positions)
    )


def _states(kept: BlockStore, block: str, output: Output) -> Result:
    """A block's states at the output's layers and positions, as a pass would have given them."""
    rows, arrays = kept.read(block, ["slots", *map(state_name, output.layers)])
    at, has = output.positions, kept.plan.positions
    row, position = np.divmod(arrays["slots"], len(has))
    column = np.array([at.index(name) if name in at else -1 for name in has])[position]
    arrays["slots"] = row * len(at) + column
    return Result(rows, {name: x[column >= 0] for name, x in arrays.items()})
