"""Generation in this process, with transformers' layers or with those of a reader."""

import gc
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from feelscope.device import DTYPES, default_device, free_memory
from feelscope.engine.forward import ForwardPass
from feelscope.engine.steering import Intervention
from feelscope.engine.transformers_pass.loading import use_our_products
from feelscope.engine.transformers_pass.model import TransformersPass
from feelscope.errors import UserError
from feelscope.generation.local.batcher import Batcher, Generation
from feelscope.generation.local.live_tap import LiveTap
from feelscope.generation.local.native import NativeBatcher
from feelscope.generation.local.one_at_a_time import OneAtATime, can_batch
from feelscope.generation.local.slots import ATTENTION
from feelscope.generation.token_backend import LocalBackend, SampledReply
from feelscope.generation.watching import Watch
from feelscope.models.checkpoint import Checkpoint
from feelscope.models.transformers_model import find_blocks, load_pretrained, state_in

log = logging.getLogger(__name__)


class TransformersBackend(LocalBackend):
    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: str,
        *,
        interventions: Sequence[Intervention] = (),
        concurrency: int,
        loaded: ForwardPass | None = None,
        watch: Watch | None = None,
    ) -> None:
        """With `loaded`, it generates on that model's weights and loads none."""
        super().__init__(checkpoint, concurrency, watch)
        self._batcher = _borrow(loaded, checkpoint) if loaded else _load(checkpoint, dtype)
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self.steer(interventions)

    def close(self) -> None:
        self._batcher = Batcher(None, ())
        gc.collect()  # transformers' modules refer to each other
        free_memory()

    def _start(self, ticket: int, ids: list[int], cap: int, temperature: float, seed: int) -> None:
        row = Generation(ticket, ids, cap, temperature, seed)
        if self.watching:
            row.gate, row.on_token = self.watching.gate(), self._open[ticket].request.on_token
        self._batcher.add(row)

    def _step(self) -> list[SampledReply]:
        self.steps += 1
        rows = self._batcher.step()
        return [SampledReply(x.ticket, x.ids[x.start :], self._readings_of(x)) for x in rows]

    def _readings_of(self, row: Generation) -> np.ndarray | None:
        if not self.watching:
            return None
        shape = -1, len(self.watching.layers), len(self.watching.directions.names)
        return np.array(row.readings, np.float32).reshape(shape)  # there may be none

    def _reset(self, interventions: Sequence[Intervention]) -> None:
        model = self._batcher.model
        self._batcher.clear()
        self._batcher.tap = tap = LiveTap(self.watching, model.device) if self.watching else None
        if isinstance(self._batcher, NativeBatcher):
            self._batcher.steer(interventions)
            return
        for hook in self._hooks:
            hook.remove()
        hooks = [(x.layer, partial(_after_block, x.to(model.device))) for x in interventions]
        if tap:  # Hooks run in order, so it reads the steered state.
            hooks += [(layer, partial(tap.after_block, layer)) for layer in tap.layers]
        _, blocks = find_blocks(model, self.checkpoint) if hooks else ("", nn.ModuleList())
        self._hooks = [blocks[layer].register_forward_hook(hook) for layer, hook in hooks]


def _after_block(intervention: Intervention, _block: Any, _inputs: Any, output: Any) -> None:
    state = state_in(output)
    state.copy_(intervention.apply(state.flatten(2)).view(state.shape))


def _load(checkpoint: Checkpoint, dtype: str) -> Batcher:
    try:
        model = load_pretrained(checkpoint, DTYPES[dtype], default_device())
    except torch.OutOfMemoryError:
        raise UserError(
            f"The weights of {checkpoint.name} do not fit in the GPU's free memory. "
            "Use --backend vllm, with tensor_parallel_size in --vllm-args."
        ) from None
    return _batcher(model, checkpoint)


def _borrow(loaded: ForwardPass, checkpoint: Checkpoint) -> Batcher:
    if loaded.streamed:
        raise UserError(
            f"The weights of {checkpoint.name} stream from the disk, so each new token would read "
            "them all. Generate by the model's name, with --backend vllm or a server."
        )
    if isinstance(loaded, TransformersPass):
        return _batcher(loaded.plain_modules(), checkpoint)
    return NativeBatcher(loaded, checkpoint.stop_ids)


def _batcher(model: Any, checkpoint: Checkpoint) -> Batcher:
    if model.device.type == "cpu" and not checkpoint.quantization:
        use_our_products(model)
    if can_batch(model, checkpoint):
        model.set_attn_implementation(ATTENTION)
        return Batcher(model, checkpoint.stop_ids)
    log.info("%s writes one reply at a time here. --backend vllm is faster.", checkpoint.name)
    return OneAtATime(model, checkpoint.stop_ids)
