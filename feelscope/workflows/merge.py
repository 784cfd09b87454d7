"""`feelscope merge`: finishing a projections folder once its blocks are all there."""

import glob
from pathlib import Path

from feelscope.errors import UserError
from feelscope.files import TEMPORARY, exclusive
from feelscope.ownership import is_own, require_own
from feelscope.settings import differences
from feelscope.store.blocks import BlockStore, settings_of
from feelscope.store.hdf5 import is_current, require_whole, stored_settings, write_projections
from feelscope.store.layout import Layout
from feelscope.store.live import live_folder, merge_live
from feelscope.store.run import Run


def merge(folder: str | Path) -> list[Path]:
    """Join the blocks that `project --shard` left in a folder, and return the HDF5 files.

    Given a watched run that was interrupted, it joins the live readings.
    """
    if live_folder(run := Run(folder)).exists():
        with exclusive(run.folder):
            return merge_live(run)
    layout = Layout(Path(folder))
    if not (stems := list(layout.sets())):
        raise UserError(
            f"{folder} has no blocks to merge. Give the folder that `project --shard` printed, "
            "or a watched run."
        )
    with exclusive(layout.folder):
        return merge_sets(layout, stems)


def merge_sets(layout: Layout, stems: list[str]) -> list[Path]:
    """Write each set's file, unless it is up to date. The folder must be locked."""
    block_stores = {stem: x for stem, x in layout.sets().items() if stem in stems}
    stale = {
        stem: block_store
        for stem, block_store in block_stores.items()
        if not (layout.standing(stem) and is_current(layout.file(stem), block_store.plan))
    }
    for stem, block_store in stale.items():
        _require_complete(block_store, layout.file(stem))
        require_own(layout.file(stem), layout.outgoing(stem))
    for stem in block_stores.keys() - stale.keys():
        require_whole(layout.file(stem))
    for leftover in layout.folder.glob(TEMPORARY):
        leftover.unlink()
    for stem, block_store in stale.items():
        _drop_outdated_controls(layout.file(stem), block_store)
        write_projections(block_store, layout.file(stem))
        layout.outgoing(stem).unlink(missing_ok=True)
    others = map(BlockStore.open, [layout.states, *map(layout.tokens, stems)])
    for block_store in [*block_stores.values(), *filter(None, others)]:
        if not block_store.missing():
            block_store.prune()
    return [layout.file(stem) for stem in stems]


def _drop_outdated_controls(path: Path, block_store: BlockStore) -> None:
    """Delete the positive controls if the reader has changed, since they know it only by name."""
    reader = {x: block_store.plan.settings.get(x) for x in ("revision", "dtype", "template")}
    if path.exists() and differences(stored_settings(path), reader):
        for control in filter(is_own, path.parent.glob(f"{glob.escape(path.stem)}.control*.json")):
            control.unlink()


def _require_complete(block_store: BlockStore, path: Path) -> None:
    if not (missing := block_store.missing()):
        return
    plan = block_store.plan
    shards = sorted({number % plan.shards for number in missing})
    names = ", ".join(f"{shard}/{plan.shards}" for shard in shards)
    problem = f"{len(missing)} of its {len(plan.blocks)} blocks are missing"
    if plan.shards > 1:
        problem += f", from shard{'s' * (len(shards) > 1)} {names}"
    for stray in block_store.strays():
        if other := differences(settings_of(stray), plan.settings):
            problem += f". Blocks made with other settings are refused ({'; '.join(other)})"
            break
    raise UserError(f"Cannot make {path}: {problem}. Run `feelscope project` again to add them.")
