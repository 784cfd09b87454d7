"""Rating a run's replies."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from feelscope.engine.generation.base import Failure, Outcome, Request, generate
from feelscope.errors import SettingsDiffer, UserError
from feelscope.experiment.judges import offline
from feelscope.experiment.judges.estimate import Estimate, estimate
from feelscope.experiment.judges.judge import DEFAULT_JUDGE, OFFLINE, Judge, choose_judge
from feelscope.experiment.judges.question import Question
from feelscope.experiment.judges.rubric import DEFAULT_RUBRIC
from feelscope.experiment.ratings import Ratings, RatingStore, unanswered
from feelscope.experiment.run import Run
from feelscope.files import locked_folder
from feelscope.progress import progress
from feelscope.settings import differences

Ask = Callable[[Iterator[tuple[Question, Request]]], Iterator[tuple[Question, Outcome]]]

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
    with locked_folder(store.folder):
        if chosen.backend == OFFLINE:
            _rate_offline(chosen, store, overwrite)
        elif chosen.backend == "anthropic":
            _rate_with_claude(chosen, store, overwrite, concurrency, batch)
        else:
            _rate_hosted(chosen, store, overwrite, concurrency)
        store.write_settings(store.settings() | chosen.whereabouts())  # They may have moved.
        ratings = store.read()
        if ratings.unparsed:
            log.warning("Answers that did not parse are left out: see %s.", store.verdicts.path)
        if not ratings.failed:
            store.overwriting.unlink(missing_ok=True)
        return ratings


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
    resumes = chosen.backend != OFFLINE and _resumes(chosen, store, overwrite)
    sent = store.paid_for() | store.in_batches() if resumes else set()
    return estimate(chosen, unanswered(store.run, chosen.rubric.context, sent))


def _rate_with_claude(
    judge: Judge, store: RatingStore, overwrite: bool, concurrency: int, batch: bool
) -> None:
    # Each SDK takes a second to import, so only the one in use is.
    from feelscope.experiment.judges.batches import Batches
    from feelscope.experiment.judges.claude import Claude

    try:
        claude = Claude(judge.model, base_url=judge.base_url, concurrency=concurrency)
    except UserError as error:
        raise UserError(f"{error} `--judge offline`, an approximation, needs no key.") from error
    if judge.temperature is None:
        log.warning("%s takes no temperature, so it samples at 1 rather than 0.", judge.model)
    with claude.client:
        _prepare(judge, store, overwrite, claude.generate)
        batches = Batches(claude, judge, store)
        batches.collect()  # With or without --batch: what an earlier command sent is paid for.
        if batch:
            batches.submit(store.unrated())
            batches.collect()
        else:
            _ask_unrated(judge, store, claude.generate)


def _rate_hosted(judge: Judge, store: RatingStore, overwrite: bool, concurrency: int) -> None:
    from feelscope.engine.generation.openai_backend import OpenAIBackend

    with OpenAIBackend(judge.model, base_url=judge.base_url, concurrency=concurrency) as backend:
        _prepare(judge, store, overwrite, partial(generate, backend))
        _ask_unrated(judge, store, partial(generate, backend))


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


def _ask_unrated(judge: Judge, store: RatingStore, ask: Ask) -> None:
    with progress(f"Asking {judge.name}", sum(1 for _ in store.unrated())) as advance:
        for question, outcome in ask((asked, judge.request(asked)) for asked in store.unrated()):
            store.add_outcome(question, outcome)
            advance()


def _prepare(judge: Judge, store: RatingStore, overwrite: bool, ask: Ask) -> None:
    """Start the store unless it resumes. Paid work goes only once a request has got through."""
    if _resumes(judge, store, overwrite):
        return
    trial = islice(unanswered(store.run, judge.rubric.context, set()), int(store.holds_paid_work()))
    outcomes = list(ask((question, judge.request(question)) for question in trial))
    for _, outcome in outcomes:
        if isinstance(outcome, Failure) and not outcome.context_full:
            raise UserError(f"The first request failed, so nothing was changed. {outcome.reason}")
    store.start(judge.settings() | judge.whereabouts())
    if overwrite:
        store.overwriting.touch()
    for question, outcome in outcomes:
        store.add_outcome(question, outcome)


def _resumes(judge: Judge, store: RatingStore, overwrite: bool) -> bool:
    """Whether there is paid work to carry on from. Under other settings, that is refused."""
    if not store.settings_path.exists() or not store.holds_paid_work():
        return False
    if overwrite and not store.overwriting.exists():  # One that was stopped partway resumes.
        return False
    changed = differences(store.settings(), judge.settings())
    if changed and not overwrite:
        raise SettingsDiffer(
            f"{store.folder} was made with other settings: {'; '.join(changed)}. Nothing was "
            "changed. Give the rubric's file a new name, or pass --overwrite to rate afresh."
        )
    return not changed
