"""Live readings inside vLLM's worker.

A step samples from each request's last row, which is the token that it sampled the step before.
That holds after a preemption or a cache hit too, so only those rows are read. Inside the compiled
graph each watched block copies them to a static buffer. After it, one product projects them all.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import stream

from feelscope.device import download
from feelscope.generation.watching import Watch


def _keep_rows(state: Tensor, rows: Tensor, kept: Tensor) -> None:
    count = min(len(state), len(kept))  # a step has no more requests than tokens
    torch.index_select(state, 0, rows[:count], out=kept[:count])


# An op of our own, because the compiler would specialise the graph on that `min`.
direct_register_custom_op("feelscope_keep_rows", _keep_rows, ["kept"], lambda *_, **__: None)


def whole_state(output: Any) -> Tensor:
    """A block's output is its state whole, or (state, None), or two parts that sum to it."""
    hidden, residual = output if isinstance(output, tuple) else (output, None)
    state: Tensor = hidden.float() if residual is None else hidden.float() + residual.float()
    return state


def _keep_last_rows(block: Any, _inputs: Any, output: Any) -> None:
    state = whole_state(output).flatten(0, -2)
    rows = (block.feelscope_starts[1:] - 1).clamp(0, state.shape[0] - 1)
    torch.ops.vllm.feelscope_keep_rows(state, rows, block.feelscope_kept)


def hook_blocks(blocks: list[nn.Module], runner: Any, width: int) -> Tensor:
    """Hook the blocks. Each step leaves its states in the result, [block, request, hidden]."""
    shape = len(blocks), runner.max_num_reqs, width
    kept = torch.full(shape, torch.nan, dtype=torch.float32, device=runner.device)
    for block, own in zip(blocks, kept, strict=True):
        # The same memory, but not as a view, so the compiler sees no inputs that alias each other.
        block.feelscope_kept = torch.from_dlpack(own)
        # vLLM's own static buffer of where each request's rows begin. Every step refills it.
        block.feelscope_starts = runner.input_buffers.query_start_loc
        block.register_forward_hook(_keep_last_rows)
    return kept


class StepProjector:
    """Projects the states that a step has kept."""

    def __init__(self, watch: Watch, kept: Tensor) -> None:
        arrays = zip(*map(watch.directions.at, watch.layers), strict=True)
        directions, centers = (torch.from_numpy(np.stack(x)).to(kept) for x in arrays)
        self._kept, self._directions, self._centers = kept, directions.mT, centers[:, None]

    def project(self, requests: int) -> Tensor:
        """The readings, [request, layer, direction]."""
        readings = self._kept[:, :requests].sub_(self._centers) @ self._directions
        # If a later step fails to write a row, it then reads as NaN, and not as an old token.
        self._kept[..., 0].fill_(torch.nan)
        return readings.transpose(0, 1).contiguous()


class ReadStep(AsyncModelRunnerOutput):
    """Samples a step, and adds its readings to its output. Neither waits for the device."""

    def __init__(self, projector: StepProjector, runner: Any, sample: Callable[[], Any]) -> None:
        # The tensor is held, or its memory might be used again while the other stream reads it.
        self._readings = projector.project(runner.execute_model_state.input_batch.num_reqs)
        runner.output_copy_stream.wait_stream(runner.main_stream)
        with stream(runner.output_copy_stream, runner.main_stream):
            self._wait = download(self._readings)
        self._step = sample()

    def get_output(self) -> Any:
        output = self._step.get_output()
        output.aux_output_connector_output = self._wait()  # in the order of its `req_ids`
        return output

    def get_kv_connector_output(self) -> Any:
        return self._step.get_kv_connector_output()
