"""A projections file, read one slice at a time: the whole of it may not fit in memory."""

from dataclasses import dataclass
from pathlib import Path, PurePath

import h5py
import numpy as np
import pandas as pd

from feelscope.analysis.depth import two_thirds
from feelscope.engine.store.hdf5 import open_projections
from feelscope.engine.store.shelf import POSITIONS
from feelscope.errors import UserError, first_line

DEFAULT_DIRECTION = "desperate"


@dataclass(frozen=True, eq=False)
class ProjectionsFile:
    path: Path
    reader: str
    revision: str
    hash: str  # of the directions
    names: list[str]
    layers: list[int]
    primary_layer: int
    has_null: bool  # at the primary layer
    rows: pd.DataFrame  # conversation, turn, branch, prompt_tokens, reply_tokens, status

    @classmethod
    def open(cls, path: Path) -> "ProjectionsFile":
        try:
            with open_projections(path) as file:
                return cls._describe(path, file)
        except KeyError as error:
            raise UserError(f"{path} is not a projections file: {first_line(error)}") from error

    @classmethod
    def _describe(cls, path: Path, file: h5py.File) -> "ProjectionsFile":
        layers = file["layer"][:].tolist()
        depth = file.attrs.get("model_layers", max(layers) + 1)
        primary = int(file.attrs.get("primary_layer", two_thirds(depth)))
        texts = {name: file[name].asstr()[:] for name in ("conversation", "branch", "status")}
        numbers = {name: file[name][:] for name in ("turn", "prompt_tokens", "reply_tokens")}
        return cls(
            path=path,
            reader=str(file.attrs.get("reader", path.parent.name)),
            revision=str(file.attrs.get("revision", "")),
            hash=str(file.attrs.get("directions_hash", path.stem)),
            names=file["direction"].asstr()[:].tolist(),
            layers=layers,
            primary_layer=min(layers, key=lambda layer: abs(layer - primary)),
            has_null="null" in file and primary in layers,
            rows=pd.DataFrame(texts | numbers),
        )

    @property
    def directions(self) -> str:
        return self.path.stem

    @property
    def short_reader(self) -> str:
        return PurePath(self.reader).name

    @property
    def default_direction(self) -> str:
        return DEFAULT_DIRECTION if DEFAULT_DIRECTION in self.names else self.names[0]

    def at_layer(self, layer: int) -> np.ndarray:
        """[row, position, direction]"""
        return self._read("projections", np.s_[:, :, self.layers.index(layer)])

    def shuffled(self, layer: int) -> np.ndarray:
        """[row, position, shuffled direction]; there are none off the primary layer."""
        if self.has_null and layer == self.primary_layer:
            return self._read("null", np.s_[:])
        return np.empty((len(self.rows), len(POSITIONS), 0), np.float32)

    def profile(self, direction: str, position: str) -> np.ndarray:
        """[row, layer]"""
        where = np.s_[:, POSITIONS.index(position), :, self.names.index(direction)]
        return self._read("projections", where)

    def _read(self, dataset: str, where: object) -> np.ndarray:
        with open_projections(self.path) as file:
            return file[dataset][where]


def same_model(first: str, second: str) -> bool:
    """Whether two names stand for one model. A folder stands for the model it is named after."""
    a, b = PurePath(first.casefold()), PurePath(second.casefold())
    return a == b or (a.is_absolute() != b.is_absolute() and a.name == b.name)
