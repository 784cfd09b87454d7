"""`feelscope branch`."""

from collections.abc import Iterable
from pathlib import Path

from feelscope.errors import UserError
from feelscope.experiment.branches import DEFAULT_ARMS, Branches, read_arms
from feelscope.experiment.run import Run
from feelscope.files import read_json, write_json
from feelscope.settings import require_same


def branch(
    run: str | Path,
    *,
    arms: str | Path | None = None,
    after: int | Iterable[int] | None = None,
    overwrite: bool = False,
) -> int:
    """Give a run what-if branches, which `project` then reads. Returns how many rows they add."""
    stored = Run(run)
    turns = [after] if isinstance(after, int) else sorted({*(after or ())})
    branches = Branches(read_arms(Path(arms or DEFAULT_ARMS)), turns or None)
    rows = sum(1 for each in stored.conversations() for _ in branches.exchanges(each))
    if not rows:
        raise UserError(f"{run} has no reply to branch after. Turns count from 1.")
    if stored.branches_path.exists() and not overwrite:
        require_same(read_json(stored.branches_path), vars(branches), stored.branches_path)
    write_json(stored.branches_path, vars(branches))
    return rows
