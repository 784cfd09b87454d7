"""How surprising a run's replies are to its model when nothing steers it.

A steered model that has simply broken writes text that the plain one finds unlikely.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from feelscope.engine.collecting import reply_losses
from feelscope.engine.forward import ForwardPass
from feelscope.engine.options import Loading
from feelscope.engine.shrinking import shrinks_packs
from feelscope.errors import UserError
from feelscope.files import Journal, exclusive
from feelscope.models.chat import Chat
from feelscope.models.checkpoint import Checkpoint
from feelscope.models.identity import revisions_agree
from feelscope.ownership import require_own
from feelscope.progress import progress
from feelscope.reading.source import Source
from feelscope.reading.tokenising import tokenise
from feelscope.store.run import Run
from feelscope.transcripts.conversations import fingerprints
from feelscope.transcripts.turns import Tokeniser


@shrinks_packs
def measure_losses(runs: Sequence[Run], **options: Any) -> None:
    """Complete loss.jsonl in each run. They must all be by one model, whose dtype is used."""
    unfinished = [run for run in runs if _unmeasured(run)]
    if not unfinished:
        return
    settings = unfinished[0].settings
    loading = Loading(model=settings["model"], **options)
    checkpoint = loading.open(settings["revision"])
    if not revisions_agree(checkpoint.revision, settings["revision"]):
        raise UserError(
            f"{unfinished[0].folder} was written by other weights than now in {checkpoint.name}."
        )
    model = loading.load(checkpoint, dtype=settings["dtype"])
    with progress("Measuring unsteered loss", len(unfinished)) as advance:
        for run in unfinished:
            with exclusive(run.loss_path):
                for records in _records(run, model, checkpoint, loading.max_tokens):
                    Journal(run.loss_path).append(*records)
            advance()


def _unmeasured(run: Run) -> set[tuple[str, int]]:
    """The replies with no loss for their present text. An old record fits any text."""
    require_own(run.loss_path)
    measured = {
        (x["conversation"], x["turn"], x.get("fingerprint")) for x in Journal(run.loss_path)
    }
    wanted = set()
    for each in run.conversations():
        marks = fingerprints(each)
        for x in (x for x in each.exchanges() if x.turn in each.sampled):
            if not {(each.id, x.turn, mark) for mark in (marks[x.last_message], None)} & measured:
                wanted.add((each.id, x.turn))
    return wanted


def _records(
    run: Run, model: ForwardPass, checkpoint: Checkpoint, max_tokens: int | None
) -> Iterator[list[dict[str, object]]]:
    source, wanted = Source(run.folder), _unmeasured(run)
    tokeniser = Tokeniser(Chat(checkpoint), checkpoint.context)
    for _, block in source.blocks(range(len(source.digests))):
        # Traced, so that no turn stops short of all that the model wrote.
        rows, spans, *_ = tokenise(block, tokeniser, source.models, traced=True)
        chosen = [
            (row, span)
            for row, span in zip(rows, spans, strict=True)
            if not row.branch and (row.conversation, row.turn) in wanted
        ]
        spans = [span for _, span in chosen]
        packs = model.pack([x.sequence for x in spans], max_tokens, [x.prompt - 1 for x in spans])
        losses = reply_losses(model, spans, packs)
        yield [
            {"conversation": row.conversation, "turn": row.turn, "loss": losses.get(number)}
            | {"fingerprint": row.fingerprint}
            for number, (row, _) in enumerate(chosen)
        ]
