"""Loading other tools' files of vectors as nested arrays, without running any code from them."""

import json
import pickle
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from feelscope.errors import UserError, first_line

MAX_BYTES = 4 * 2**30
ZIP_LENGTHS_AT = 26  # where a member's header says how long the rest of that header is
GGUF = ".gguf"
SUFFIXES = (".npz", ".npy", ".pt", ".pth", ".safetensors", GGUF)


def load_arrays(path: Path) -> Any:
    """Load a file's arrays. A folder gives each of its files under that file's name."""
    found = path.glob("[!.]*") if path.is_dir() else [path]
    files = sorted(x for x in found if x.suffix.lower() in SUFFIXES)
    if not (files or path.is_dir()):
        raise UserError(f"Cannot import {path}: its name must end in one of {', '.join(SUFFIXES)}.")
    _require_small(path, sum(map(_unpacked_size, files)))
    if len({file.stem for file in files}) < len(files):
        raise UserError(f"{path} holds files that differ only in their endings. Keep one of each.")
    return {file.stem: _load(file) for file in files} if path.is_dir() else _load(path)


def array_names(path: Path) -> set[str]:
    """The names at the top of a file of named arrays, without reading the arrays."""
    from safetensors import safe_open

    with _reading(path):
        match path.is_file() and path.suffix.lower():
            case ".safetensors":
                with safe_open(path, "numpy") as file:
                    return set(file.keys())
            case ".npz" if zipfile.is_zipfile(path):
                with np.load(path, allow_pickle=False) as arrays:
                    return set(arrays)
            case ".pt" | ".pth" if isinstance(found := _torch(path), Mapping):
                return set(found)
    return set()


def load_rows(path: Path, name: str, axis: int, rows: Sequence[int]) -> list[np.ndarray]:
    """Load a matrix's rows along `axis`. The rest stay on the disk, unless they are compressed."""
    from safetensors import safe_open

    with _reading(path):
        match path.suffix.lower():
            case ".safetensors":
                with safe_open(path, "pt") as file:
                    matrix = file.get_tensor(name)  # a view of the mapped file
            case ".npz":
                matrix = _mapped_member(path, name)
            case _:
                matrix = _torch(path)[name]
        if len(matrix.shape) != 2:
            raise UserError(f"{path}, entry {name!r}, is no matrix.")
        matrix = matrix.T if axis else matrix
        if outside := [row for row in rows if not 0 <= row < len(matrix)]:
            raise UserError(f"{path} has rows 0 to {len(matrix) - 1}, and no row {outside[0]}.")
        return [np.array(matrix[row].tolist(), np.float32) for row in rows]


def _mapped_member(path: Path, name: str) -> np.ndarray:
    """Map an array in an .npz file, which numpy itself only ever reads whole."""
    with np.load(path, allow_pickle=False) as arrays, path.open("rb") as file:
        member = arrays.zip.getinfo(f"{name}.npy")
        file.seek(member.header_offset + ZIP_LENGTHS_AT)
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        if member.compress_type == zipfile.ZIP_STORED and np.lib.format.read_magic(file) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
            if dtype.kind == "f":
                return np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran else "C")
        _require_small(path, member.file_size)
        return arrays[name]


def _require_small(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path} unpacks to over the limit of {MAX_BYTES >> 30} GiB.")


def _load(path: Path) -> Any:
    readers = {".pt": _torch, ".pth": _torch, ".safetensors": _safetensors, GGUF: _gguf}
    with _reading(path):
        return readers.get(path.suffix.lower(), _numpy)(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception as error:  # each reader raises many kinds
        if isinstance(error, pickle.UnpicklingError) or "pickle" in str(error):
            raise UserError(
                f"{path} is damaged or holds pickled objects, which could run code. "
                "Save arrays with numpy.savez(file, **arrays), or only tensors with torch.save."
            ) from error
        raise UserError(f"Cannot read {path}: {first_line(error)}") from error


def _numpy(path: Path) -> Any:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        return dict(loaded) if isinstance(loaded, Mapping) else loaded


def _torch(path: Path) -> Any:
    import torch

    # Files from before torch 1.6 cannot be mapped, nor can those that were compressed afterwards.
    if mapped := zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            mapped = all(x.compress_type == zipfile.ZIP_STORED for x in archive.infolist())
    if not mapped:
        _require_small(path, _unpacked_size(path))
    return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)


def _safetensors(path: Path) -> dict[str, Any]:
    """Load the tensors, and any metadata that labels the vectors or names their model."""
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        found, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    if {"directions", "center"} <= set(found) and "names" in metadata:
        raise UserError(f"{path} is a set of directions already. Pass it to `project` as it is.")
    found |= {key: value for key, value in metadata.items() if key.startswith("model")}
    for key in {"names", "layers", "layer"} & set(metadata):
        with suppress(ValueError):
            found.setdefault(key, json.loads(metadata[key]))
    return found


def _gguf(path: Path) -> dict[str, np.ndarray]:
    """Load a control vector of llama.cpp, which adds `direction.N` to the output of block N."""
    import gguf

    found = {}
    for tensor in gguf.GGUFReader(path).tensors:
        if not (named := re.fullmatch(r"direction\.(\d+)", tensor.name)):
            raise UserError(f"{path} is no control vector: it has a tensor {tensor.name!r}.")
        found[f"layer_{named[1]}"] = np.array(gguf.dequantize(tensor.data, tensor.tensor_type))
    return found


def _unpacked_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    except zipfile.BadZipFile as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from error
