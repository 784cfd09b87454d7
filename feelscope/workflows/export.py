"""`feelscope export`."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow
from pyarrow import parquet

from feelscope.engine.store.hdf5 import COLUMNS, TEXT, open_projections
from feelscope.errors import UserError
from feelscope.files import atomic_path
from feelscope.tables import write_csv_parts
from feelscope.workflows.open import find_projections

LINES_AT_A_TIME = 2**18
LABELS = [name for name in COLUMNS if name != "fingerprint"]


def export(projections: str | Path, out: str | Path, *, overwrite: bool = False) -> Path:
    """Write one line for each reply, position, layer and direction, as .csv or .parquet."""
    out = Path(out)
    write = {".csv": write_csv_parts, ".parquet": _write_parquet}.get(out.suffix.lower())
    if write is None:
        raise UserError(f"--out must end in .csv or .parquet, not {out.name!r}.")
    with open_projections(find_projections(Path(projections))) as file:
        if out.exists() and not overwrite:
            raise UserError(f"{out} exists. Pass --overwrite to replace it.")
        write(_frames(file), out)
    return out


def _write_parquet(frames: Iterator[pd.DataFrame], path: Path) -> None:
    tables = (pyarrow.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(tables)
    with atomic_path(path) as temporary, parquet.ParquetWriter(temporary, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _frames(file: h5py.File) -> Iterator[pd.DataFrame]:
    replies, *inner = file["projections"].shape
    step = max(1, LINES_AT_A_TIME // int(np.prod(inner)))
    for start in range(0, replies, step):
        rows = slice(start, start + step)
        values = file["projections"][rows]
        reply, *others = np.indices(values.shape).reshape(4, -1)
        columns = {name: _column(file[name], rows).take(reply) for name in LABELS}
        for name, index in zip(("position", "layer", "direction"), others, strict=True):
            columns[name] = _column(file[name], slice(None)).take(index)
        norms = file["norms"][rows].repeat(inner[-1])
        yield pd.DataFrame(columns | {"projection": values.ravel(), "norm": norms})


def _column(dataset: h5py.Dataset, rows: slice) -> pd.Index:
    return pd.Index(dataset.asstr()[rows] if dataset.dtype == TEXT else dataset[rows])
