"""A set of directions, and its safetensors file."""

import hashlib
import json
import re
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from feelscope.engine.pooling import POOLINGS, WINDOW
from feelscope.errors import Damaged, UserError
from feelscope.files import as_path, atomic_path, digest
from feelscope.models.identity import ModelId
from feelscope.settings import require_format

FORMAT = 1
RANDOM_NULL = {"null_kind": "random"}  # in the metadata of a set that had no labels to shuffle
OPTIONAL = (
    *("center", "steering", "null", "null_steering", "spread"),
    *("intercept", "slope", "threshold"),
)
# The metadata that the checksum covers: what labels the readings, and says whose they are.
CHECKED = ("names", "layers", "primary_layer", "null_kind", "model", "revision", "tensors_hash")
REMAKE = "Restore it, or delete it and run the command that made it again."


@dataclass(frozen=True, eq=False)
class Directions:
    """Directions that read a model's states. Arrays are float32, with `layers` as first axis."""

    names: list[str]
    directions: np.ndarray  # [layer, K, hidden]
    layers: list[int] | None = None  # None: every layer of the model, in order
    center: np.ndarray | None = None  # [layer, hidden]
    steering: np.ndarray | None = None  # [layer, K, hidden]
    null: np.ndarray | None = None  # [S, hidden], at the primary layer
    primary_layer: int | None = None
    null_steering: np.ndarray | None = None  # [layer, S, hidden], from shuffled labels
    spread: np.ndarray | None = None  # [layer, hidden]: each coordinate's standard deviation
    metadata: dict[str, str] = field(default_factory=dict)  # model, corpus, method, ...
    # A probe's logit is slope × reading + intercept. Both are [layer, K], and no slope means 1.
    intercept: np.ndarray | None = None
    slope: np.ndarray | None = None
    # A probe scores a reply at its primary layer, and flags it if that logit is over `threshold`.
    pooling: str | None = None
    window: int = WINDOW
    threshold: np.ndarray | None = None  # [K]

    def __post_init__(self) -> None:
        if self.directions.ndim != 3 or not self.directions.size:
            shape = list(self.directions.shape)
            raise UserError(f"`directions` has the shape {shape}, not [layer, K, hidden].")
        self._check_labels()
        self._check_arrays()
        self._check_scoring()

    def __repr__(self) -> str:
        return f"<directions {', '.join(self.names)}, at {len(self.directions)} layers>"

    @property
    def layer_numbers(self) -> list[int]:
        return list(range(len(self.directions))) if self.layers is None else self.layers

    @property
    def stem(self) -> str:
        """What its readings are stored as, when it comes from memory and has no file's name."""
        return re.sub(r"\W+", "_", self.names[0])

    @property
    def has_random_null(self) -> bool:
        return RANDOM_NULL.items() <= self.metadata.items()

    @cached_property
    def hash(self) -> str:
        """A hash of what the set reads, which does not depend on the bytes of its file."""
        labels = [self.names, self.layer_numbers, None if self.null is None else self.primary_layer]
        hasher = hashlib.sha256(json.dumps(labels).encode())
        for array in (self.directions, self.center, self.null):
            hasher.update(b"-" if array is None else np.ascontiguousarray(array, "<f4").data)
        return hasher.hexdigest()[:32]

    def at(self, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """One layer's directions and centre."""
        row = self.layer_numbers.index(layer)
        zero = np.zeros(self.directions.shape[2], np.float32)
        return self.directions[row], zero if self.center is None else self.center[row]

    def logits(self, readings: np.ndarray, layer: int) -> np.ndarray:
        """A probe's logits, from its readings [..., K] at a layer."""
        row = self.layer_numbers.index(layer)
        slope = 1 if self.slope is None else self.slope[row]
        return slope * readings + (0 if self.intercept is None else self.intercept[row])

    def require_fit(self, layers: int, hidden: int, where: object, model: str) -> None:
        """Refuse a set whose shape cannot belong to the model."""
        rows, _, width = shape = self.directions.shape
        if width != hidden:
            problem = f"{model} has a hidden size of {hidden}, not {width}"
        elif self.layers is None and rows != layers:
            problem = f"{model} has {layers} layers; add a `layers` entry if it covers only some"
        elif max(self.layer_numbers) >= layers:
            problem = f"it names layer {max(self.layer_numbers)}; {model} has 0 to {layers - 1}"
        else:
            return
        raise UserError(f"{where} has directions of shape {list(shape)}, but {problem}.")

    def require_model(
        self,
        model: str,
        revision: str | None,
        where: object,
        remedy: str = "Pass --force",
        *,
        lenient: bool = False,
    ) -> None:
        """Refuse a set that was made for another model. `why_no_copy` explains `lenient`."""
        from feelscope.models.copies import why_no_copy  # which imports the Hub's client

        made_for, made_at = self.metadata.get("model"), self.metadata.get("revision")
        tensors, reader = self.metadata.get("tensors_hash"), ModelId(model, revision)
        if made_for and (why := why_no_copy(ModelId(made_for, made_at), tensors, reader, lenient)):
            now = "the weights that are there now" if made_for == model else model
            raise UserError(
                f"{where} was made for {made_for}, not for {now}: {why}. {remedy} to use it anyway."
            )

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the set as a safetensors file. Without `overwrite`, it replaces only a set."""
        path = as_path(path, "`path`").expanduser()
        self.require_replaceable(path, overwrite)
        if zeros := self._zeros():
            raise UserError(f"{path} was not written: {zeros}.")
        arrays = {name: getattr(self, name) for name in ("directions", *OPTIONAL)}
        tensors = {k: np.ascontiguousarray(v, "<f4") for k, v in arrays.items() if v is not None}
        metadata = self.metadata | {"format": str(FORMAT), "names": json.dumps(self.names)}
        if self.layers is not None:
            tensors["layers"] = np.array(self.layers, np.int64)
        if self.primary_layer is not None:
            metadata["primary_layer"] = str(self.primary_layer)
        if self.pooling:
            metadata |= {"pooling": self.pooling, "window": str(self.window)}
        metadata["checksum"] = _checksum(tensors, metadata)
        with atomic_path(path) as temporary:
            temporary.write_bytes(save(tensors, metadata))

    @staticmethod
    def require_replaceable(path: Path, overwrite: bool = False) -> None:
        if path.is_dir() or (path.exists() and not overwrite and not _is_a_set(path)):
            raise UserError(f"{path} exists, and is no directions file. Choose another name.")

    @classmethod
    def load(cls, path: str | Path) -> "Directions":
        if not Path(path).is_file():
            raise UserError(f"There is no directions file at {path}.")
        tensors, metadata = _read(Path(path))
        version = metadata.pop("format", "")
        if version.isdecimal():  # other tools write format = "pt" here
            require_format(version, FORMAT, path)
        if (written := metadata.pop("checksum", None)) and written != _checksum(tensors, metadata):
            edited = "To keep an edit of your own, remove its metadata `checksum`."
            raise Damaged(path, "it is not as it was written", f"{REMAKE} {edited}")
        if "directions" not in tensors or "names" not in metadata:
            raise UserError(
                f"{path} needs a tensor `directions` and the metadata `names`. "
                "`feelscope directions import` converts other tools' vectors."
            )
        try:
            names, primary, layers = (
                json.loads(metadata.pop(key, "null"))
                for key in ("names", "primary_layer", "layers")
            )
            # Another tool's file may have a `pooling` that means something else.
            scored = metadata.get("pooling") in POOLINGS and "window" in metadata
            scoring = {"window": int(metadata.pop("window"))} if scored else {}
        except (ValueError, RecursionError) as error:
            raise UserError(f'{path}: metadata must be JSON, as in names = ["calm"].') from error
        layers = tensors["layers"].tolist() if "layers" in tensors else layers
        arrays: dict[str, Any] = {
            name: tensors[name].astype(np.float32, copy=False)
            for name in ("directions", *OPTIONAL)
            if name in tensors
        }
        arrays |= scoring | {"pooling": metadata.pop("pooling") if scored else None}
        try:
            found = cls(names, layers=layers, primary_layer=primary, metadata=metadata, **arrays)
        except UserError as error:
            raise UserError(f"{path}: {error} {REMAKE}") from None
        if zeros := found._zeros():
            raise Damaged(path, zeros, f"{REMAKE} A set may leave layers out, with `layers`.")
        return found

    def _zeros(self) -> str | None:
        """Name an array that is zero but should not be, as in a damaged file with no checksum."""
        zero = np.asarray(~self.directions.any(axis=2))
        # The first layers of some models see too few tokens to tell a pair's sides apart. The
        # steering vector is then zero too. Other tools also fill unused layers with zeros.
        padded = zero & (self.metadata.get("method") == "imported")
        expected = padded if self.steering is None else ~self.steering.any(axis=2)
        for row, column in np.argwhere(zero != expected):
            what = "direction" if zero[row, column] else "steering vector"
            return f"the {what} {self.names[column]!r} is zero at layer {self.layer_numbers[row]}"
        measured = ("center", "spread", "null", "null_steering") * ("neutral" in self.metadata)
        for name, array in ((name, getattr(self, name)) for name in measured):
            axis = None if name.startswith("null") else 1  # a shuffle may well give zero
            if array is not None and not array.any(axis=axis).all():
                return f"`{name}` is zero"
        return None

    def _check_labels(self) -> None:
        rows, count, _ = self.directions.shape
        if not _distinct(self.names, str, count) or not all(n.isprintable() for n in self.names):
            raise UserError(f"`names` must be a list of {count} different names, one a direction.")
        if not _distinct(self.layer_numbers, int, rows) or min(self.layer_numbers) < 0:
            raise UserError(f"`layers` must be {rows} different whole numbers, counted from 0.")
        needs_primary = self.null is not None or self.primary_layer is not None
        if needs_primary and self.primary_layer not in self.layer_numbers:
            raise UserError("`primary_layer`, where `null` is read, must be one of the layers.")

    def _check_arrays(self) -> None:
        rows, count, hidden = self.directions.shape
        shapes: dict[str, tuple[int | str, ...]] = {
            "directions": (rows, count, hidden),
            "center": (rows, hidden),
            "steering": (rows, count, hidden),
            "null": ("S", hidden),
            "null_steering": (rows, "S", hidden),
            "spread": (rows, hidden),
            "intercept": (rows, count),
            "slope": (rows, count),
            "threshold": (count,),
        }
        for name, shape in shapes.items():
            if (array := getattr(self, name)) is None:
                continue
            sizes = zip(shape, array.shape, strict=False)
            if array.ndim != len(shape) or any(n not in ("S", m) or not m for n, m in sizes):
                raise UserError(f"`{name}` has the shape {list(array.shape)}, not {list(shape)}.")
            if not np.isfinite(array).all():
                raise UserError(f"`{name}` holds NaN or infinite values.")
        for column in np.flatnonzero(~self.directions.any(axis=(0, 2))):
            raise UserError(f"The direction {self.names[column]!r} is zero, so it reads nothing.")

    def _check_scoring(self) -> None:
        if self.pooling not in (None, *POOLINGS) or self.window < 1:
            raise UserError(f"`pooling` is one of {', '.join(POOLINGS)}, and `window` 1 or more.")
        if self.threshold is None:
            return
        if self.pooling is None or self.primary_layer is None:
            raise UserError("A `threshold` needs a `pooling`, a `window` and a `primary_layer`.")
        row = self.layer_numbers.index(self.primary_layer)
        if self.slope is not None and (self.slope[row] <= 0).any():
            raise UserError("A `threshold` needs a `slope` that is over 0.")


def _is_a_set(path: Path) -> bool:
    try:
        return "directions" in _read(path)[0]
    except UserError:
        return False


def _checksum(tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> str:
    sums = {name: [x.shape, str(x.dtype), zlib.crc32(x.data)] for name, x in tensors.items()}
    scoring = [metadata.get(key) for key in ("pooling", "window")] * ("threshold" in tensors)
    return digest([sums, [metadata.get(key) for key in CHECKED] + scoring])


def _distinct(values: Any, kind: type, count: int) -> bool:
    typed = isinstance(values, list) and all(type(value) is kind for value in values)
    return typed and len(values) == len(set(values)) == count


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    try:
        with safe_open(path, "numpy") as file:
            names = [n for n in ("directions", "layers", *OPTIONAL) if n in file.keys()]  # noqa: SIM118
            for name in names:
                if (dtype := file.get_slice(name).get_dtype()).startswith(("BF", "F8")):
                    raise UserError(f"{path}: `{name}` is {dtype}. Save it as float32.")
            return {name: file.get_tensor(name) for name in names}, dict(file.metadata() or {})
    except SafetensorError as error:
        raise UserError(
            f"{path} is not a safetensors file ({error}). {REMAKE} "
            "If it is another tool's, `feelscope directions import` converts it."
        ) from error
