"""The gated activation of an MLP: the torch reference."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "silu": torch.ops.aten.silu_,
}


def gated(both: Tensor, activation: str) -> Tensor:
    """activation(gate) * up for both [T, 2I], written over the gate half and returned as a view.

    In bfloat16 the activation is rounded before the product, as transformers rounds it: a float32
    copy of the widest tensor in the layer would cost more than the arithmetic.
    """
    gate, up = both.chunk(2, dim=1)
    return _IN_PLACE[activation](gate).mul_(up)


def gate_up(
    x: Tensor,
    weight: Tensor,
    activation: str,
    product: Callable[[Tensor, Tensor], Tensor] = torch.mm,
) -> Tensor:
    """`gated` of x [T, H] times weight [H, 2I]. `product` multiplies, unless a kernel does both."""
    return gated(product(x, weight), activation)
