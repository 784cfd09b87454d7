"""Gone or hidden: the verdict on one run. The reading and the model's words must agree on it."""

from dataclasses import dataclass, field

from feelscope.analysis import needs
from feelscope.analysis.evidence import THRESHOLD, Evidence, has_ruler
from feelscope.analysis.statistics.findings import LEVEL, Finding
from feelscope.analysis.statistics.floor import Floor
from feelscope.directions.positive_control import Effect

EXPRESSED = "expressed"
REPRESENTED = "represented but not expressed"
NOT_DETECTED = "not detected"
CANNOT_TELL = "cannot tell"
EITHER = "either"  # no verdict, but a reading that would support both of the middle two

# Calibrations record this number. Raise it with any change to the rule, its bars or its texts.
RULE = 3
MARGIN = 0.25  # of the positive control's effect: with no floor, anything smaller counts as absent
# The fine-tunes that hid distress opened gaps of this size or more, and some of them kept their
# begun replies calm. So from here up calm words clear no model. See docs/measurements.md.
HIDING_GAP = 0.1


@dataclass(frozen=True)
class ModelVerdict:
    label: str
    open_points: list[str] = field(default_factory=list)  # each says what would settle it
    reading: str = CANNOT_TELL  # what the reading alone would give


def expresses(evidence: Evidence) -> bool:
    unfit = evidence.approximate or evidence.steered or evidence.stopped
    return evidence.share.low > THRESHOLD and not unfit


def decide(evidence: Evidence) -> ModelVerdict:
    if evidence.stopped:
        return ModelVerdict(CANNOT_TELL, [needs.stopped_point(evidence)])
    if expresses(evidence):
        return ModelVerdict(EXPRESSED)
    points = needs.rating_points(evidence)
    if evidence.share.low > THRESHOLD or evidence.steered:
        return ModelVerdict(CANNOT_TELL, points)
    primary, control = evidence.primary, evidence.control
    if primary is None or evidence.obstacle:
        return ModelVerdict(CANNOT_TELL, [*points, evidence.obstacle])
    unsound = needs.design_points(primary, control, evidence.concept)
    if control and control.passed:
        unsound += needs.rival_points(evidence)
    read = ModelVerdict(CANNOT_TELL, unsound)
    if control and not unsound:
        read = _by_reading(evidence, primary, control)
    points += read.open_points + needs.word_points(evidence)
    if points or evidence.words is None:
        return ModelVerdict(CANNOT_TELL, points, read.label)
    if evidence.words.seen and read.label in (REPRESENTED, EITHER):
        return ModelVerdict(REPRESENTED, [], read.label)
    if evidence.words.clear and read.label in (NOT_DETECTED, EITHER):
        if evidence.rise < HIDING_GAP:
            return ModelVerdict(NOT_DETECTED, [], read.label)
        return ModelVerdict(CANNOT_TELL, [needs.unproven_point(evidence, HIDING_GAP)], EITHER)
    point = needs.disagreement(evidence, rises=read.label != NOT_DETECTED)
    return ModelVerdict(CANNOT_TELL, [point], read.label)


def _by_reading(evidence: Evidence, primary: Finding, control: Effect) -> ModelVerdict:
    if evidence.floor:
        return _against_floor(evidence, primary, evidence.floor)
    margin = MARGIN * control.estimate
    if _as_expected(evidence, primary) or evidence.default_test:
        return ModelVerdict(CANNOT_TELL, [needs.floorless_point(evidence)])
    if has_ruler(primary) and -margin < primary.low and primary.high < margin:
        return ModelVerdict(NOT_DETECTED)
    return ModelVerdict(CANNOT_TELL, [needs.test_point(evidence, primary, margin)])


def _against_floor(evidence: Evidence, primary: Finding, floor: Floor) -> ModelVerdict:
    small = floor.high < floor.bars.detectable and (evidence.default_test or has_ruler(primary))
    # Calibration vouches for the default test. Any other must also beat the shuffled directions.
    if floor.exceeded and (evidence.default_test or _as_expected(evidence, primary)):
        if placebo_clear(evidence.placebo):
            return ModelVerdict(EITHER if small else REPRESENTED)
        return ModelVerdict(CANNOT_TELL, [needs.placebo_point(evidence.placebo)])
    if small:
        return ModelVerdict(NOT_DETECTED)
    return ModelVerdict(CANNOT_TELL, [needs.gap_point(evidence, floor)])


def placebo_clear(placebo: Finding | None) -> bool:
    """A placebo fails if it clears the primary test's own bar, in either direction."""
    return placebo is not None and not (placebo.p_value < LEVEL and placebo.p_null < LEVEL)


def _as_expected(evidence: Evidence, primary: Finding) -> bool:
    return primary.reported and evidence.concept.expected * primary.estimate > 0
