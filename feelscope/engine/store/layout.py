"""The names inside a projections folder."""

from dataclasses import dataclass
from pathlib import Path

from feelscope.engine.store.blocks import PLAN, BlockStore
from feelscope.engine.store.hdf5 import stored_settings
from feelscope.errors import Damaged


@dataclass(frozen=True)
class Layout:
    """`stem` is the name of a directions file without its suffix."""

    folder: Path

    def file(self, stem: str) -> Path:
        return self.folder / f"{stem}.h5"

    def blocks(self, stem: str) -> Path:
        return self.folder / "blocks" / stem

    def tokens(self, stem: str) -> Path:
        return self.folder / "tokens" / stem

    @property
    def states(self) -> Path:
        return self.folder / "states"

    @property
    def tiles(self) -> Path:
        return self.folder / "tiles.json"

    def sets(self) -> dict[str, BlockStore]:
        """The store of every set that has been begun here, by stem."""
        folders = sorted(self.folder.glob("blocks/*"))
        return {
            folder.name: block_store
            for folder in folders
            if (block_store := BlockStore.open(folder))
        }

    def discard_damaged(self, stems: list[str]) -> None:
        """Remove the results and plans that cannot be opened, for --overwrite to make anew."""
        plans = [*self.folder.glob(f"*/{PLAN}"), *self.folder.glob(f"*/*/{PLAN}")]
        for path in [*filter(Path.exists, map(self.file, stems)), *plans]:
            try:
                BlockStore.open(path.parent) if path.name == PLAN else stored_settings(path)
            except Damaged:
                path.unlink()

    def progress(self) -> dict[str, tuple[int, int]]:
        """Blocks done and blocks planned, by stem."""
        sizes = {stem: (len(s.plan.blocks), len(s.missing())) for stem, s in self.sets().items()}
        return {stem: (total - missing, total) for stem, (total, missing) in sizes.items()}
