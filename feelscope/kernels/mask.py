"""Who attends to whom in a pack of prefix trees."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Plan = TypeVar("Plan")


class ForestMask:
    """Trees laid out depth first, with end[j] the index just past token j's subtree.

    Token i attends to j when j <= i < end[j] and, with a window, depth[i] - depth[j] < window.
    Make one per pack: it keeps the plans that attention works out, for every layer to reuse.
    """

    def __init__(self, depth: np.ndarray, end: np.ndarray, device: torch.device | str) -> None:
        self.depth = np.asarray(depth, dtype=np.int32)
        self.end = np.asarray(end, dtype=np.int32)
        self.device = torch.device(device)
        self._plans: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.depth)

    def plan(self, make: Callable[..., Plan], *settings: Hashable) -> Plan:
        """make(self, *settings), computed once."""
        key = (make, *settings)
        if key not in self._plans:
            self._plans[key] = make(self, *settings)
        return self._plans[key]

    def upload(self, array: np.ndarray) -> Tensor:
        """The array on this mask's device, without waiting for the work queued there."""
        host = torch.from_numpy(array)
        if self.device.type == "cuda":
            host = host.pin_memory()
        return host.to(self.device, non_blocking=True)
