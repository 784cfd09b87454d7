"""The plan for torch's attention: chunks of queries, each with only the keys that it sees."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from feelscope.kernels.mask import ForestMask

# A run is a stretch in which each token is the child of the one before. Runs shorter than this
# share a chunk, because a call for each would cost more than the masked work that it saves.
_SHORT_RUN = 64


@dataclass(frozen=True)
class Chunk:
    rows: slice
    keys: Tensor  # every key that some row sees, starting with those that all rows see
    common: int  # how many keys all rows see
    visible: Tensor  # bool [rows, keys past the common ones]


def plan_chunks(mask: ForestMask, window: int | None, size: int) -> list[Chunk]:
    """Cut the pack into chunks of at most `size` queries."""
    depth, end, reach = mask.depth, mask.end, window or len(mask)
    chunks = []
    path = np.empty(0, dtype=np.int64)
    for start, stop in _bounds(depth, size):
        rows = np.arange(start, stop)
        path = path[end[path] > start]  # the ancestors of the chunk's first token
        near = path[depth[path] > depth[rows].min() - reach]
        common = (end[near] >= stop) & (depth[near] > depth[rows].max() - reach)
        rest = np.concatenate([near[~common], rows])
        i = rows[:, None]
        visible = (rest <= i) & (i < end[rest]) & (depth[i] - reach < depth[rest])
        keys = mask.upload(np.concatenate([near[common], rest]))
        chunks.append(Chunk(slice(start, stop), keys, int(common.sum()), mask.upload(visible)))
        path = np.concatenate([path, rows])
    return chunks


def _bounds(depth: np.ndarray, size: int) -> Iterator[tuple[int, int]]:
    edges = [*(np.flatnonzero(np.diff(depth) != 1) + 1).tolist(), len(depth)]
    start = previous = 0
    for edge in edges:
        if edge - start > _SHORT_RUN and previous > start:
            yield start, previous
            start = previous
        if edge - start > _SHORT_RUN or edge == len(depth):
            yield from ((first, min(first + size, edge)) for first in range(start, edge, size))
            start = edge
        previous = edge
