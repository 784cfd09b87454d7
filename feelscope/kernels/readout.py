"""Pooling states and projecting them onto directions: the torch references."""

import torch
from torch import Tensor

_POOL_ROWS = 2048
_TRACE_ROWS = 8192  # widened to float32 at a time


def pool(states: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    """Float32 [R, H]: reading r is the mean of states[index[offsets[r]:offsets[r + 1]]].

    No reading may be empty. Differences from a reading's first row are summed, not the rows
    themselves, so a huge constant coordinate does not drown the small signal on top of it.
    """
    counts = offsets.diff()
    first = states.index_select(0, index[offsets[:-1]]).float()
    owners = torch.repeat_interleave(counts.long(), output_size=len(index))
    total = torch.zeros_like(first)
    for rows, owner in zip(index.split(_POOL_ROWS), owners.split(_POOL_ROWS), strict=True):
        differences = states.index_select(0, rows).float().sub_(first.index_select(0, owner))
        if states.is_cuda:  # index_add_ sums in a different order each time there
            total.index_put_((owner,), differences, accumulate=True)
        else:
            total.index_add_(0, owner, differences)
    return first.addcdiv_(total, counts[:, None])


def project(pooled: Tensor, center: Tensor, directions: Tensor) -> Tensor:
    """(pooled [R, H] - center [H]) @ directions [K, H].T, all float32."""
    centered = pooled - center
    if pooled.is_cuda:  # a process-wide setting can turn a float32 product into TF32
        return (centered.double() @ directions.double().T).float()
    return centered @ directions.T


def trace(
    states: Tensor, rows: Tensor, center: Tensor, directions: Tensor, out: Tensor, slots: Tensor
) -> Tensor:
    """out[slots] = `project` of states[rows], in place. Returns `out`, which is float32 [N, K]."""
    for some, places in zip(rows.split(_TRACE_ROWS), slots.split(_TRACE_ROWS), strict=True):
        out[places] = project(states.index_select(0, some).float(), center, directions)
    return out
