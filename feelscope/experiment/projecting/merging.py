"""Finishing a projections folder once its blocks are all there."""

from pathlib import Path

from feelscope.engine.store.blocks import BlockStore, settings_of
from feelscope.engine.store.hdf5 import is_current, require_whole, write_projections
from feelscope.engine.store.layout import Layout
from feelscope.errors import UserError
from feelscope.files import TEMPORARY
from feelscope.settings import differences


def merge_sets(layout: Layout, stems: list[str]) -> list[Path]:
    """Write each set's file, unless it is up to date. The folder must be locked."""
    block_stores = {
        layout.file(stem): block_store
        for stem, block_store in layout.sets().items()
        if stem in stems
    }
    stale = {
        path: block_store
        for path, block_store in block_stores.items()
        if not is_current(path, block_store.plan)
    }
    for path, block_store in stale.items():
        _require_complete(block_store, path)
    for path in block_stores.keys() - stale.keys():
        require_whole(path)
    for leftover in layout.folder.glob(TEMPORARY):
        leftover.unlink()
    for path, block_store in stale.items():
        write_projections(block_store, path)
    others = map(BlockStore.open, [layout.states, *map(layout.tokens, stems)])
    for block_store in [*block_stores.values(), *filter(None, others)]:
        if not block_store.missing():
            block_store.prune()
    return [layout.file(stem) for stem in stems]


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
