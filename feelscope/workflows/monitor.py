"""A probe that has just been trained, with the evidence on it, and the files that hold both."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from feelscope.csv_files import write_csv
from feelscope.engine.directions import Directions
from feelscope.files import as_path, exclusive
from feelscope.ownership import redrawn, require_drawable

# Each is added to the probe's whole name, so that none can meet a source such as NAME.csv.
ENDINGS = (".csv", ".replies.csv", ".png", ".svg")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Monitor(Directions):
    """A probe, which is taken wherever a set of directions is."""

    summary: str  # whether anything was found, and whether it beats the words
    scores: pd.DataFrame  # the AUROC and recall of each layer and each baseline
    held_out: pd.DataFrame  # each reply's score, from the probes that never saw its group

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the probe, and beside it its tables and its figure."""
        from feelscope.reporting.charts.probes import save_figure  # matplotlib is slow to import

        path = as_path(path, "`path`").expanduser()
        Directions.require_replaceable(path, overwrite)
        with exclusive(path):
            require_room(path)
            with redrawn(path.parent, _kind(path)) as new:
                write_csv(self.scores, new / f"{path.name}.csv")
                write_csv(self.held_out, new / f"{path.name}.replies.csv")
                save_figure(self.scores, self.held_out, new / path.name)
                super().save(path, overwrite)


def require_room(path: Path) -> None:
    """Refuse a name beside which the tables or the figure would meet somebody else's files."""
    require_drawable(path.parent, _kind(path), [path.name + x for x in ENDINGS])


def _kind(path: Path) -> str:
    return f"probe-{path.name}"
