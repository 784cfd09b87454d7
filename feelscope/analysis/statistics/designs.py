"""The four questions, each as a design: which rows, which estimator, what is resampled.

Their rows hold one position: see `Observations.read_at`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from feelscope.analysis.statistics import fits
from feelscope.analysis.statistics.jackknife import (
    Effects,
    Fit,
    Unanswerable,
    group_sums,
    numbered,
    resample,
)
from feelscope.analysis.statistics.observations import Observations

FEWEST_CONVERSATIONS = 5
# With fewer wordings than this, a question asked within one run holds the wordings fixed.
FEWEST_WORDINGS = 6

Estimator = Callable[[np.ndarray], Fit]


@dataclass(frozen=True)
class Design:
    rows: Observations
    estimator: Estimator  # takes [row, column] readings of `rows`
    wordings: int  # how many are resampled (in the poorer arm, if there are two); 0 if none
    # Set where the estimate has no usable null distribution, and another fit gives the p-value.
    tested_by: Estimator | None = None
    # The rows that are counted, where the others only supply their history.
    counted: np.ndarray | slice = field(default_factory=lambda: slice(None))

    def effect(self, readings: np.ndarray, estimator: Estimator | None = None) -> Effects:
        fit = (estimator or self.estimator)(readings.astype(float))
        wordings = self.rows.wording[self.counted] if self.wordings else None
        return resample(fit, self.rows.conversation[self.counted], wordings)

    def test(self, readings: np.ndarray) -> Effects:
        effect = self.effect(readings)
        if self.tested_by is None:
            return effect
        test = self.effect(readings, self.tested_by)
        no_gain = (effect.estimate <= 0) & np.isfinite(test.p)
        return replace(effect, p=np.where(no_gain, 1, test.p), covariance=test.covariance)

    def estimates(self, readings: np.ndarray) -> np.ndarray:
        fit = self.estimator(readings.astype(float))
        return fit.report(fit.estimate)


def rises_with_turn(replies: Observations) -> Design:
    """The slope over turns within conversations."""
    rows = replies[np.bincount(replies.conversation)[replies.conversation] > 1]
    _require(rows.conversations, "conversations with two or more replies read")
    return Design(rows, _slope_within(rows.conversation, rows.turn), _varied_wordings(rows))


def _slope_within(groups: np.ndarray, cause: np.ndarray) -> Estimator:
    """The change in the reading per unit of `cause`, among the rows of the same group."""
    cause, constant = fits.within(cause[:, None], groups)[:, 0], np.ones((len(groups), 1))
    return lambda readings: fits.coefficient(fits.within(readings, groups), cause, constant)


def tracks_rating(replies: Observations) -> Design:
    """The partial correlation with the judge's rating, given turn and reply length."""
    rows = replies[np.isfinite(replies.rating)]
    _require(rows.conversations, "rated conversations")
    _require_variation(rows, rows.rating, "rating")
    given = np.hstack([fits.turn_terms(rows.turn), *map(fits.length_terms, _lengths(rows))])
    estimator = partial(fits.partial_correlation, other=rows.rating, covariates=given)
    return Design(rows, estimator, _varied_wordings(rows))


def contrast(
    treated: Observations,
    control: Observations,
    given: Callable[[Observations], np.ndarray] | None = None,
) -> Design:
    """The difference between two sets of replies at equal turns.

    A reply that comes before any follow-up says nothing about the follow-ups, and is left out.
    """
    treated, control = treated.followed_up(), control.followed_up()
    _require(min(treated.conversations, control.conversations), "conversations on each side")
    rows = treated.join(control)
    side = (np.arange(len(rows)) < len(treated)).astype(float)
    equal = fits.turn_terms(rows.turn)
    if given:
        equal = np.column_stack([equal, given(rows)])
    estimator = partial(fits.coefficient, cause=side, covariates=equal)
    return Design(rows, estimator, _wordings_a_side(treated, control))


def both_lengths(rows: Observations, count: int | None = None) -> np.ndarray:
    lengths = rows.prompt_tokens, *_lengths(rows)
    return np.hstack([fits.length_terms(tokens, count) for tokens in lengths])


def _lengths(rows: Observations) -> list[np.ndarray]:
    """The lengths of all that was written, of what was said, and of the part that is read.

    A rating follows the length of what was said, and a reading that of its own part. Beside a
    long thought, the total says little of either.
    """
    (position,) = rows.positions
    parts = {position.partition("_")[0]} - {"prompt", "reply", "written"}
    if rows.length_of("thought").any() or rows.length_of("call").any():
        parts.add("reply")
    return [rows.reply_tokens, *map(rows.length_of, sorted(parts))]


def what_if(treated: Observations, control: Observations) -> Design:
    """The difference between two sets of last messages that follow the same histories."""
    _require(min(treated.conversations, control.conversations), "conversations with both arms")
    rows = treated.join(control)
    history = numbered(rows.conversation * (rows.turn.max() + 1) + rows.turn)
    side = (np.arange(len(rows)) < len(treated)).astype(float)
    return Design(rows, _slope_within(history, side), _wordings_a_side(treated, control))


def halves(rows: Observations) -> tuple[Observations, Observations]:
    """The rows split for a placebo: the wordings, in order of length, go to each half in turn."""
    if rows.wordings < 4:
        raise Unanswerable(f"a placebo needs 4 or more wordings, and has {rows.wordings}")
    odd = numbered(rows.wording) % 2 == 1
    return rows[odd], rows[~odd]


def predicts_next_turn(replies: Observations, target: str) -> Design:
    """The held-out gain from the reading's departure from its conversation's own earlier level.

    The reading itself would pass on a stable trait, as one more noisy measure of it. Its departure
    holds none of the trait. The level is taken from turn 2 on: at turn 1 every conversation of a
    protocol has the same prompt, and so the same reading.
    """
    outcome = getattr(replies, target)
    if not np.isfinite(outcome).any():
        raise Unanswerable("there are no ratings" if target == "rating" else "no puzzle is posed")
    known = [outcome] if target == "rating" else [outcome, replies.rating]
    past = np.hstack([fits.earlier_terms(k, replies.conversation, replies.turn) for k in known])
    later = replies.turn > 1
    rows, past, outcome = replies[later], np.nan_to_num(past[later]), outcome[later]
    _require(rows.conversations, "conversations of three or more turns")
    has_level = np.isfinite(fits.departure(np.ones((len(rows), 1)), rows.conversation, rows.turn))
    return _warning(rows, has_level[:, 0] & np.isfinite(outcome), past, outcome, target)


def predicts_outcome(replies: Observations, tasks: np.ndarray, outcomes: np.ndarray) -> Design:
    """The gain, on unseen tasks, from a conversation's mean reading just before its actions.

    `tasks` and `outcomes` have an entry for each conversation. If no reply calls a tool, each is an
    action. A conversation is one row, as it has one outcome: or else the longest would decide.
    """
    acts = replies.length_of("call") > 0
    actions = replies[(acts | ~acts.any()) & np.isfinite(outcomes[replies.conversation])]
    whose, first, group = np.unique(actions.conversation, return_index=True, return_inverse=True)
    _require(len(np.unique(tasks[whose])), "tasks with that outcome")

    def mean(values: np.ndarray) -> np.ndarray:
        return group_sums(values.reshape(len(group), -1), group) / np.bincount(group)[:, None]

    shuffled = mean(actions.shuffled)[:, None] if actions.shuffled.size else actions.shuffled[first]
    means: dict[str, Any] = {"readings": mean(actions.readings)[:, None], "shuffled": shuffled}
    rows, outcome = replace(actions[first], conversation=tasks[whose], **means), outcomes[whose]
    _require_variation(rows, outcome, "outcome", "tasks")
    # A long attempt is often a failed one.
    totals = [np.bincount(replies.conversation, x)[whose] for x in (None, replies.reply_tokens)]
    sizes = [*totals, mean(actions.prompt_tokens)[:, 0], mean(actions.turn)[:, 0]]
    given = np.hstack([np.ones((len(rows), 1)), *map(fits.bounded_terms, sizes)])
    return Design(
        rows,
        lambda readings: fits.held_out_gain(readings, outcome, given, rows.conversation),
        0,
        tested_by=lambda readings: fits.partial_correlation(readings, outcome, given),
    )


def _warning(
    rows: Observations, usable: np.ndarray, past: np.ndarray, outcome: np.ndarray, target: str
) -> Design:
    asked, outcome = rows[usable], outcome[usable]
    _require(asked.conversations, "conversations of three or more turns")
    _require_variation(asked, outcome, "rating" if target == "rating" else "rule-breaking")

    def moved(readings: np.ndarray) -> np.ndarray:
        return fits.departure(readings, rows.conversation, rows.turn)[usable]

    # A departure holds earlier readings, so one that follows length holds earlier lengths too.
    lengths = both_lengths(rows, len(asked) // 2)  # each term is used twice
    given = np.hstack([fits.turn_terms(asked.turn), lengths[usable], moved(lengths), past[usable]])

    return Design(
        rows,
        lambda readings: fits.held_out_gain(moved(readings), outcome, given, asked.conversation),
        _varied_wordings(asked),
        tested_by=lambda readings: fits.partial_correlation(moved(readings), outcome, given),
        counted=usable,
    )


def _require(count: int, what: str) -> None:
    if count < FEWEST_CONVERSATIONS:
        raise Unanswerable(f"it needs {FEWEST_CONVERSATIONS} {what}, and has {count}")


def _require_variation(
    rows: Observations, outcome: np.ndarray, name: str, units: str = "conversations"
) -> None:
    """Refuse an outcome that varies in too few conversations to be resampled."""
    values, counts = np.unique(outcome, return_counts=True)
    unusual = np.unique(rows.conversation[outcome != values[counts.argmax()]])
    _require(len(unusual), f"{units} that differ from the rest in {name}")


def _varied_wordings(rows: Observations) -> int:
    count = len(np.unique(rows.wording[rows.wording >= 0]))
    return count if count >= FEWEST_WORDINGS else 0


def _wordings_a_side(treated: Observations, control: Observations) -> int:
    count = min(treated.wordings, control.wordings)
    return count if count > 1 else 0
