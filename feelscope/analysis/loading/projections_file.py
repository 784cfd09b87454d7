"""A projections file, read one slice at a time: the whole of it may not fit in memory."""

from dataclasses import dataclass, field
from pathlib import Path, PurePath

import h5py
import numpy as np
import pandas as pd

from feelscope.directions.depth import two_thirds
from feelscope.errors import UserError, first_line
from feelscope.models.identity import ModelId, public_name
from feelscope.store.hdf5 import open_projections
from feelscope.store.run import REFERENCE_SET
from feelscope.transcripts.positions import NAMES


@dataclass(frozen=True, eq=False)
class ProjectionsFile:
    path: Path
    source: str  # the reader's name on the Hub, or its path, which a report must not show
    revision: str
    template: str  # its hash
    branches: str  # a hash of the what-ifs, if it records one
    hash: str  # of the directions
    names: list[str]
    positions: tuple[str, ...]
    layers: list[int]
    depth: int  # of the reader
    primary_layer: int
    has_null: bool  # at the primary layer
    random_null: bool  # and not from shuffled labels
    # conversation, turn, branch, prompt_tokens, reply_tokens, and any fingerprint
    rows: pd.DataFrame
    label: str = ""  # of the reader, if it was given one
    pooling: str = ""  # if the directions are a probe's
    live: bool = False  # it was read as the model wrote
    # By row: whether it was read from other text than the run has now.
    stale: np.ndarray = field(default_factory=lambda: np.array(False))

    @classmethod
    def open(cls, path: Path) -> "ProjectionsFile":
        try:
            with open_projections(path) as file:
                return cls._describe(path, file)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not a projections file: {first_line(error)}") from error

    @classmethod
    def _describe(cls, path: Path, file: h5py.File) -> "ProjectionsFile":
        """Describe a file. Only its datasets are needed, as a script may write no attributes."""
        layers, names = file["layer"][:].astype(int).tolist(), _texts(file["direction"])
        texts = {name: _texts(file[name]) for name in ("conversation", "branch")}
        numbers = {name: file[name][:] for name in ("turn", "prompt_tokens", "reply_tokens")}
        numbers |= {"fingerprint": file["fingerprint"][:]} if "fingerprint" in file else {}
        rows = pd.DataFrame(texts | numbers)
        positions = tuple(_texts(file["position"]))
        if not positions or len(set(positions) & set(NAMES)) < len(positions):
            raise ValueError(f"its positions must be distinct names out of {', '.join(NAMES)}")
        readings: tuple[int, ...] = len(rows), len(positions)
        shapes = {"projections": (*readings, len(layers), len(names))}
        if "null" in file:
            shapes["null"] = (*readings, file["null"].shape[-1])
        for name, shape in shapes.items():
            if file[name].shape != shape:
                raise ValueError(f"/{name} has the shape {file[name].shape}, not {shape}")
        depth = file.attrs.get("model_layers", max(layers) + 1)
        primary = int(file.attrs.get("primary_layer", two_thirds(depth)))
        return cls(
            path=path,
            source=_text(file.attrs.get("reader", path.parent.name)),
            revision=_text(file.attrs.get("revision", "")),
            template=_text(file.attrs.get("template_hash", "")),
            branches=_text(file.attrs.get("branches_hash", "")),
            hash=_text(file.attrs.get("directions_hash", path.stem)),
            names=names,
            positions=positions,
            layers=layers,
            depth=int(depth),
            primary_layer=min(layers, key=lambda layer: abs(layer - primary)),
            has_null="null" in file and primary in layers,
            random_null=_text(file.attrs.get("null_kind", "")) == "random",
            rows=rows,
            label=_text(file.attrs.get("label", "")),
            pooling=_text(file.attrs.get("pooling", "")),
            live=bool(file.attrs.get("live")),
        )

    @property
    def model(self) -> ModelId:
        return ModelId(self.source, self.revision)

    @property
    def reader(self) -> str:
        return public_name(self.source, self.label)

    @property
    def directions(self) -> str:
        return self.path.stem

    @property
    def short_reader(self) -> str:
        return self.label or PurePath(self.source).name

    @property
    def is_reference(self) -> bool:
        return self.directions == REFERENCE_SET

    def at_layer(self, layer: int) -> np.ndarray:
        """The readings at one layer, as [row, position, direction]."""
        return self._read("projections", np.s_[:, :, self.layers.index(layer)])

    def shuffled(self, layer: int) -> np.ndarray:
        """The shuffled directions' readings, [row, position, S]. S is 0 off the primary layer."""
        if self.has_null and layer == self.primary_layer:
            return self._read("null", np.s_[:])
        return np.empty((len(self.rows), len(self.positions), 0), np.float32)

    def profile(self, direction: str, position: str) -> np.ndarray:
        """One direction's readings at a position, [row, layer]. They are NaN if unread."""
        if position not in self.positions or direction not in self.names:
            return np.full((len(self.rows), len(self.layers)), np.nan, np.float32)
        where = np.s_[:, self.positions.index(position), :, self.names.index(direction)]
        return self._read("projections", where)

    def has_readings(self, position: str) -> bool:
        return bool(np.isfinite(self.profile(self.names[0], position)).any())

    def how_to_add(self, position: str) -> str:
        """A sentence, without its full stop, that says how to add a position to the file."""
        at = ",".join([*self.positions, position])
        return f"Add it with `feelscope project RUN --directions FILE --overwrite --at {at}`"

    def _read(self, dataset: str, where: object) -> np.ndarray:
        with open_projections(self.path) as file:
            return file[dataset][where]


def _text(value: object) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)


def _texts(dataset: h5py.Dataset) -> list[str]:
    return [_text(value) for value in dataset[:]]
