"""Storing the live readings of each conversation that a watched run adds."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from feelscope.generation.backends import BackendSpec
from feelscope.generation.live_traces import live_block, live_settings
from feelscope.generation.watching import Watch
from feelscope.models.chat import Chat
from feelscope.reading.model_choice import describe
from feelscope.store.blocks import BlockPlan, BlockStore
from feelscope.store.live import block_name, live_folder, merge_live
from feelscope.store.run import Run
from feelscope.transcripts.conversations import Conversation
from feelscope.transcripts.turns import Tokeniser


class LiveStore:
    """Use it only while the run is locked, and has the settings of this job."""

    def __init__(self, run: Run, spec: BackendSpec, watch: Watch) -> None:
        self._run, self._spec, self._watch = run, spec, watch
        self._tokeniser = Tokeniser(Chat(spec.checkpoint), spec.checkpoint.context)

    def add(self, conversation: Conversation, readings: Mapping[int, np.ndarray]) -> None:
        block = live_block(self._tokeniser, conversation, readings)
        self._blocks.write(block_name(conversation), block)

    def merge(self) -> None:
        merge_live(self._run)

    @cached_property
    def _blocks(self) -> BlockStore:
        folder = live_folder(self._run)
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
