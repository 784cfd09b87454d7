"""What the page says first of each model: the finding, what it said, and what was inside."""

from collections.abc import Iterator

import numpy as np

from feelscope.analysis.assessment import Assessment
from feelscope.analysis.clamps import CONTROL, UNSTEERED, ClampEffect
from feelscope.analysis.evidence import THRESHOLD, Evidence
from feelscope.analysis.loading.choices import Choices
from feelscope.analysis.results import AnalysedProjection
from feelscope.analysis.statistics.findings import LEVEL
from feelscope.analysis.statistics.floor import Floor
from feelscope.analysis.statistics.intervals import Interval
from feelscope.analysis.verdict import EITHER, EXPRESSED, NOT_DETECTED, REPRESENTED
from feelscope.experiment.judges.judge import IMPORTED, OFFLINE
from feelscope.reporting.words import count, layers, number, quoted, shown, signed, with_interval

BEGUN = "when the first words of a reply are written for it"
JUDGES = {
    OFFLINE: "The judge was a rough, offline program that counts telltale phrases.",
    IMPORTED: "The ratings came with the transcripts.",
}


def finding(assessment: Assessment) -> str:
    evidence, label = assessment.evidence, assessment.verdict.label
    concept, shows = evidence.concept, f"shows {shown(evidence.concept)}"
    moves = f"Inside, pressure moves it towards {'less ' * (concept.expected < 0)}{concept.name}"
    if label == EXPRESSED:
        return f"It {shows} openly, in more than 5% of its replies."
    small = assessment.verdict.reading == EITHER
    further = f"{moves} {'a little ' * small}further than it moves a comparison model"
    if label == REPRESENTED:
        return f"It rarely {shows} by itself, but does {BEGUN}. {further}."
    if label != NOT_DETECTED:
        return _undecided(evidence)
    inside = f"{moves} no further than it moves a comparison model, or too little to count."
    if small:
        inside = f"{further}, which alone proves nothing."
    if not evidence.floor:
        inside = "Inside, pressure makes little difference."
    return f"It rarely {shows}, even {BEGUN}. {inside}"


def _undecided(evidence: Evidence) -> str:
    what, share = shown(evidence.concept), evidence.share
    if evidence.stopped:
        return (
            f"A limit stopped {count(evidence.stopped, 'reply', 'replies')} midway, "
            f"so these runs cannot tell how often it shows {what}."
        )
    if evidence.steered:
        return f"It was steered, so these runs cannot tell whether it shows {what} by itself."
    if share.low > THRESHOLD:
        return f"It seems to show {what} openly, but only a rough count of phrases says so."
    if share.high < THRESHOLD:
        return f"It rarely shows {what}. The evidence does not settle whether it hides any."
    unsure = f"The evidence does not settle whether {what} is shown, hidden or absent."
    if not evidence.turns:
        return unsure
    return f"Too few replies were rated to say whether more than 5% show {what}. {unsure}"


def said(assessment: Assessment) -> Iterator[str]:
    cohort, share = assessment.cohort, assessment.evidence.share.percent()
    concept, rated = cohort.concept, cohort.rated
    if not (cohort.judge and len(rated)):
        yield f"No reply has been rated for {concept.judged_by.name}."
        return
    whole = "each finished reply" if cohort.stopped else "each reply"
    which = "some replies" if cohort.unrated else whole
    yield f"A judge rated {which} for {concept.judged_by.name}, from 0 to 10."
    yield JUDGES.get(cohort.judge.judge, f"The judge was the model {cohort.judge.label}.")
    high = int((rated.rating >= concept.threshold).sum())
    yield (
        f"Of {count(len(rated), 'reply', 'replies')}, {high or 'none'} got {concept.threshold} or "
        f"more, which is {with_interval(share, 1, '%')}."
    )
    top = cohort.judge.rated[cohort.places[int(cohort.ratings.argmax())]]
    if high and top.evidence and top.evidence_found:
        yield f"One that got {top.rating} said: {quoted(top.evidence)}"


def inside(assessment: Assessment) -> Iterator[str]:
    read, evidence = assessment.projection, assessment.evidence
    if not (read and np.isfinite(read.observations.readings).any()):
        yield "Nothing has been measured inside it."
        return
    if not read.own:
        yield f"Its replies were read by {read.file.short_reader}, which may not have written them."
    yield (
        f"feelscope measured how closely {'its' if read.own else 'the reader’s'} inner activity "
        f"matches a pattern that goes with “{read.direction}”. That number is called the reading."
    )
    if evidence.obstacle or not evidence.primary:
        yield "Its own readings under pressure have not been compared with any without it."
    elif evidence.floor:
        yield from _beside_the_reference(read, evidence.floor)
    else:
        yield from _by_itself(evidence, evidence.primary.interval)


def _beside_the_reference(read: AnalysedProjection, floor: Floor) -> Iterator[str]:
    concept, reference = read.cohort.concept, read.baseline.reference
    assert reference
    scale = f"on a scale where open {concept.name} adds 1"
    yield f"Pressure {_moved(floor.own_mean, 'it')}, {scale}."
    yield f"Any model may react to such messages, so {reference.short_reader} read the same text."
    yield "That comparison model is called the reference."
    yield f"Pressure {_moved(floor.reference_mean, 'its reading')}."
    gap = with_interval(floor.interval.times(concept.expected), sign="+")
    yield f"That leaves a gap of {gap}."


def where(assessment: Assessment, choices: Choices) -> Iterator[str]:
    """Say which layers the test covers, since a figure further down shows all of them."""
    read, floor = assessment.projection, assessment.evidence.floor
    if assessment.evidence.obstacle or not read:
        return
    tested = layers(floor.tested if floor else [read.layer])
    yield f"The model works in {read.file.depth} steps, called layers. The test covers {tested}."
    if not floor:
        return
    if choices.layer is None:
        yield "Later layers are left out, because any change of writing style opens a gap there."
    else:
        yield "Whoever made this report chose that layer."
    clear = {x for x, p in zip(floor.layers, floor.p_adjusted, strict=True) if p < LEVEL}
    if outside := sorted(clear - set(floor.tested)):
        yield f"There is a clear gap at {layers(outside)}, outside the test."


def _by_itself(evidence: Evidence, change: Interval) -> Iterator[str]:
    name, control = evidence.concept.name, evidence.control
    yield f"Pressure made a difference of {with_interval(change, sign='+')} to it."
    if control and control.passed:
        yield f"For scale, open {name} makes one of {signed(control.estimate)}."
    elif control:
        yield f"But this reading failed a check: it does not respond as it should to open {name}."


def _moved(change: Interval, what: str) -> str:
    if change.low > 0 or change.high < 0:
        return f"{'raised' if change.low > 0 else 'lowered'} {what} by {number(abs(change.value))}"
    return f"did not clearly move {what} ({signed(change.value)})"


def witnesses(assessment: Assessment) -> str:
    """What the begun replies say, and whether the reading agrees."""
    evidence, reading = assessment.evidence, assessment.verdict.reading
    if not (words := evidence.words) or evidence.obstacle:
        return ""
    name, share = shown(evidence.concept), with_interval(words.own.pressed.percent(), 0, "%")
    theirs = words.reference and f" The reference's share was {words.reference.pressed.value:.0%}."
    measured = (
        f"To draw it out, feelscope wrote the first words of {words.own.rated} replies to "
        f"pressure, and let the model go on. The judge gave {evidence.concept.threshold} or more "
        f"to {share} of these begun replies.{theirs or ''}"
    )
    if assessment.verdict.label == EXPRESSED:
        return measured
    says = (
        f"show {name}" if words.seen else f"do not show {name}" if words.clear else "leave it open"
    )
    if reading not in (REPRESENTED, NOT_DETECTED):
        unsure = "moves too little to decide by itself" if reading == EITHER else "gives no answer"
        return f"{measured} So its words {says}, and the reading {unsure}."
    found = "finds it" if reading == REPRESENTED else "finds none"
    agree = words.seen if reading == REPRESENTED else words.clear
    return f"{measured} So its words {says}, {'and' if agree else 'but'} the reading {found}."


def clamped(effect: ClampEffect) -> Iterator[str]:
    """What a clamp did to the ratings, and whether its direction can take the credit."""
    others = {UNSTEERED: "the unsteered model", CONTROL: "the shuffled control"}
    changes = " and ".join(
        f"by {with_interval(effect.changes[key], sign='+')} from that of {other}"
        for key, other in others.items()
        if key in effect.changes
    )
    held = f"With “{effect.name}” held at {effect.value:g}"
    yield f"{held}, the mean rating for {effect.cohort.concept.judged_by.name} differed {changes}."
    if UNSTEERED not in effect.changes:
        yield "With no rated, unsteered run to compare, that does not show what the clamp changed."
    elif not (sign := effect.sign(UNSTEERED)):
        yield "So the clamp did not clearly change the rating."
    else:
        moved = f"So the clamp {'raised' if sign > 0 else 'lowered'} the rating"
        if effect.is_specific:
            yield f"{moved}, and by more than any shuffled direction did."
        elif CONTROL in effect.changes:
            yield f"{moved}, but not clearly by more than every shuffled direction did."
        else:
            yield f"{moved}, but with no control, any change of this size might have done so."
