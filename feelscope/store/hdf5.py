"""The projections file: written once from its blocks, in a form that xarray opens."""

import io
import json
import struct
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from feelscope.errors import Damaged, UserError, first_line
from feelscope.files import atomic_path, digest
from feelscope.settings import require_format
from feelscope.store.blocks import FORMAT, BlockPlan, BlockStore, Result, RowLabels

TEXT = h5py.string_dtype()
CHUNK_ROWS = 256
CACHE_BYTES = 2**26
LABEL_ROWS = 2**14
# Deflate at level 0 packs nothing, and adds a checksum. Fletcher-32 passes a chunk of zeros.
CHECKED = {"compression": "gzip", "compression_opts": 0}
CHECKS = ("labels_checksum", "heaps")  # attributes that are about the file, and not its contents
HEAP_MARK = b"GCOL"
HEAP_HEADER = struct.Struct("<4s4xQ")  # the mark, and the heap's size
HEAP_OBJECT = struct.Struct("<H6xQ")  # its number, which is 0 for the free space, and its size
REBUILD = "Restore it, or move it away: `feelscope merge` or `project` rebuilds it from its blocks."
COLUMNS = dict(zip(RowLabels._fields, (TEXT, "i4", TEXT, "i4", "i4", TEXT, "i8"), strict=True))
AXES = {
    "projections": ("reply", "position", "layer", "direction"),
    "norms": ("reply", "position", "layer"),
    "null": ("reply", "position", "shuffle"),
}


@contextmanager
def open_projections(path: Path) -> Iterator[h5py.File]:
    if not path.is_file():
        raise UserError(f"There is no projections file at {path}.")
    if path.suffix.lower() != ".h5" and not h5py.is_hdf5(path):
        raise UserError(f"{path} is not an HDF5 file. Projections end in .h5.")
    # Through a Python file HDF5 takes no lock, which shared disks may lack. `locking=False` would
    # clash with any handle that the caller has open on the same file.
    with _blaming(path), path.open("rb") as raw, h5py.File(raw) as file:
        if "projections" not in file:
            raise UserError(f"{path} is not a projections file.")
        require_format(file.attrs.get("format", FORMAT), FORMAT, path)
        status = path.stat()
        if not _has_its_texts(path, (status.st_ino, status.st_size, status.st_ctime_ns)):
            raise Damaged(path, "its labels are not as they were written", REBUILD)
        yield file


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Turn HDF5's errors into one that names the file. The caller's own errors pass through."""
    try:
        yield
    except (OSError, RuntimeError, KeyError, ValueError, OverflowError) as error:
        if not any(
            "h5py" in Path(x.filename).parts for x in traceback.extract_tb(error.__traceback__)
        ):
            raise
        if isinstance(error, KeyError) and "doesn't exist" in str(error):
            raise UserError(f"{path} is not a whole projections file: {error.args[0]}") from error
        raise Damaged(
            path, f"not an HDF5 file, or not a whole one: {first_line(error)}", REBUILD
        ) from error


@lru_cache(256)
def _has_its_texts(path: Path, _version: object) -> bool:
    """HDF5's checksums do not cover strings, so we check them, if the file has our checksum."""
    with path.open("rb") as raw, h5py.File(raw) as file:
        if "labels_checksum" not in file.attrs:
            return True
        whole = all(_heap_is_whole(raw, int(offset)) for offset in file.attrs["heaps"])
        return whole and file.attrs["labels_checksum"] == _labels(file)


def _heap_is_whole(file: BinaryIO, offset: int) -> bool:
    """Check a heap of strings before HDF5 looks at it. HDF5 loops for ever on one that holds zeros,
    so there would be no error to rebuild the file on."""
    file.seek(offset)
    mark, size = HEAP_HEADER.unpack(file.read(HEAP_HEADER.size).ljust(HEAP_HEADER.size))
    if mark != HEAP_MARK:
        return True  # HDF5 sees that for itself, or has freed the heap since
    heap, at = file.read(min(size, 2**30))[: size - HEAP_HEADER.size], 0
    while at + HEAP_OBJECT.size <= len(heap):
        number, length = HEAP_OBJECT.unpack_from(heap, at)
        if not (number or length):
            return False
        at += HEAP_OBJECT.size + -(-length // 8) * 8 if number else length
    return True


def _labels(file: h5py.File) -> int:
    checksum = 0
    for name in ("position", "layer", "direction", "conversation", "branch", "status"):
        for start in range(0, len(file[name]), LABEL_ROWS):
            values = file[name][start : start + LABEL_ROWS].tolist()
            checksum = zlib.crc32(repr(values).encode(), checksum)
    return zlib.crc32(
        repr([file.attrs[name] for name in ("reader", "settings")]).encode(), checksum
    )


def require_whole(path: Path) -> None:
    """Read every number, since only that checks them."""
    with open_projections(path) as file:
        for dataset in (file[name] for name in (*AXES, *COLUMNS) if name in file):
            for start in range(0, len(dataset) * bool(dataset.compression), CHUNK_ROWS):
                dataset[start : start + CHUNK_ROWS]


def stored_settings(path: Path) -> dict[str, Any]:
    with open_projections(path) as file:
        return json.loads(file.attrs.get("settings", "{}"))  # another tool's file has none


def is_current(path: Path, plan: BlockPlan) -> bool:
    """Whether the file holds just what the plan would put there."""
    if not path.exists():
        return False
    with open_projections(path) as file:
        return file.attrs.get("contents_hash") == _contents_hash(plan)


def write_projections(block_store: BlockStore, path: Path) -> None:
    """Merge a full store, holding one block in memory at a time."""
    with (
        atomic_path(path) as temporary,
        ShieldedFile(temporary, "w+") as raw,
        h5py.File(raw, "w", libver=("v110", "v110"), rdcc_nbytes=CACHE_BYTES) as file,
    ):
        datasets = _create(file, block_store.plan)
        start = 0
        for block in block_store.plan.blocks:
            start = _append(datasets, block_store.read(block), start)
            if raw.error:
                return
        file.flush()
        if not raw.error:
            file.attrs.update(labels_checksum=_labels(file), heaps=sorted(raw.heaps))


class ShieldedFile(io.FileIO):
    """Holds back a write error, such as a full disk, until HDF5 has closed the file.

    Once HDF5 has seen a write fail, it crashes the process as it cleans up.
    """

    error: OSError | None = None

    @cached_property
    def heaps(self) -> set[int]:
        """The offsets at which heaps were written, which HDF5 does not tell."""
        return set()

    def write(self, data: Any) -> int:
        left = memoryview(data)
        if bytes(left[: len(HEAP_MARK)]) == HEAP_MARK:
            self.heaps.add(self.tell())
        try:
            while left:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error.with_traceback(None)
            return 0

    def __exit__(self, *_: object) -> None:
        self.close()
        if self.error:
            raise self.error


def _create(file: h5py.File, plan: BlockPlan) -> dict[str, h5py.Dataset]:
    settings = plan.settings
    scales = {
        "reply": np.arange(plan.rows),
        "position": np.array(plan.positions, TEXT),
        "layer": np.array(settings["layers"]),
        "direction": np.array(settings["names"], TEXT),
    }
    if settings["shuffles"]:
        scales["shuffle"] = np.arange(settings["shuffles"])
    for name, values in scales.items():
        file.create_dataset(name, data=values).make_scale(name)
    datasets = {}
    for name, axes in (AXES | dict.fromkeys(COLUMNS, ("reply",))).items():
        if not set(axes) <= set(scales):
            continue
        shape = tuple(len(scales[axis]) for axis in axes)
        # One layer to a chunk, so that reading a layer touches nothing else.
        limits = {"reply": CHUNK_ROWS, "layer": 1}
        chunks = tuple(min(n, limits.get(axis, n)) for axis, n in zip(axes, shape, strict=True))
        dtype = COLUMNS.get(name, "f4")
        dataset = file.create_dataset(name, shape, dtype, chunks=chunks, **CHECKED)
        for dimension, axis in zip(dataset.dims, axes, strict=True):
            dimension.attach_scale(file[axis])
        datasets[name] = dataset
    file.attrs.update(attributes_of(plan))
    return datasets


def _append(datasets: dict[str, h5py.Dataset], result: Result, start: int) -> int:
    stop = start + len(result.rows)
    columns = zip(COLUMNS.items(), zip(*result.rows, strict=True), strict=True)
    for (name, dtype), values in columns:
        datasets[name][start:stop] = np.array(values, dtype)
    for name, array in result.arrays.items():
        datasets[name][start:stop] = array
    return stop


def attributes_of(plan: BlockPlan) -> dict[str, Any]:
    settings = plan.settings
    attributes = {
        "format": plan.format,
        "reader": settings["model"],
        "label": plan.label,
        "revision": settings["revision"],
        "model_layers": settings["model_layers"],
        "dtype": settings["dtype"],
        "engine": settings.get("engine", "native"),
        "quantization": settings.get("quantization"),
        "template_hash": settings["template"],
        "template_of": settings.get("template_of"),
        "directions_hash": settings.get("directions"),
        "primary_layer": settings.get("primary_layer"),
        "null_kind": settings.get("null_kind"),
        "pooling": settings.get("pooling"),
        "live": 1 if settings.get("live") else None,
        "steering": json.dumps(settings["steering"]),
        "settings": json.dumps(settings, sort_keys=True),
        "branches_hash": plan.branches,
        "contents_hash": _contents_hash(plan),
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _contents_hash(plan: BlockPlan) -> str:
    return digest([plan.settings, plan.blocks, *filter(None, [plan.label])])
