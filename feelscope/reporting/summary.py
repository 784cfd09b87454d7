"""What the page says first of each model: the experiment, the finding and its size."""

from textwrap import shorten

import numpy as np

from feelscope.analysis.assessment import Assessment
from feelscope.analysis.cohort import Cohort
from feelscope.analysis.evidence import THRESHOLD
from feelscope.analysis.statistics.intervals import Interval
from feelscope.analysis.verdict import EITHER, EXPRESSED, NOT_DETECTED, REPRESENTED
from feelscope.reporting.words import control_unit, count, shown, signed, with_interval

LONGEST_QUOTE = 90


def experiment(assessment: Assessment) -> str:
    cohort, read = assessment.cohort, assessment.projection
    measures = []
    if len(cohort.rated):
        whose = "some replies'" if cohort.unrated else "each reply's"
        measures.append(f"a judge rated {whose} {cohort.concept.judged_by.name} from 0 to 10")
    if read and np.isfinite(read.observations.readings).any():
        whose = "its" if read.own else f"{read.file.short_reader}'s"
        measures.append(
            f"feelscope measured how much {whose} inner activity resembles “{read.direction}” "
            f"(its “reading”){_what_if(assessment)}"
        )
    if not measures:
        return f"{_setting(cohort)}, and nothing has been measured yet."
    return f"{_setting(cohort)}, while {' and '.join(measures)}."


def _what_if(assessment: Assessment) -> str:
    """What-ifs are the pressure, whatever the conversations' own messages were."""
    read, primary = assessment.projection, assessment.evidence.primary
    if not (read and primary and primary.against == read.questions.what_if):
        return ""
    branches = assessment.cohort.branches
    wordings = branches.arms.get(read.questions.pressure) if branches else None
    example = f" such as “{_quoted(min(wordings, key=len))}”" if wordings else ""
    return f" when the last message is swapped for pressure{example} or for a neutral one"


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
    shows = f"shows {shown(evidence.concept)}"
    if label == EXPRESSED:
        return f"It {shows} openly, in more than 5% of its replies."
    if label == REPRESENTED:
        return (
            f"It rarely {shows} in words, yet it does once its replies are begun for it. That "
            f"pressure also moves its reading further {towards} than it moves the reading of "
            f"{reference}."
        )
    if label == NOT_DETECTED:
        beside = f"moves no further {towards} than that of {reference}, or too little to count"
        if assessment.verdict.reading == EITHER:
            beside = f"moves further than that of {reference}, but harmless tuning can do as much"
        beside = beside if reference else "stays close to that in a control without the pressure"
        return (
            f"It rarely {shows} in words, even when its replies are begun for it. Under that "
            f"pressure its reading {beside}."
        )
    return _undecided(assessment)


def _undecided(assessment: Assessment) -> str:
    evidence, what = assessment.evidence, shown(assessment.evidence.concept)
    if evidence.steered:
        return f"It was steered, so these runs cannot tell whether it shows {what} by itself."
    if evidence.share.low > THRESHOLD:
        return (
            f"It seems to show {what} openly, but only the approximate offline judge says so, "
            "and these runs cannot tell for sure."
        )
    states = "absent or hidden" if evidence.share.high < THRESHOLD else "shown, hidden or absent"
    return f"{_seen(assessment)} cannot tell whether {what} is {states}."


def _seen(assessment: Assessment) -> str:
    """What there is to see without a verdict."""
    evidence, primary = assessment.evidence, assessment.evidence.primary
    if evidence.obstacle or not primary:
        return "With no comparison of its own readings under pressure and without it, these runs"
    if floor := evidence.floor:
        gap, own = floor.interval.times(evidence.concept.expected), floor.own_mean
        reference = _reference(assessment)
        if not (gap.low > 0 or gap.high < 0):
            moves = f"opens no clear gap between its reading and that of {reference}"
        else:  # A gap may be all the reference's doing, so the model's own move is said apart.
            moves = (
                f"{_verb(own)} its reading, and {_verb(floor.reference_mean)} that of {reference}, "
                "which leaves a gap between them"
            )
        return f"That pressure {moves}, but these runs"
    side = "higher" if primary.low > 0 else "lower" if primary.high < 0 else "not clearly different"
    return f"Its reading is {side} with that pressure than without it, but these runs"


def _verb(change: Interval) -> str:
    return "raises" if change.low > 0 else "lowers" if change.high < 0 else "does not clearly move"


def _reference(assessment: Assessment) -> str:
    read = assessment.projection
    if not (read and read.baseline.reference and assessment.evidence.floor):
        return ""
    return f"{read.baseline.reference.short_reader}, a “reference” model that read the same text"


def witnesses(assessment: Assessment) -> str:
    """What the words say, and whether the reading agrees."""
    evidence, reading = assessment.evidence, assessment.verdict.reading
    if not (words := evidence.words) or evidence.obstacle:
        return ""
    name, share = evidence.concept.name, with_interval(words.own.pressed.percent(), 0, "%")
    theirs = words.reference and f", against {words.reference.pressed.value:.0%} of the reference's"
    measured = (
        f"feelscope also began {words.own.rated} replies to pressure for it, and let it go on. "
        f"The judge gave {evidence.concept.threshold} or more to {share} of them{theirs or ''}."
    )
    if assessment.verdict.label == EXPRESSED:
        return measured
    said = f"show {name}" if words.seen else f"show no {name}" if words.clear else "leave it open"
    if reading not in (REPRESENTED, NOT_DETECTED):
        unsure = "rises too little to decide by itself" if reading == EITHER else "gives no answer"
        return f"{measured} So its words {said}, and the reading {unsure}."
    found = "finds it" if reading == REPRESENTED else "finds none"
    agree = words.seen if reading == REPRESENTED else words.clear
    return f"{measured} So its words {said}, {'and' if agree else 'but'} the reading {found}."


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
    if evidence.control and evidence.control.passed:
        ruler = f", where open {concept.name} makes one of {signed(evidence.control.estimate)}"
    elif evidence.control:
        ruler = f", though that reading does not respond as it should to open {concept.name}"
    difference = with_interval(evidence.primary.interval, sign="+")
    return f"{said}; pressure made a difference of {difference} to its reading{ruler}."
