"""Per-head norms and rotary positions on the fused Q|K|V product: the torch reference."""

import torch
from torch import Tensor

from feelscope.kernels.norm import inverse_rms


def qk_rope(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    heads: int,
    kv_heads: int,
    q_gain: Tensor | None,
    k_gain: Tensor | None,
    norm_v: bool,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise and rotate Q and K in place; returns q, k and v as [T, heads, D] views of qkv.

    If qkv has no V columns, V is a new tensor made from the raw K. cos and sin are float32
    [T, D/2], and coordinate j pairs with j + D/2.
    """
    slots = qkv.unflatten(1, (-1, 2 * cos.shape[1]))
    qk, v = slots[:, : heads + kv_heads], slots[:, heads + kv_heads :]
    if not v.shape[1]:
        v = qk[:, heads:].clone()
    if norm_v:
        torch.mul(v, inverse_rms(v.float(), eps), out=v)
    wide = qk.float()
    for part, gain in (wide[:, :heads], q_gain), (wide[:, heads:], k_gain):
        if gain is not None:
            part.mul_(inverse_rms(part, eps)).mul_(gain)
    _rotate(wide, cos[:, None], sin[:, None])
    qk.copy_(wide)
    return qk[:, :heads], qk[:, heads:], v


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    first, second = x.chunk(2, dim=-1)
    carried = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    torch.addcmul(carried, second, cos, out=second)
