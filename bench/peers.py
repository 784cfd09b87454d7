"""The libraries' calls by themselves, with none of the copies that using them in a pass takes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import grouped_mm, scaled_dot_product_attention

from feelscope.kernels.cases import Case, Heads, Shape, attention_case, experts_case, gate_up_case
from feelscope.kernels.experts import route
from feelscope.kernels.mask import ForestMask

BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "torch's flash": SDPBackend.FLASH_ATTENTION}


class Peer(NamedTuple):
    name: str
    case: Case  # our kernel's call that it stands against
    call: Callable[[], object]


def peers(shape: Shape, mask: ForestMask, dtype: torch.dtype) -> Iterator[Peer]:
    for kind in shape.attention:
        if kind.window is None:
            yield from _attention_peers(kind, max(1, len(mask) // 2), mask.device, dtype)
    case = gate_up_case(shape, mask, dtype)
    yield Peer("the product, with no activation", case, partial(torch.mm, *case.args[:2]))
    if shape.experts:
        case = experts_case(shape, mask, dtype)
        name = "two grouped products, with no routing, gather, activation or sum"
        yield Peer(name, case, _grouped_products(case))


def _attention_peers(
    kind: Heads, length: int, device: torch.device, dtype: torch.dtype
) -> Iterator[Peer]:
    """Two sequences of one length, which the libraries can take as a batch."""
    depth, end = np.tile(np.arange(length), 2), np.repeat([length, 2 * length], length)
    case = attention_case(kind, ForestMask(depth, end, device), dtype)
    q, k, v = (x.unflatten(0, (2, length)).transpose(1, 2) for x in case.args[:3])

    def attend(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            scale = case.options["scale"]
            return scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=scale, enable_gqa=True
            )

    for name, backend in BACKENDS.items():
        yield Peer(name, case, partial(attend, backend))


def _grouped_products(case: Case) -> Callable[[], Tensor]:
    x, logits, expert_scale, gate_up, down = case.args
    top_k = case.options["top_k"]
    owners, order = route(logits, expert_scale, top_k)[0].flatten().sort()
    ends, rows = owners.bincount(minlength=len(down)).cumsum(0).int(), x[order // top_k]

    def multiply() -> Tensor:
        inner = grouped_mm(rows, gate_up.transpose(1, 2), offs=ends)
        return grouped_mm(inner[:, : down.shape[2]], down.transpose(1, 2), offs=ends)

    return multiply
