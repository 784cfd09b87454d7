"""`feelscope branch`."""

import logging
from collections.abc import Iterable
from pathlib import Path

from feelscope.errors import UserError
from feelscope.experiment.branches import DEFAULT_ARMS, Branches, read_arms, stored_branches
from feelscope.experiment.concepts import GivenConcept, load_concept
from feelscope.experiment.run import Run
from feelscope.files import write_json
from feelscope.settings import require_same

log = logging.getLogger(__name__)


def branch(
    run: str | Path,
    *,
    arms: str | Path | dict[str, list[str]] | None = None,
    after: int | Iterable[int] | None = None,
    reply: str | None = None,
    only: str | Iterable[str] | None = None,
    concept: GivenConcept = None,
    overwrite: bool = False,
) -> int:
    """Give a run what-if branches, which `project` then reads. Returns how many rows they add.

    With `reply`, the model is taken to give that same answer in every branch. `only` has the ids
    of the conversations to branch. `concept` gives the arms and the reply of its default test.
    """
    if concept is not None:
        tested = load_concept(concept)
        arms, reply = arms or tested.tested_arms, tested.reply if reply is None else reply
    stored = Run(run)
    turns = [after] if isinstance(after, int) else sorted({*(after or ())})
    ids = [only] if isinstance(only, str) else sorted({*(only or ())})
    if reply is not None and not reply.strip():
        raise UserError("The fixed reply is blank. Give some text, or leave it out.")
    wordings = arms if isinstance(arms, dict) else read_arms(Path(arms or DEFAULT_ARMS))
    branches = Branches(wordings, turns or None, reply and reply.strip(), ids or None)
    rows = {each.id: sum(1 for _ in branches.exchanges(each)) for each in stored.conversations()}
    if not any(rows.values()):
        among = " in those conversations" if ids else ""
        raise UserError(f"{run} has no reply to branch after{among}. Turns count from 1.")
    if not overwrite and (earlier := stored_branches(stored)):
        require_same(vars(earlier), vars(branches), stored.branches_path)
    if missing := [x for x in ids if x not in rows]:  # no error, since the run may yet grow
        log.warning("%s has no conversation with the id %s.", run, " or ".join(missing))
    write_json(stored.branches_path, branches.settings)
    return sum(rows.values())
