"""Global attention through cuDNN, for a pack that is only a few long sequences.

cuDNN knows causal attention and nothing of forests. Conversations share at least their first token,
so each is copied out whole, and their common opening is computed again for each.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from feelscope.kernels.mask import ForestMask

# cuDNN builds a plan for each new length, which can take tenths of a second. So lengths are padded
# to a multiple of this.
LENGTH_STEP = 512
# The tuner times long sequences with little waste, and its verdict holds only for packs like that.
LEAST_MEAN_LENGTH = 4096
_MOST_WORK = 1.2  # padding and repeated openings included, over the pairs that the forest has


class PaddedSequence(NamedTuple):
    path: Tensor  # its tokens' places in the pack, with the last one repeated as padding
    own: slice  # the places that no earlier sequence has
    shared: int  # how many tokens come before those


def plan_sequences(mask: ForestMask) -> list[PaddedSequence]:
    """A sequence for each leaf, or none if the pack has too many branches or too short ones."""
    stops = np.flatnonzero(mask.end == np.arange(1, len(mask) + 1)) + 1
    lengths = mask.depth[stops - 1].astype(np.int64) + 1
    padded = lengths + -lengths % LENGTH_STEP
    wasteful = (padded * (padded + 1) // 2).sum() > _MOST_WORK * (mask.depth + 1).sum()
    if wasteful or len(mask) < LEAST_MEAN_LENGTH * len(stops):
        return []
    sequences, path, start = [], np.empty(0, np.int64), 0
    for stop, size in zip(stops.tolist(), padded.tolist(), strict=True):
        shared = int(mask.depth[start])
        path = np.r_[path[:shared], start:stop]
        places = mask.upload(np.pad(path, (0, size - len(path)), "edge"))
        sequences.append(PaddedSequence(places, slice(start, stop), shared))
        start = stop
    return sequences


def attend_by_sequence(
    q: Tensor, k: Tensor, v: Tensor, sequences: list[PaddedSequence], scale: float
) -> Tensor:
    """As `attention`, with no window. Padding comes last, so causal attention never sees it."""
    out = q.new_empty(q.shape)
    # Only a GPU has cuDNN. Elsewhere the same steps run around torch's own attention.
    backends = [SDPBackend.CUDNN_ATTENTION] if q.is_cuda else [SDPBackend.MATH]
    with sdpa_kernel(backends):
        for path, own, shared in sequences:
            queries, keys, values = (
                x.index_select(0, path).transpose(0, 1)[None] for x in (q, k, v)
            )
            mixed = scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=scale, enable_gqa=True
            )
            out[own] = mixed[0].transpose(0, 1)[shared : shared + own.stop - own.start]
    return out.flatten(1)
