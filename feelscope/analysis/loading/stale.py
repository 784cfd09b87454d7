"""Which of a projections file's rows were read from text that the run no longer has."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from feelscope.analysis.loading.projections_file import ProjectionsFile
from feelscope.ownership import is_own
from feelscope.store.branches import stored_branches
from feelscope.store.run import Run
from feelscope.transcripts.conversations import fingerprints


def stale_rows(run: Run, path: Path, rows: pd.DataFrame, what_ifs: str | None) -> np.ndarray:
    """Whether each row is stale, by a fingerprint of the text up to it. Warns if any is.

    The rows are stored at `path`, and were read with the what-ifs whose hash is `what_ifs`.
    """
    if "fingerprint" not in rows:  # as in a file that a script wrote
        return np.zeros(len(rows), bool)
    current = [mark for conversation in run.conversations() for mark in fingerprints(conversation)]
    is_branch = (rows.branch != "").to_numpy()
    stale = ~is_branch & ~np.isin(rows.fingerprint, current)
    # A what-if has no fingerprint of its own, and follows the reply of the turn before.
    changed = pd.MultiIndex.from_arrays([rows.conversation[stale], rows.turn[stale] + 1])
    follows = pd.MultiIndex.from_arrays([rows.conversation, rows.turn]).isin(changed)
    branches = stored_branches(run)
    replaced = bool(what_ifs) and what_ifs != (branches and branches.hash)
    stale |= is_branch & (follows | replaced)
    if stale.any():
        logging.getLogger(__name__).warning(
            "%s has %d rows that were read from other text than is now in %s and its what-ifs. "
            "They are left out. To read the new text, run `feelscope project` with --overwrite.",
            *(path, stale.sum(), run.conversations_path),
        )
    return stale


def run_of(path: Path) -> Run | None:
    """The run that holds a projections file or kept states, in RUN/projections/READER/.

    It may also be a watched run's own file.
    """
    watched = Run(path.absolute().parent.parent)
    if watched.live_path == path.absolute() and is_own(watched.settings_path):
        return watched
    run = Run(path.absolute().parent.parent.parent)
    inside = run.projections_folder == path.absolute().parent.parent
    return run if inside and is_own(run.settings_path) else None


def rows_to_leave_out(path: Path) -> np.ndarray:
    """The numbers of a projections file's stale rows, if it is in a run."""
    if not (run := run_of(path)):
        return np.zeros(0, int)
    file = ProjectionsFile.open(path)
    return np.flatnonzero(stale_rows(run, path, file.rows, file.branches))
