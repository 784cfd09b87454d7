"""`feelscope export`."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow
from pyarrow import parquet

from feelscope.analysis.loading.labels import labels_of
from feelscope.analysis.loading.stale import rows_to_leave_out, run_of
from feelscope.csv_files import write_csv_parts
from feelscope.errors import UserError
from feelscope.files import Paths, as_path, atomic_path, clear_partials
from feelscope.store.datasets import tokens_dataset
from feelscope.store.hdf5 import COLUMNS, TEXT, open_projections
from feelscope.store.run import Run
from feelscope.store.traces import Trace, read_turns, require_traces
from feelscope.workflows.open import projection_files, run_labels

LINES_AT_A_TIME = 2**18
LABELS = [name for name in COLUMNS if name != "fingerprint"]
TOKEN_COLUMNS = [
    "conversation",
    "turn",
    "token",
    "kind",
    "text",
    "token_id",
    "layer",
    "direction",
    "projection",
]


def export(
    projections: Paths, out: str | Path, *, tokens: bool = False, overwrite: bool = False
) -> Path:
    """Write one line for each reply, position, layer and direction, as .csv or .parquet.

    With `tokens`, write one for each traced token, layer and direction. `projections` is one or
    more files or runs. The columns `reader` and `directions` say which file a line is from, and
    the run's ratings and outcomes follow them.
    """
    out = as_path(out, "`out`")
    write = {".csv": write_csv_parts, ".parquet": _write_parquet}.get(out.suffix.lower())
    if write is None:
        raise UserError(f"--out must end in .csv or .parquet, not {out.name!r}.")
    files = _by_name(_paths(projections, tokens))
    if out.exists() and not overwrite:
        raise UserError(f"{out} exists. Pass --overwrite to replace it.")
    clear_partials(out)
    write(_labelled(files, _token_frames if tokens else _frames), out)
    return out


def _paths(given: Paths, tokens: bool) -> Iterator[Path]:
    for path in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        yield from projection_files(path, traced=tokens)


def _by_name(paths: Iterable[Path]) -> dict[tuple[str, str], Path]:
    """Each file under the names of its reader and its set, which must tell it from the others."""
    files: dict[tuple[str, str], Path] = {}
    for path in paths:
        with open_projections(path) as file:  # another tool's file may have no attributes
            model = Path(file.attrs.get("reader", path.absolute().parent)).name
            reader = file.attrs.get("label") or model
        if not (other := files.setdefault((reader, path.stem), path)).samefile(path):
            raise UserError(
                f"{other} and {path} both have the reader {reader} and the set {path.stem}. Export "
                "them apart, or give each reader a --label of its own in `feelscope project`."
            )
    if not files:
        raise UserError("Give at least one projections file or run.")
    return files


def _labelled(
    files: dict[tuple[str, str], Path], frames: Callable[[Path, np.ndarray], Iterator[pd.DataFrame]]
) -> Iterator[pd.DataFrame]:
    """The lines of each file in turn, all with the same columns."""
    folders = {path: run.folder if (run := run_of(path)) else None for path in files.values()}
    tables = {x: run_labels(Run(x) if x else None) for x in set(folders.values())}
    columns = list(dict.fromkeys(name for x in folders.values() for name in tables[x]))
    for (reader, stem), path in files.items():
        table = tables[folders[path]].reindex(columns=columns)
        for frame in frames(path, rows_to_leave_out(path)):
            names = {"reader": reader, "directions": stem}
            named = frame.assign(**names).astype(dict.fromkeys(names, "string"))
            yield named.join(pd.DataFrame(labels_of(frame, table), frame.index))


def _write_parquet(frames: Iterator[pd.DataFrame], path: Path) -> None:
    tables = (pyarrow.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(tables)
    with atomic_path(path) as temporary, parquet.ParquetWriter(temporary, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))


def _frames(path: Path, stale: np.ndarray) -> Iterator[pd.DataFrame]:
    with open_projections(path) as file:
        yield from _frames_in(file, stale)


def _frames_in(file: h5py.File, stale: np.ndarray) -> Iterator[pd.DataFrame]:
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
        frame = pd.DataFrame(columns | {"projection": values.ravel(), "norm": norms})
        yield frame[~np.isin(start + reply, stale)] if len(stale) else frame


def _token_frames(path: Path, stale: np.ndarray) -> Iterator[pd.DataFrame]:
    plan = require_traces(path).plan
    each, written = len(plan.settings["layers"]) * len(plan.settings["names"]), 0
    for traces in _batches(read_turns(path, stale), max(1, LINES_AT_A_TIME // each)):
        data = tokens_dataset(traces, plan)
        frame = data.assign_coords(token=data.token + written).to_dataframe(
            ["token", "layer", "direction"]
        )
        written += data.sizes["token"]
        frame = frame.reset_index().rename(columns={"projections": "projection"})
        yield frame[TOKEN_COLUMNS].astype(dict.fromkeys(["conversation", "kind", "text"], "string"))


def _batches(traces: Iterator[Trace], tokens: int) -> Iterator[list[Trace]]:
    """Group traces by their tokens. There is always a batch, so an empty table has headings."""
    batch, size = list[Trace](), 0
    for trace in traces:
        if size >= tokens:
            yield batch
            batch, size = [], 0
        batch.append(trace)
        size += len(trace.pieces)
    yield batch


def _column(dataset: h5py.Dataset, rows: slice) -> pd.Index:
    return pd.Index(dataset.asstr()[rows] if dataset.dtype == TEXT else dataset[rows])
