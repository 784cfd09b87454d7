"""Comparing every layer with transformers, on a user's own weights and hardware."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feelscope.engine.checkpoint import Checkpoint
from feelscope.engine.device import DTYPES, default_device
from feelscope.engine.forest import make_packs
from feelscope.engine.model import Model

FLOAT32_TOLERANCE = 1e-3


class LayerError(NamedTuple):
    layer: int
    error: float  # relative L2, against transformers in float32
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def last_path_states(model: Model, sequences: Sequence[Sequence[int]]) -> Tensor:
    """[layer, token, hidden] of the last sequence, which is read in one forest with the others."""
    (pack,) = make_packs(sequences, 2**30)
    path = torch.from_numpy(pack.paths[len(sequences) - 1])
    return torch.stack([states.cpu()[path].float() for _, states in model.run(pack)])


def compare_layers(
    ours: Tensor, checkpoint: Checkpoint, ids: Sequence[int], dtype: str, has_experts: bool
) -> list[LayerError]:
    """In float32 the worst token counts. In bfloat16 the mean does, and it may be twice that of
    transformers in bfloat16."""
    exact = _transformers_states(checkpoint, ids, DTYPES[dtype], torch.float32)

    def errors(states: Tensor) -> Tensor:
        return (states - exact).norm(dim=-1) / exact.norm(dim=-1)

    if dtype == "float32":
        # A near tie in a router can send a rare token to another expert, on either side.
        found = errors(ours).quantile(0.99 if has_experts else 1.0, dim=1)
        allowed = torch.full_like(found, FLOAT32_TOLERANCE)
    else:
        theirs = _transformers_states(checkpoint, ids, DTYPES[dtype], DTYPES[dtype])
        found, allowed = errors(ours).mean(dim=1), 2 * errors(theirs).mean(dim=1)
    pairs = zip(found.tolist(), allowed.tolist(), strict=True)
    return [LayerError(layer, *pair) for layer, pair in enumerate(pairs)]


def _transformers_states(
    checkpoint: Checkpoint, ids: Sequence[int], stored: torch.dtype, computed: torch.dtype
) -> Tensor:
    """One block at a time is on the device, so a model too big for it in float32 still runs."""
    from transformers import AutoModelForCausalLM

    device, states = default_device(), []
    decoder: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=stored, attn_implementation="eager", trust_remote_code=False
    ).get_decoder()

    def fetch(block: torch.nn.Module, _: Any) -> None:
        block.to(device, computed)

    def record(block: torch.nn.Module, _: Any, output: Tensor) -> None:
        states.append(output[0].float().cpu())
        block.to("meta")

    for block in decoder.layers:
        block.register_forward_pre_hook(fetch)
        block.register_forward_hook(record)
    decoder.embed_tokens.to(device, computed)
    decoder.norm.to(device, computed)
    with torch.no_grad():
        decoder(torch.tensor([ids], device=device), use_cache=False)
    return torch.stack(states)
