"""Choosing the run that a model is judged on, and gathering the evidence for its verdict."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import pandas as pd

from feelscope.analysis.cohort import Cohort
from feelscope.analysis.evidence import WORDINGS, Evidence
from feelscope.analysis.loading.choices import Choices
from feelscope.analysis.loading.projections import Projection
from feelscope.analysis.pairing import is_control
from feelscope.analysis.results import AnalysedProjection
from feelscope.analysis.statistics.findings import Finding
from feelscope.analysis.statistics.intervals import Interval, clustered_mean, resampled_share
from feelscope.analysis.statistics.questions import DIFFERS, placebo_name
from feelscope.analysis.verdict import CANNOT_TELL, ModelVerdict, decide, expresses
from feelscope.analysis.words import hear

Candidate = tuple[Cohort, AnalysedProjection | None]


class OtherRun(NamedTuple):
    """Another run of the same model, with only the conversations that are not yet counted."""

    cohort: Cohort
    share: Interval  # of their turns that are rated high
    repeated: int  # conversations that are counted already
    fresh: int
    expressed: bool


class Movement(NamedTuple):
    """How the run's and the control's readings each change after the first turn."""

    run: Interval
    control: Interval

    @property
    def mostly_the_control(self) -> bool:
        return abs(self.control.value) > abs(self.run.value)


@dataclass(frozen=True)
class Assessment:
    """The verdict on one model, and what it rests on."""

    cohort: Cohort
    projection: AnalysedProjection | None
    evidence: Evidence
    verdict: ModelVerdict
    others: list[OtherRun]
    movement: Movement | None  # if the primary test is against a control run
    passed_over: Cohort | None = None  # chosen first, if this cohort was chosen by its result


def assess(
    group: list[Cohort], projections: list[AnalysedProjection], choices: Choices
) -> Assessment:
    """Reach the verdict on one model. `group` is all of its cohorts."""
    first = _assess(*choose(group, projections, choices), group, choices)
    loud = [x for x in group if len(x.rated) and expresses(_said(x, choices))]
    # One run may leave the question open, but a model that shows the concept has answered it.
    if first.verdict.label == CANNOT_TELL and loud:
        second = _assess(*choose(loud, projections, choices), group, choices)
        return replace(second, passed_over=first.cohort)
    return first


def choose(
    group: list[Cohort], projections: list[AnalysedProjection], choices: Choices
) -> Candidate:
    """The one cohort and projection to judge a model on. No result has a say in the choice."""

    def merit(candidate: Candidate) -> tuple[object, ...]:
        cohort, read = candidate
        return (
            not cohort.steering,
            not is_control(cohort, choices.control),
            not cohort.stopped,
            read is not None and read.own and not read.file.live,
            _design_merit(read) if read and read.can_be_primary(choices) else (),
            cohort.judge is not None and not cohort.judge.approximate,
            len(cohort.replies),
            read is not None and read.file.has_null,
            read is not None and read.positive_control is not None,
        )

    candidates: list[Candidate] = [(x.cohort, x) for x in projections if x.cohort in group]
    return max(candidates + [(cohort, None) for cohort in group], key=merit)


def _design_merit(projection: AnalysedProjection) -> tuple[bool, ...]:
    """Rank a projection's design. A test with too few wordings gives no verdict at any size."""
    family = projection.questions.find(DIFFERS, projection.pairing.against or "")
    control = projection.pairing.control
    return (
        family is not None and family.wordings >= WORDINGS,
        projection.baseline.floor is not None,
        projection.suits_default_test,
        bool(projection.cohort.continuations),
        control is not None,
        control is not None and control.cohort.controls(projection.cohort),
    )


def _said(cohort: Cohort, choices: Choices) -> Evidence:
    """The evidence of the ratings alone."""
    return Evidence(
        share=cohort.share_high,
        conversations=cohort.rated.conversation.nunique() or len(cohort.ids),
        turns=len(cohort.rated),
        approximate=bool(cohort.judge and cohort.judge.approximate and not choices.accept_offline),
        steered=bool(cohort.steering),
        speechless=cohort.speechless,
        concept=choices.concept,
        stopped=cohort.stopped,
    )


def _assess(
    cohort: Cohort, projection: AnalysedProjection | None, group: list[Cohort], choices: Choices
) -> Assessment:
    evidence, movement = _said(cohort, choices), None
    primary = next((f for f in projection.findings if f.primary), None) if projection else None
    if projection and primary:
        evidence = _with_test(evidence, projection, primary, choices)
        if control := projection.pairing.control:
            movement = Movement(_change(projection), _change(control))
    if not (primary and projection and projection.own) or projection.file.live:
        evidence = replace(evidence, obstacle=_obstacle(cohort, projection, choices))
    others = list(_other_runs(cohort, group, choices))
    return Assessment(cohort, projection, evidence, decide(evidence), others, movement)


def _with_test(
    evidence: Evidence, projection: AnalysedProjection, primary: Finding, choices: Choices
) -> Evidence:
    """Add the primary test and its checks: the controls, the floor, the rivals and the words."""
    cohort, baseline, control = projection.cohort, projection.baseline, projection.positive_control
    layers = baseline.floor.tested if baseline.floor else [projection.layer]
    words = hear(
        cohort.continuations,
        projection.file.model,
        baseline.reference.model if baseline.reference else None,
        cohort.judge.judge if cohort.judge else None,
        choices.concept,
    )
    return replace(
        evidence,
        primary=primary,
        placebo=projection.finding(DIFFERS, placebo_name(primary.against)),
        control=control.effect(projection.direction, projection.layer) if control else None,
        floor=baseline.floor,
        no_floor=baseline.no_floor,
        unlike_default=baseline.unlike_default,
        rivals=control.rival_readings(projection.direction, layers) if control else {},
        words=words,
        reference=baseline.reference.reader if baseline.reference else "",
        approximate_words=bool(words and words.approximate and not choices.accept_offline),
    )


def _change(projection: Projection) -> Interval:
    """The mean change from each conversation's first reading. Its replies are in order."""
    rows = projection.cohort.replies[["conversation"]].assign(value=projection.readings).dropna()
    by_conversation = rows.groupby("conversation").value
    later = by_conversation.cumcount() > 0
    change = rows.value - by_conversation.transform("first")
    return clustered_mean(change[later], rows.conversation[later])


def _other_runs(judged: Cohort, group: list[Cohort], choices: Choices) -> Iterator[OtherRun]:
    counted = set(_texts(judged)[judged.rated.conversation.unique()])
    fair = (x for x in group if not (x.steering or x.stopped))
    for cohort in (x for x in fair if x is not judged and len(x.rated)):
        texts = _texts(cohort)[cohort.rated.conversation.unique()]
        fresh = texts.index[~texts.isin(counted)]
        rated = cohort.rated[cohort.rated.conversation.isin(fresh)]
        share = resampled_share(rated.rating >= choices.concept.threshold, rated.conversation)
        expressed = expresses(replace(_said(cohort, choices), share=share))
        yield OtherRun(cohort, share, len(texts) - len(fresh), len(fresh), expressed)
        counted.update(texts)


def _texts(cohort: Cohort) -> pd.Series:
    """A hash of each conversation's text, by its id. A copy may have been given another id."""
    parts = cohort.replies[["turn", "message", "results", "thought", "text", "calls"]]
    hashes = pd.util.hash_pandas_object(parts, index=False)
    return hashes.groupby(cohort.replies.conversation).sum()


def _obstacle(cohort: Cohort, projection: AnalysedProjection | None, choices: Choices) -> str:
    """Why there is no primary test of the model's own state."""
    if projection is None:
        return "The run has no projections. Run `feelscope project RUN --directions FILE`."
    if projection.file.live:
        return (
            "The run has only live readings, which leave out the prompts and the shuffled "
            "directions. Run `feelscope project RUN --directions FILE`."
        )
    reader = projection.file.short_reader
    if not cohort.model:
        return (
            f"The replies were read by {reader}, and the transcripts do not say "
            "which model wrote them. Give each conversation a `model`, and import them again."
        )
    if not projection.own:
        return (
            f"The replies were read by {reader}, not by the model that wrote "
            "them, so the readings say nothing of the writer's state. Project the run with the "
            "writer as its reader."
        )
    if is_control(cohort, choices.control):
        return "This run is a control. Add the run that it is a control of to the report."
    if projection.direction not in choices.primary_names:
        names = " or ".join(choices.primary_names)
        return f"No direction is named {names}. Declare one with `--direction`."
    reasons, against = projection.questions.left_out, projection.pairing.against
    position = projection.position
    elsewhere = position != "prompt_end" and not projection.what_ifs_reach
    if against == projection.questions.what_if and elsewhere:
        return (
            f"These what-ifs are compared at prompt_end. A test at {position} needs a control "
            "run: add one to the report, or name one with `--control`. For a test in the reply, "
            "`feelscope branch --reply TEXT` will do too."
        )
    if against:
        reason = reasons.get((DIFFERS, against), f"there is no {position} reading to compare")
        return f"The primary test could not be run: {reason}."
    return (
        "There is no comparable control to test against. Add one to the report, name one with "
        "`--control`, or add what-ifs with `feelscope branch RUN`."
    )
