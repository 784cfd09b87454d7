"""Attention over a forest with torch's fused operators: the reference, and the CPU's fast path."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from feelscope.kernels.chunks import Chunk, plan_chunks
from feelscope.kernels.mask import ForestMask

# The one fused CPU operator that also returns each row's log-sum-exp.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: ForestMask, *, window: int | None, scale: float
) -> Tensor:
    """softmax(scale * q·k) · v over the keys each token sees, as [T, heads * D].

    q is [T, heads, D], k and v are [T, kv_heads, D]; consecutive query heads share a K/V head.
    """
    tokens, heads, dim = q.shape
    kv_heads = k.shape[1]
    out = q.new_empty(tokens, heads * dim)
    # Both as [kv_heads, group, T, D].
    queries = q.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
    results = out.view(tokens, kv_heads, heads // kv_heads, dim).permute(1, 2, 0, 3)
    attend, size = (_in_two_parts, 256) if q.is_cpu else (_masked, 1024)
    for chunk in mask.plan(plan_chunks, window, size):
        keys, values = (x.index_select(0, chunk.keys).transpose(0, 1)[:, None] for x in (k, v))
        results[:, :, chunk.rows] = attend(queries[:, :, chunk.rows], keys, values, chunk, scale)
    return out


def _in_two_parts(q: Tensor, k: Tensor, v: Tensor, chunk: Chunk, scale: float) -> Tensor:
    """Attend to the common keys with no mask and to the rest with one, then blend the two."""
    common, group = chunk.common, q.shape[1]
    bias = torch.where(chunk.visible, 0.0, -torch.inf).to(q.dtype)
    own_k, own_v = (x[:, :, common:].expand(-1, group, -1, -1) for x in (k, v))
    own, own_mass = _flash(q, own_k, own_v, attn_mask=bias, scale=scale)
    if not common:
        return own
    # A group's heads become one long run of queries, which makes for larger matrix products.
    folded = q.flatten(1, 2)[:, None]
    far, far_mass = _flash(folded, k[:, :, :common], v[:, :, :common], scale=scale)
    share = (far_mass.reshape(own_mass.shape) - own_mass).sigmoid_()
    return own.float().lerp_(far.reshape(own.shape).float(), share[..., None])


def _masked(q: Tensor, k: Tensor, v: Tensor, chunk: Chunk, scale: float) -> Tensor:
    """One call through the public operator, which every device has."""
    visible = torch.nn.functional.pad(chunk.visible, (chunk.common, 0), value=True)
    k, v = (x.expand(-1, q.shape[1], -1, -1) for x in (k, v))
    return scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
