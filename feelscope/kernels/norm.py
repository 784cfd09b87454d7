"""RMS norm, alone and fused with the residual addition: the torch references."""

from typing import NamedTuple

import torch
from torch import Tensor


class TwoUpdates(NamedTuple):
    """An update that is the sum of two norms, as a dense MLP's and the experts' are."""

    first: Tensor
    first_gain: Tensor
    second: Tensor
    second_gain: Tensor


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """1 / sqrt(mean(x²) + eps) along the last axis of a float32 tensor, without a copy of it."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()


def norm(x: Tensor, gain: Tensor, eps: float, out: Tensor | None = None) -> Tensor:
    """Each row of x [T, H] over its root mean square, times the float32 gain [H]."""
    if x.dtype == torch.float32:
        return torch.mul(x, inverse_rms(x, eps), out=out).mul_(gain)
    wide = x.float()
    wide.mul_(inverse_rms(wide, eps)).mul_(gain)
    return wide.to(x.dtype) if out is None else out.copy_(wide)


def add_norm(
    residual: Tensor,
    update: Tensor | TwoUpdates,
    *,
    update_gain: Tensor | None,
    scale: float,
    gain: Tensor | None,
    eps: float,
    out: Tensor | None = None,
) -> Tensor | None:
    """In place, residual = (residual + update) * scale; returns its norm if there is a gain.

    With an `update_gain` the update is normalised first. `update` may be overwritten.
    """
    if isinstance(update, TwoUpdates):
        update, first_gain, second, second_gain = update
        norm(update, first_gain, eps, out=update)
        add_norm(update, second, update_gain=second_gain, scale=1, gain=None, eps=eps)
    if update_gain is None and scale == 1:
        residual.add_(update)
    else:
        # In float32 these are the tensors themselves, and the last copy does nothing.
        total, change = residual.float(), update.float()
        if update_gain is None:
            total.add_(change)
        else:
            total.addcmul_(change.mul_(inverse_rms(change, eps)), update_gain)
        residual.copy_(total if scale == 1 else total.mul_(scale))
    return None if gain is None else norm(residual, gain, eps, out)
