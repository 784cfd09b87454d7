"""Rating a run's replies."""

import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from feelscope.engine.generation.base import Outcome, generate
from feelscope.errors import UserError
from feelscope.experiment.judges import offline
from feelscope.experiment.judges.estimate import Estimate, estimate
from feelscope.experiment.judges.judge import DEFAULT_JUDGE, OFFLINE, Judge, choose_judge
from feelscope.experiment.judges.question import Question
from feelscope.experiment.judges.rubric import DEFAULT_RUBRIC
from feelscope.experiment.ratings import Ratings, RatingStore, unanswered
from feelscope.experiment.run import Run
from feelscope.files import exclusive
from feelscope.progress import progress
from feelscope.settings import differences

log = logging.getLogger(__name__)


def judge(
    run: str | Path,
    *,
    judge: str = DEFAULT_JUDGE,
    rubric: str | Path = DEFAULT_RUBRIC,
    backend: str = "auto",
    base_url: str | None = None,
    batch: bool = False,
    concurrency: int = 8,
    overwrite: bool = False,
) -> Ratings:
    """Rate each reply that this judge has not rated under this rubric, and return all its ratings.

    Requests that failed are listed in the result's `failed`, and are sent again by the next call.
    """
    chosen = choose_judge(judge, rubric, backend, base_url)
    if batch and chosen.backend != "anthropic":
        raise UserError("--batch works only with Claude, through Anthropic's API.")
    if concurrency < 1:
        raise UserError(f"The concurrency must be 1 or more, not {concurrency}.")
    store = RatingStore.named(Run(run), chosen.name)
    if not sum(1 for _ in unanswered(store.run, [], set())):  # Checks every line, before any cost.
        raise UserError(f"{run} holds no replies to rate.")
    store.folder.mkdir(parents=True, exist_ok=True)
    with exclusive(store.folder):
        if chosen.backend == OFFLINE:
            _rate_offline(chosen, store, overwrite)
        elif chosen.backend == "anthropic":
            _rate_with_claude(chosen, store, overwrite, base_url, concurrency, batch)
        else:
            _rate_hosted(chosen, store, overwrite, base_url, concurrency)
        return store.read()


def estimate_judging(
    run: str | Path,
    *,
    judge: str = DEFAULT_JUDGE,
    rubric: str | Path = DEFAULT_RUBRIC,
    backend: str = "auto",
    base_url: str | None = None,
    overwrite: bool = False,
) -> Estimate:
    """The requests and tokens that `judge` would send. It writes nothing and needs no key."""
    chosen = choose_judge(judge, rubric, backend, base_url)
    store = RatingStore.named(Run(run), chosen.name)
    if chosen.backend == OFFLINE or not _resumes(chosen, store, overwrite):
        return estimate(chosen, unanswered(store.run, chosen.rubric.context, set()))
    if waiting := sum(batch["requests"] for batch in store.open_batches()):
        log.warning("%d of these are already in a batch, and will not be sent again.", waiting)
    return estimate(chosen, store.unrated())


# Each SDK takes a second to import, so only the one in use is.


def _rate_with_claude(
    judge: Judge,
    store: RatingStore,
    overwrite: bool,
    base_url: str | None,
    concurrency: int,
    batch: bool,
) -> None:
    from feelscope.experiment.judges.batches import Batches
    from feelscope.experiment.judges.claude import Claude

    claude = Claude(judge, base_url)
    if judge.temperature is None:
        log.warning("%s takes no temperature, so it samples at 1 rather than 0.", judge.model)
    with claude.client:
        _prepare(judge, store, overwrite)
        batches = Batches(claude, store)
        batches.collect()  # With or without --batch: what an earlier command sent is paid for.
        if batch:
            batches.submit(store.unrated())
            batches.collect()
        else:
            _record(judge, store, claude.ask_all(store.unrated(), concurrency))


def _rate_hosted(
    judge: Judge, store: RatingStore, overwrite: bool, base_url: str | None, concurrency: int
) -> None:
    from feelscope.engine.generation.openai_backend import OpenAIBackend

    with OpenAIBackend(judge.model, base_url=base_url, concurrency=concurrency) as backend:
        _prepare(judge, store, overwrite)
        requests = ((question, judge.request(question)) for question in store.unrated())
        _record(judge, store, generate(backend, requests))


def _rate_offline(judge: Judge, store: RatingStore, overwrite: bool) -> None:
    settings = judge.settings() | {"lexicon": offline.LEXICON}
    # These ratings cost nothing, so those of another release's lexicon are simply replaced.
    if overwrite or not store.settings_path.exists() or differences(store.settings(), settings):
        store.start(settings)
    unrated = store.unrated()
    with progress("Rating offline", sum(1 for _ in store.unrated())) as advance:
        while some := list(islice(unrated, 100)):
            store.add_verdicts(*((question, offline.rate(question.reply)) for question in some))
            advance(len(some))


def _record(judge: Judge, store: RatingStore, outcomes: Iterator[tuple[Question, Outcome]]) -> None:
    with progress(f"Asking {judge.name}", sum(1 for _ in store.unrated())) as advance:
        for question, outcome in outcomes:
            store.add_outcome(question, outcome)
            advance()


def _prepare(judge: Judge, store: RatingStore, overwrite: bool) -> None:
    if not _resumes(judge, store, overwrite):
        store.start(judge.settings())


def _resumes(judge: Judge, store: RatingStore, overwrite: bool) -> bool:
    """Whether there is paid work to carry on from. Under other settings, that is refused."""
    if overwrite or not store.settings_path.exists():
        return False
    changed = differences(store.settings(), judge.settings())
    if changed and (store.paid_for() or store.open_batches()):
        raise UserError(
            f"{store.folder} was made with other settings: {'; '.join(changed)}. Nothing was "
            "changed. Give the rubric's file a new name, or pass --overwrite to rate afresh."
        )
    return not changed
