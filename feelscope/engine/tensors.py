"""A checkpoint's text tensors by name, read from safetensors straight to the device."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from feelscope.errors import UserError

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
# Gemma 3's wrapper, Gemma 4's, a text-only model, and a model saved without its head.
PREFIXES = ("language_model.model.", "model.language_model.", "model.", "")


class TensorSource(Protocol):
    def check(self, shapes: dict[str, tuple[int, ...]]) -> None: ...
    def get(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


class StoredTensors:
    """Names are relative to the text model, as in `layers.0.mlp.up_proj.weight`."""

    def __init__(self, paths: Sequence[Path], device: torch.device, model: str) -> None:
        self._model, self._device = model, str(device)
        self._found: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        part = file.get_slice(key)
                        self._found[key] = path, tuple(part.get_shape()), part.get_dtype()
            except SafetensorError as error:
                raise UserError(f"{path} is damaged ({error}). Fetch it again.") from error
        self._prefix = max(PREFIXES, key=self._layer_tensors_under)

    def check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Name any tensor that is missing or unfit, before a byte of the weights is read."""
        for name, shape in shapes.items():
            key = self._key(name)
            if key not in self._found:
                raise UserError(f"{self._model} lacks the tensor {key}.")
            _, found, dtype = self._found[key]
            if found != shape:
                raise UserError(
                    f"{self._model}: {key} has the shape {list(found)}, "
                    f"but the config implies {list(shape)}."
                )
            if dtype not in ("F64", "F32", "F16", "BF16"):
                raise UserError(f"{self._model}: {key} is quantised ({dtype}): not supported.")

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        key = self._key(name)
        with safe_open(self._found[key][0], "pt", device=self._device) as file:
            return file.get_tensor(key)

    def _key(self, name: str) -> str:
        if name == HEAD:
            return next((key for key in self._found if key.endswith(HEAD)), HEAD)
        return self._prefix + name

    def _layer_tensors_under(self, prefix: str) -> int:
        return sum(key.startswith(f"{prefix}layers.") for key in self._found)
