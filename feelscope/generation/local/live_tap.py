"""Projecting the states of a step's newest tokens, so that only their readings leave the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feelscope.device import download, upload
from feelscope.generation.watching import Watch
from feelscope.kernels.readout import project
from feelscope.models.transformers_model import state_in


class LiveTap:
    """Call `begin` before a forward pass, let it `see` each layer, and then take the `readings`."""

    def __init__(self, watch: Watch, device: torch.device) -> None:
        self.layers = watch.layers
        self._at = {
            layer: [upload(array.copy(), device) for array in watch.directions.at(layer)]
            for layer in watch.layers
        }
        self._shape, self._device = (len(watch.layers), len(watch.directions.names)), device

    def begin(self, tokens: Tensor) -> None:
        """`tokens` are the places in the pass that are to be read."""
        self._tokens = tokens
        # A block that never runs leaves NaN, which no gate lets through.
        self._values = torch.full(
            (len(tokens), *self._shape), torch.nan, dtype=torch.float32, device=self._device
        )

    def see(self, layer: int, states: Tensor) -> None:
        """Read a layer's [token, hidden] states."""
        if layer in self._at:
            directions, center = self._at[layer]
            found = project(states[self._tokens].float(), center, directions)
            self._values[:, self.layers.index(layer)] = found

    def after_block(self, layer: int, _block: Any, _inputs: Any, output: Any) -> None:
        """`see`, as a hook on one of transformers' blocks."""
        self.see(layer, state_in(output)[0].flatten(1))

    def readings(self) -> Callable[[], np.ndarray]:
        """Start to copy the [token, layer, direction] readings. The result waits for them."""
        return download(self._values)
