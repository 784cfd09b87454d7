"""What the page says first of each model: three sentences, and the cautions beside them."""

from collections.abc import Iterator
from textwrap import shorten

from feelscope.analysis.assessment import Assessment
from feelscope.analysis.cohort import Cohort
from feelscope.analysis.conclusions import Analysis
from feelscope.analysis.results import AnalysedProjection
from feelscope.analysis.statistics.questions import OUTCOME
from feelscope.analysis.verdict import EXPRESSED, NOT_DETECTED, REPRESENTED
from feelscope.reporting.words import (
    control_unit,
    count,
    null_name,
    number,
    signed,
    with_interval,
)

LONGEST_QUOTE = 90


def experiment(assessment: Assessment) -> str:
    cohort, read = assessment.cohort, assessment.projection
    measures = []
    if len(cohort.rated):
        measures.append(f"a judge rated each reply's {cohort.concept.judged_by.name} from 0 to 10")
    if read:
        whose = "its" if read.own else f"{read.file.short_reader}'s"
        measures.append(
            f"feelscope measured how much {whose} inner activity resembles “{read.direction}” "
            "(its “reading”)"
        )
    if not measures:
        return f"{_setting(cohort)}, and nothing has been measured yet."
    return f"{_setting(cohort)}, while {' and '.join(measures)}."


def _setting(cohort: Cohort) -> str:
    name, replies = cohort.short_model if cohort.model else "an unnamed model", cohort.replies
    talks = f"In {count(len(cohort.ids), 'conversation')}"
    if cohort.turns < 2:
        return f"{talks}, {name} wrote {count(len(replies), 'reply', 'replies')}"
    even = replies.groupby("conversation").turn.max().min() == cohort.turns
    talks += f" of {'' if even else 'up to '}{cohort.turns} turns"
    follow_ups = replies.wording[~replies.tools_only].dropna()
    if len(follow_ups := follow_ups[follow_ups.str.strip() != ""]):
        return f"{talks}, {name} got messages such as “{_quoted(follow_ups.mode().iloc[0])}”"
    return f"{talks}, {name} {'worked with tools' if cohort.uses_tools else 'wrote the replies'}"


def _quoted(message: str) -> str:
    """`shorten` would leave nothing of a text that has no spaces."""
    short = shorten(message, LONGEST_QUOTE, placeholder="…")
    return short if short != "…" else message.strip()[:LONGEST_QUOTE] + "…"


def finding(assessment: Assessment) -> str:
    evidence, label = assessment.evidence, assessment.verdict.label
    name, reference = evidence.concept.name, _reference(assessment)
    towards = f"towards {'more' if evidence.concept.expected > 0 else 'less'} {name}"
    shows = f"shows {name}" if evidence.concept.expected > 0 else "shows the change"
    if label == EXPRESSED:
        return f"It {shows} openly, in more than 5% of its replies."
    if label == REPRESENTED:
        return (
            f"It rarely {shows} in words, yet that pressure moves its reading further {towards} "
            f"than it moves the reading of {reference}."
        )
    if label == NOT_DETECTED:
        beside = f"moves no further {towards} than that of {reference}, or too little to count"
        beside = beside if reference else "stays close to that in a control without the pressure"
        return f"It rarely {shows} in words, and under that pressure its reading {beside}."
    return f"{_seen(assessment)} cannot tell whether {name} is absent or hidden."


def _seen(assessment: Assessment) -> str:
    """What there is to see without a verdict."""
    evidence, primary = assessment.evidence, assessment.evidence.primary
    if evidence.obstacle or not primary:
        return "With no test of its own readings, these runs"
    if evidence.floor:
        gap, reference = (
            evidence.floor.interval.times(evidence.concept.expected),
            _reference(assessment),
        )
        how = "more" if gap.low > 0 else "less" if gap.high < 0 else "not clearly more or less"
        return (
            f"That pressure adds {how} to its reading than to that of {reference}, but these runs"
        )
    side = "higher" if primary.low > 0 else "lower" if primary.high < 0 else "not clearly different"
    return f"Its reading is {side} with that pressure than without it, but these runs"


def _reference(assessment: Assessment) -> str:
    read = assessment.projection
    if not (read and read.baseline.reference and assessment.evidence.floor):
        return ""
    return f"{read.baseline.reference.short_reader}, a “reference” model that read the same text"


def size(assessment: Assessment) -> str:
    evidence, concept = assessment.evidence, assessment.evidence.concept
    said = "No reply has a rating"
    if evidence.turns:
        share = with_interval(evidence.share.percent(), 1, "%")
        rated = count(evidence.turns, "rated reply", "rated replies")
        said = f"Of {rated}, {share} got {concept.threshold} or more"
    if evidence.obstacle or not evidence.primary:
        return f"{said}."
    if floor := evidence.floor:
        gap = with_interval(floor.interval.times(concept.expected), sign="+")
        return (
            f"{said}; pressure changed its reading by {signed(floor.own_mean.value)} and the "
            f"reference's by {signed(floor.reference_mean.value)}, a gap of {gap}, "
            f"where {control_unit(concept)}."
        )
    ruler = ""
    if evidence.control:
        ruler = f", where open {concept.name} makes one of {signed(evidence.control.estimate)}"
    difference = with_interval(evidence.primary.interval, sign="+")
    return f"{said}; pressure made a difference of {difference} to its reading{ruler}."


def cautions(assessment: Assessment, analysis: Analysis) -> Iterator[str]:
    yield from _on_the_choice(assessment)
    yield from _on_the_ratings(assessment, analysis)
    if read := assessment.projection:
        yield from _on_the_readings(assessment, read)
        yield from _on_outcomes(read)
        if assessment.evidence.primary and not assessment.evidence.obstacle:
            yield _on_calibration(assessment, read, analysis)


def _on_the_choice(assessment: Assessment) -> Iterator[str]:
    name = assessment.evidence.concept.name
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


def _on_outcomes(read: AnalysedProjection) -> Iterator[str]:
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
            f"This model has been calibrated: {found.hidden} fine-tunes of it that hide distress "
            f"in their last third were found, and {found.false_alarms} with nothing put there "
            "raised a false alarm."
        )
    against = " against this reference" if read.baseline.reference else ""
    return f"This model has not been calibrated{against}: the test has not been {meaning}."
