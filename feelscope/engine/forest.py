"""Merging token sequences into prefix forests, so that each distinct token is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

DEFAULT_MAX_TOKENS = 32_768
# A CPU pays page faults for a larger pack's tensors at every layer, so it needs a reason for one.
CPU_MAX_TOKENS = 8192


@dataclass(frozen=True)
class Pack:
    """Trees laid out depth first. Token i sees token j when `j <= i < end[j]`."""

    tokens: np.ndarray
    depth: np.ndarray  # each token's position in its own sequence
    end: np.ndarray  # the index just past each token's subtree
    paths: dict[int, np.ndarray]  # for each sequence, by its number: where its tokens lie

    def __len__(self) -> int:
        return len(self.tokens)


def make_packs(
    sequences: Sequence[Sequence[int] | np.ndarray],
    max_tokens: int | None = None,
    enough: int | None = None,
) -> list[Pack]:
    """Every sequence lies whole in exactly one pack. Empty sequences lie in none.

    A pack grows past `enough` tokens only where a cut would repeat a long prefix.
    """
    arrays = {n: np.asarray(ids, np.int32) for n, ids in enumerate(sequences) if len(ids)}
    # Any order of the bytes brings sequences with a common prefix together.
    order = sorted(arrays, key=lambda number: arrays[number].tobytes())
    ordered = [arrays[number] for number in order]
    shared = [0, *map(_common_prefix, ordered, ordered[1:])]
    max_tokens = max_tokens or DEFAULT_MAX_TOKENS
    groups = _group([len(ids) for ids in ordered], shared, max_tokens, enough or max_tokens)
    return [_lay_out(order[a:b], ordered[a:b], [0, *shared[a + 1 : b]]) for a, b in groups]


def _common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _group(lengths: list[int], shared: list[int], most: int, enough: int) -> list[tuple[int, int]]:
    """Cut sorted sequences into ranges. A cut repeats the prefix shared across it, so neighbours
    that share most are joined first."""
    stop_of = {i: i + 1 for i in range(len(lengths))}
    start_of = {i + 1: i for i in range(len(lengths))}
    sizes, longest = list(lengths), list(lengths)
    for right in sorted(range(1, len(lengths)), key=lambda i: -shared[i]):
        left = start_of[right]
        size = sizes[left] + sizes[right] - shared[right]
        length = max(longest[left], longest[right])
        # A larger pack is some percent slower, which a repeat of this length would be too.
        budget = most if shared[right] >= enough // 16 else min(most, enough)
        # A sequence that fills a pack still takes its twigs along, or each would repeat all of it.
        if size <= max(budget, length + budget // 4):
            sizes[left], longest[left] = size, length
            stop_of[left] = stop_of.pop(right)
            start_of[stop_of[left]] = left
    return sorted(stop_of.items())


def _lay_out(numbers: list[int], sequences: list[np.ndarray], shared: list[int]) -> Pack:
    size = sum(map(len, sequences)) - sum(shared)
    tokens, depth, end = (np.empty(size, np.int32) for _ in range(3))
    paths = {}
    path, filled = np.empty(0, np.int32), 0
    for number, ids, common in zip(numbers, sequences, shared, strict=True):
        end[path[common:]] = filled  # nothing later descends from the branch that we leave
        new = np.arange(filled, filled + len(ids) - common, dtype=np.int32)
        tokens[new], depth[new] = ids[common:], np.arange(common, len(ids))
        path = paths[number] = np.concatenate([path[:common], new])
        filled += len(new)
    end[path] = size
    return Pack(tokens, depth, end, paths)
