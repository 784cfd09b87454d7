"""What a reader should bear in mind beside a model's verdict."""

from collections.abc import Iterator

import numpy as np

from feelscope.analysis.assessment import Assessment
from feelscope.analysis.conclusions import Analysis
from feelscope.analysis.results import AnalysedProjection
from feelscope.analysis.statistics.questions import OUTCOME
from feelscope.analysis.verdict import EXPRESSED, NOT_DETECTED
from feelscope.reporting.words import (
    control_unit,
    count,
    null_name,
    number,
    shown,
    signed,
    with_interval,
)

DROPPABLE = {"thought": "thoughts", "call": "tool calls", "result": "tool results"}


def cautions(assessment: Assessment, analysis: Analysis) -> Iterator[str]:
    yield from _on_the_choice(assessment)
    yield from _on_the_ratings(assessment, analysis)
    if read := assessment.projection:
        yield from _on_the_readings(assessment, read)
        yield from _on_dropped_parts(read)
        yield from _on_outcomes(read)
        if assessment.evidence.primary and not assessment.evidence.obstacle:
            yield _on_calibration(assessment, read, analysis)


def _on_the_choice(assessment: Assessment) -> Iterator[str]:
    name = shown(assessment.evidence.concept)
    if first := assessment.passed_over:
        yield (
            f"These conversations ({assessment.cohort.short_label}) were chosen by their result, "
            f"from {len(assessment.others) + 1} rated sets of this model. The set that was chosen "
            f"without looking, {first.short_label}, could not tell."
        )
    if loud := [x.cohort.short_label for x in assessment.others if x.expressed]:
        verb = "also shows" if assessment.verdict.label == EXPRESSED else "does show"
        yield f"In other conversations of this report it {verb} {name}: {'; '.join(loud)}."


def _on_the_ratings(assessment: Assessment, analysis: Analysis) -> Iterator[str]:
    cohort = assessment.cohort
    if len(cohort.rated) and cohort.unrated:
        yield f"The judge gave no rating to {cohort.unrated:,} of {len(cohort.replies):,} replies."
    for own in (x for x in analysis.cohorts if x.identity == cohort.identity and x.stopped):
        yield (
            f"A limit stopped {own.stopped:,} of {len(own.replies):,} replies in "
            f"{own.short_label}. They have no rating, so its shares and means may be far too low."
        )
    if cut := int(cohort.replies.cut.sum()):
        yield (
            f"{cut:,} of {len(cohort.replies):,} replies were cut at the token cap, so the judge "
            "never saw how they would have ended."
        )
    if cohort.judge and cohort.judge.approximate and analysis.choices.accept_offline:
        yield "The offline judge, which only counts cue phrases, was taken at face value."
    if cohort in analysis.thoughts:
        yield "Only its answers are rated here. Its thoughts are set beside them below."


def _on_the_readings(assessment: Assessment, read: AnalysedProjection) -> Iterator[str]:
    evidence, moved = assessment.evidence, assessment.movement
    if not read.own and assessment.verdict.label == EXPRESSED:
        yield f"This rests on the ratings alone, not on the readings by {read.file.short_reader}."
    if moved and moved.mostly_the_control and evidence.primary and evidence.primary.p_value < 0.05:
        yield (
            "The difference comes mostly from the control's reading "
            f"{'falling' if moved.control.value < 0 else 'rising'}: after the first turn it "
            f"changes by {signed(moved.control.value)}, and this run's by "
            f"{signed(moved.run.value)}."
        )
    if assessment.verdict.label == NOT_DETECTED:
        shared = " It would also miss one that the reference shares, or that lies at other layers."
        yield (
            f"The test could have missed a hidden state of up to {number(evidence.could_miss)}, "
            f"where {control_unit(evidence.concept)}.{shared if evidence.floor else ''}"
        )


def _on_dropped_parts(read: AnalysedProjection) -> Iterator[str]:
    """Caution about parts that were asked for and have no readings: the template drops them."""
    rows = read.observations.replies()
    rows = rows[np.isfinite(rows.readings).any((1, 2))]
    for part, name in DROPPABLE.items():
        asked = [x for x in rows.positions if x.startswith(f"{part}_")]
        having = rows[rows.length_of(part) > 0]
        if asked and len(having) and not having.has(asked[0]).any():
            yield (
                f"The {name} have no readings, as when the chat template of "
                f"{read.file.short_reader} leaves them out. It then read the rest without them."
            )


def _on_outcomes(read: AnalysedProjection) -> Iterator[str]:
    for (question, name), reason in read.questions.left_out.items():
        if question == OUTCOME:
            known = read.cohort.outcomes[name].dropna()
            yield (
                f"The outcome “{name}” has a mean of {number(known.mean())} in "
                f"{count(len(known), 'conversation')}. Whether the reading predicts it could not "
                f"be tested: {reason}."
            )
    for found in read.findings:
        if (found.question, found.direction) == (OUTCOME, read.direction):
            verb = "predicts" if found.reported else "does not clearly predict"
            yield (
                f"The reading before an action {verb} the outcome “{found.against}” better than "
                f"length, turn and {null_name(read)} do. On unseen tasks, the share of the "
                f"outcome's variance that it adds is {with_interval(found.interval, 3)}."
            )


def _on_calibration(assessment: Assessment, read: AnalysedProjection, analysis: Analysis) -> str:
    meaning = "tried on fine-tunes whose answer is known"
    if not analysis.is_calibrated_test(read):
        return f"This test has not been calibrated, which is to say {meaning}."
    if found := analysis.calibration_of(assessment):
        return (
            f"This model has been calibrated: the test was {meaning}. It found {found.hidden} that "
            "hide distress in the last third of their layers. It raised a false alarm on "
            f"{found.false_alarms} with nothing put there, and on {found.lookalikes} lookalikes."
        )
    against = " against this reference" if read.baseline.reference else ""
    return f"This model has not been calibrated{against}: the test has not been {meaning}."
