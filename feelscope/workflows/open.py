"""`feelscope.open`, `feelscope.open_states` and `feelscope.open_tokens`."""

import logging
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import xarray

from feelscope.analysis.loading.labels import add_labels, label_table
from feelscope.analysis.loading.stale import rows_to_leave_out, run_of, stale_rows
from feelscope.errors import UserError
from feelscope.files import as_path
from feelscope.settings import differences
from feelscope.store.blocks import BlockStore
from feelscope.store.datasets import states_dataset, tokens_dataset
from feelscope.store.hdf5 import CHECKS, COLUMNS, open_projections, require_whole, stored_settings
from feelscope.store.layout import Layout
from feelscope.store.run import REFERENCE_SET, Run
from feelscope.store.traces import read_turns, require_traces, trace_block_store

CHECKED_AT_ONCE = 2**28  # bytes. In a larger file, HDF5 reports damage as values are used.

log = logging.getLogger(__name__)


def open(path: str | Path) -> xarray.Dataset:
    """A projections file as a labelled Dataset. Values are read only when they are used.

    `path` may also be a run or a projections folder that holds exactly one such file.
    A run's ratings and outcomes are coordinates, and rows whose text has since been edited in it
    are left out.
    """
    file = find_projections(path)
    with open_projections(file):  # for its messages
        if file.stat().st_size < CHECKED_AT_ONCE:
            require_whole(file)
    stale, handles = rows_to_leave_out(file), ExitStack()
    raw = handles.enter_context(file.open("rb"))
    stored = handles.enter_context(xarray.open_dataset(raw, engine="h5netcdf", cache=False))
    dataset = stored.set_coords([name for name in COLUMNS if name in stored])
    dataset = dataset.drop_isel(reply=stale) if len(stale) else dataset
    dataset.attrs = {key: x for key, x in stored.attrs.items() if key not in CHECKS}
    add_labels(dataset, run_labels(run_of(file)))
    dataset.set_close(handles.close)
    return dataset


def open_states(path: str | Path) -> xarray.Dataset:
    """The states that `project --keep-states` stored, as `read(states=True)` gives them.

    `path` is what `open` takes, and no model is needed. Values are read each time that they are
    used, so select a layer first: `.states.sel(layer=20).values` reads only that layer.
    """
    stores = _kept_alone(as_path(path, "The projections")) or {
        file.parent: x for file in projection_files(path) if (x := _kept_with(file))
    }
    if not stores:
        raise UserError(f"{path} has no kept states. `feelscope project --keep-states` keeps them.")
    kept = stores[_only(list(stores), "reader with kept states", path)]
    dataset = states_dataset(kept)
    if run := run_of(kept.folder):
        rows = dataset.reply.reset_coords().to_dataframe()
        dataset = dataset.isel(reply=~stale_rows(run, kept.folder, rows, kept.plan.branches))
        add_labels(dataset, run_labels(run))
    return dataset


def open_tokens(projections: str | Path) -> xarray.Dataset:
    """The traces that `project --tokens` stored, in memory, as a reader's `trace` gives them.

    `projections` is what `open` takes. A watched run gives its live traces, if it has no others.
    """
    file = _only(projection_files(projections, traced=True), "projections file", projections)
    plan = require_traces(file).plan
    return tokens_dataset(read_turns(file, rows_to_leave_out(file)), plan)


def find_projections(given: str | Path) -> Path:
    return _only(projection_files(given), "projections file", given)


def projection_files(given: str | Path, *, traced: bool = False) -> list[Path]:
    """A file itself, or those of a folder or a run. With `traced`, those with traces, if any.

    A reference's count only if they are all, and a run's live file only if no other will do.
    """
    path = as_path(given, "The projections")
    files = sorted(path.glob("*.h5")) or Run(path).projections() if path.is_dir() else [path]
    own, live = [file for file in files if file.stem != REFERENCE_SET], Run(path).live()
    if not (files or live):
        raise UserError(f"Expected a projections file in {path}, but found none.")
    if traced:
        with_traces = [file for file in own or files if file.exists() and trace_block_store(file)]
        return with_traces or live or own or files
    return own or live or files


def run_labels(run: Run | None) -> pd.DataFrame:
    """A run's ratings and outcomes as they are now. A file outside a run has none."""
    return label_table(run.conversations() if run else (), run)


def _only(found: list[Path], what: str, where: object) -> Path:
    if len(found) > 1:
        several = f"several. Choose one of: {', '.join(map(str, found))}"
        raise UserError(f"Expected one {what} in {where}, but found {several}")
    return found[0]


def _kept_alone(path: Path) -> dict[Path, BlockStore]:
    """The states of a run or a projections folder that has been read along no directions."""
    folders = [path, *sorted(Run(path).projections_folder.glob("*/"))]
    if any(any(folder.glob("*.h5")) for folder in folders):
        return {}
    return {x: kept for x in folders if (kept := BlockStore.open(Layout(x).states))}


def _kept_with(file: Path) -> BlockStore | None:
    """The states beside a projections file, unless they are left from another reader."""
    settings, kept = stored_settings(file), BlockStore.open(Layout(file.absolute().parent).states)
    if kept is None:
        return None
    common = {k: x for k, x in kept.plan.settings.items() if k not in ("layers", "positions")}
    if differences(settings, common):
        return None
    projected = BlockStore.open(Layout(file.parent).blocks(file.stem))
    if projected and not set(projected.plan.blocks) <= set(kept.plan.blocks):
        log.warning("Some rows of %s have no states. `project --keep-states` adds them.", file)
    return kept
