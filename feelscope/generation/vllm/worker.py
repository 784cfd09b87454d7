"""vLLM's worker, with our hooks for steering and for live readings.

The hooks go in as the model loads, before it is compiled and its CUDA graphs are captured. They
treat every token alike, so chunked prefill needs no care. Their numbers live in buffers that are
changed in place, which compiled code and captured graphs both see.
"""

import pickle
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.v1.worker.gpu_worker import Worker

from feelscope.engine.steering import TENSORS, Intervention
from feelscope.errors import UserError
from feelscope.generation.vllm import engine
from feelscope.generation.vllm.capture import ReadStep, StepProjector, hook_blocks, whole_state
from feelscope.generation.vllm.watched import received, require_watchable


class InterventionBuffers(nn.Module):
    """Room for one intervention. With all of its numbers at zero it changes nothing."""

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__()
        for name in ("value", *TENSORS):
            zeros = torch.zeros(1 if name == "value" else width, dtype=torch.float32, device=device)
            self.register_buffer(name, zeros, persistent=False)

    def fill(self, intervention: Intervention | None) -> None:
        for name, buffer in self.named_buffers():
            buffer.copy_(torch.as_tensor(getattr(intervention, name) if intervention else 0.0))

    def forward(self, state: Tensor) -> Tensor:
        numbers: list[Any] = [self.value, self.vector, self.direction, self.center]
        # Adding is a clamp with a zero direction, so one compiled graph serves both.
        return Intervention("clamp", "", 0, *numbers).apply(state)


def _steer(block: Any, _inputs: Any, output: Any) -> Any:
    hidden, residual = output if isinstance(output, tuple) else (output, None)
    state = whole_state(output)
    hidden = (hidden + (block.feelscope_slots(state) - state)).to(hidden.dtype)
    return (hidden, residual) if isinstance(output, tuple) else hidden


class Hooks:
    """A mixin that lets a vLLM worker steer its model, and read it."""

    unused_modules = engine.unused_modules  # A server can call a worker's functions only by name.

    def load_model(self: Any, **options: Any) -> None:
        hooks = self.vllm_config.additional_config
        if watched := hooks.get("feelscope_layers"):
            require_watchable(self.vllm_config)
        super().load_model(**options)  # type: ignore[misc]
        blocks, width = _blocks(self.get_model()), self.model_config.get_hidden_size()
        self.slots, self.projector = {}, None
        for layer, count in hooks.get("feelscope_slots", ()):
            self.slots[layer] = nn.Sequential(
                *(InterventionBuffers(width, self.device) for _ in range(count))
            )
            blocks[layer].feelscope_slots = self.slots[layer]
            blocks[layer].register_forward_hook(_steer)
        if watched:  # after the steering's hooks, so that these see what it did
            kept = hook_blocks([blocks[layer] for layer in watched], self.model_runner, width)
            # Under tensor parallelism every rank has the whole state, but only the first is heard.
            if self.is_driver_worker:
                self.projector = StepProjector(received()[0], kept)

    @torch.inference_mode()
    def sample_tokens(self: Any, grammar_output: Any) -> Any:
        sample = partial(super().sample_tokens, grammar_output)  # type: ignore[misc]
        if self.projector is None or self.model_runner.execute_model_state is None:
            return sample()
        return ReadStep(self.projector, self.model_runner, sample)

    @torch.inference_mode()
    def set_interventions(self: Any, pickled: bytes) -> None:
        """Take a list of interventions, as bytes, which pass between vLLM's processes whole."""
        interventions = pickle.loads(pickled)
        for layer, slots in self.slots.items():
            here = (x for x in interventions if x.layer == layer)
            for slot in slots:
                slot.fill(next(here, None))


def _blocks(model: nn.Module) -> Any:
    """The decoder's blocks, which a multimodal model nests under `language_model`."""
    modules = dict(model.named_modules())
    for name in ("model.layers", "language_model.model.layers", "model.language_model.layers"):
        if name in modules:
            return modules[name]
    raise UserError(f"Cannot find the blocks of {type(model).__name__}, to steer or read them.")


class HookedWorker(Hooks, Worker):
    pass
