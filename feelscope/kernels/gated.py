"""The gated activation of an MLP: the torch reference."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "silu": torch.ops.aten.silu_,
}


def gated(gate_up: Tensor, activation: str) -> Tensor:
    """activation(gate) * up for gate_up [T, 2I], written over the gate half and returned as a view.

    In bfloat16 the activation is rounded before the product, as transformers rounds it: a float32
    copy of the widest tensor in the layer would cost more than the arithmetic.
    """
    gate, up = gate_up.chunk(2, dim=1)
    return _IN_PLACE[activation](gate).mul_(up)
