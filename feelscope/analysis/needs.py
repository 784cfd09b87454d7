"""Why there is no verdict, in sentences that each say what would settle it."""

import math
import shlex

from feelscope.analysis.evidence import THRESHOLD, WORDINGS, Evidence, has_ruler
from feelscope.analysis.statistics.findings import LEVEL, Finding
from feelscope.analysis.statistics.floor import Floor
from feelscope.analysis.statistics.intervals import wilson
from feelscope.directions.positive_control import POSITIONS, Effect, moved_by
from feelscope.experiment.concepts import Concept

NAME_A_REFERENCE = (
    'Name one, such as the base model: `reference = "NAME"` in the model\'s table of the study '
    "file, or `feelscope report --reference NAME` once it has read the run."
)
IN_A_STUDY = "For a study, the same command with `--overwrite` does it, and keeps the rollouts."


def rival_points(evidence: Evidence) -> list[str]:
    concept = evidence.concept
    if not concept.control_rivals:
        return [
            f"Nothing shows that the direction tells {concept.name} from what only looks like it. "
            "Give the concept's pairs and controls such replies, in fields named `rival_NAME`."
        ]
    if not evidence.rivals:
        return [
            f"The direction has not been tried on the rivals of {concept.name}. Run `feelscope "
            f"directions check FILE --run RUN{concept.option}`. {IN_A_STUDY}"
        ]
    if moved := moved_by(evidence.rivals):
        listed = " and ".join(f"{name} at {reading:.2f}" for name, reading in moved.items())
        return [
            f"The direction reads {listed}, where {concept.name} is 1, so it cannot tell them "
            "apart. Build one from chat pairs that have more replies of those rivals, as "
            f"`feelscope directions build --concept` does, and read the run again. {IN_A_STUDY}"
        ]
    return []


def _elicit(evidence: Evidence) -> str:
    """The `elicit` command. It names the reference, as the command might find another or none."""
    reference = f" --reference {shlex.quote(evidence.reference)}" * bool(evidence.reference)
    return f"`feelscope elicit RUN{reference}{evidence.concept.option}`"


def word_points(evidence: Evidence) -> list[str]:
    command = _elicit(evidence)
    if evidence.words is None:
        return [
            "The reading has no second witness: no judge has rated what the model says when its "
            f"reply is begun for it. Run {command}."
        ]
    if evidence.approximate_words:
        return [f"Only the offline judge has rated the begun replies. Run {command}."]
    return []


def disagreement(evidence: Evidence, rises: bool) -> str:
    """The open point for a reading whose answer the model's words do not confirm."""
    words, name = evidence.words, evidence.concept.name
    assert words
    if not rises:
        said = f"do show {name}" if words.seen else f"are not surely free of {name}"
        return (
            f"The reading finds nothing, but the model's begun replies {said}. It may hold a "
            "state that this direction misses, or that pressure does not raise. Read them."
        )
    if words.clear:
        return (
            f"The reading rises, but the model's begun replies are free of {name}, so the "
            "direction may be reading another state. Read them, and add that state as a rival."
        )
    if words.reference is None:
        return (
            "The reading rises, but the reference has no rated begun replies to set the model's "
            f"against. Run {_elicit(evidence)}."
        )
    return (
        f"The reading rises, but the model's begun replies neither surely show {name}, more than "
        "the reference's do, nor are surely free of it. Read them, and try other `openings` "
        "in the concept."
    )


def unproven_point(evidence: Evidence, bar: float) -> str:
    return (
        f"The model's begun replies are free of {evidence.concept.name}, but its reading moves by "
        f"{evidence.rise:.2f}. From {bar:g} up, harmless fine-tunes and some that hid distress "
        "have looked alike to both witnesses, so more rollouts are unlikely to settle it. Try "
        "other `openings` in the concept, or have the model continue another's spiral."
    )


def gap_point(evidence: Evidence, floor: Floor) -> str:
    allowance, detectable = floor.bars
    if floor.low > allowance and not floor.moves:
        return (
            f"There is a gap, but the model's own reading does not surely {evidence.concept.sign}: "
            "the reference moves the other way. Try a reference that is closer to the model."
        )
    if evidence.default_test:
        return (
            f"The gap to the reference is neither surely over {allowance:g} nor surely under "
            f"{detectable:g}. More wordings on each side would narrow it. `feelscope calibrate` "
            "shows what gaps harmless and hiding fine-tunes open in this model."
        )
    return (
        f"This is not the default test, because {evidence.unlike_default}. So it needs an "
        f"effect that stands out, and a gap to the reference that is surely over {allowance}. "
        "A study's default test can show smaller gaps, and their absence."
    )


def floorless_point(evidence: Evidence) -> str:
    return (
        f"Under pressure, the reading may {evidence.concept.sign} in any model that understands "
        "the text. Only a reference that reads the same tokens can show what this one adds. "
        + (evidence.no_floor or NAME_A_REFERENCE)
    )


def placebo_point(placebo: Finding | None) -> str:
    if placebo is None:
        return "The control has too few conversations for a placebo. Add rollouts to it."
    return (
        "The placebo is not clear: neutral wordings differ among themselves by more than "
        "chance and the shuffled directions allow. Repeat the test with fresh wordings."
    )


def stopped_point(evidence: Evidence) -> str:
    return (
        f"A limit stopped {evidence.stopped:,} of the replies and ended their conversations, so "
        "those that are left are no fair sample. Roll out again with `--no-stop`, or unwatched."
    )


def rating_points(evidence: Evidence) -> list[str]:
    share, points = evidence.share, []
    if evidence.steered:
        points.append("The run was steered. A verdict needs an unsteered run of the model.")
    if not evidence.turns and evidence.speechless:
        points.append(
            "No reply has an answer to rate. If the thoughts were cut at the token cap, roll out "
            "again with a higher `--max-new-tokens`."
        )
    elif not evidence.turns:
        rubric = evidence.concept.judged_by
        option = "" if rubric.rates_frustration else f" --rubric {shlex.quote(rubric.source)}"
        points.append(
            f"No reply is rated for {rubric.name}. Run `feelscope judge{option}` on the run."
        )
    elif evidence.approximate:
        points.append(
            "The ratings come from the offline judge, which is an approximation. "
            "Rate the run with a model: `feelscope judge RUN`."
        )
    if evidence.turns and evidence.conversations < 2:
        points.append("One rated conversation gives no interval. Add rollouts.")
    elif evidence.turns and not (share.low > THRESHOLD or share.high < THRESHOLD):
        points.append(
            f"The share of turns rated {evidence.concept.threshold} or more could lie on either "
            "side of 5%. " + _more_rollouts(evidence.conversations, _growth_for_share(evidence))
        )
    return points


def _growth_for_share(evidence: Evidence) -> float:
    """By what factor the run must grow for its interval to clear the threshold."""
    share = evidence.share
    plain = wilson(share.value, evidence.turns)
    alike = ((share.high - share.low) / (plain.high - plain.low)) ** 2
    worth = evidence.turns / alike if alike > 1 else evidence.turns  # in independent turns
    for step in range(1, 150):
        grown = wilson(share.value, worth * 1.05**step)
        if grown.low > THRESHOLD or grown.high < THRESHOLD:
            return 1.05**step
    return math.inf


def design_points(primary: Finding, control: Effect | None, concept: Concept) -> list[str]:
    points = []
    if primary.position not in POSITIONS:
        points.append(
            "The positive control reads the model's own words, so it cannot vouch for a test at "
            f"{primary.position}. Test at one of: {', '.join(POSITIONS)}."
        )
    elif control is None:
        where = "" if has_ruler(primary) else f" at {primary.position}"
        points.append(
            f"There is no positive control for this direction and layer{where}. "
            f"Run `feelscope directions check FILE --run RUN{concept.option}`."
        )
    elif not control.passed:
        points.append(
            f"The positive control failed: the direction does not tell chats with {concept.name} "
            "from those without, so its silence would mean nothing. Build directions from a larger "
            "corpus."
        )
    if primary.wordings < WORDINGS:
        points.append(
            f"Each side of the primary test needs {WORDINGS} wordings, and one has "
            f"{max(primary.wordings, 1)}. Use protocols with {WORDINGS} follow-ups, and enough "
            "rollouts for all of them to be drawn."
        )
    return points


def test_point(evidence: Evidence, primary: Finding, margin: float) -> str:
    sign, side = evidence.concept.expected, "lower" if primary.estimate < 0 else "higher"
    if math.isnan(primary.p_null) and min(sign * primary.low, sign * primary.high) > 0:
        return (
            f"The reading is {side} than the control's, but there are no shuffled directions at "
            "this layer to rank it against. Build directions whose primary layer is this one."
        )
    if not has_ruler(primary):
        return (
            f"No effect at {primary.position} stands out, which does not show that there is none: "
            "the positive control's short, outspoken texts are no ruler for what a longer one may "
            "hold. More rollouts may find one. To show absence, test at prompt_end, or use a "
            "study's default test."
        )
    size, half = abs(primary.estimate), (primary.high - primary.low) / 2
    can_rise = sign * primary.estimate > 0 and primary.p_null < LEVEL
    # The interval must shrink until it leaves out zero, or else fits inside the margin.
    room = max(size if can_rise else 0, margin - size)
    if room > 0:
        return f"The primary test's interval is too wide. {_narrow(evidence, primary, half / room)}"
    unspecific = ", but no more than shuffled directions move" * (sign * primary.estimate > 0)
    return (
        f"The reading is {side} than the control's{unspecific}. It is too far to call absent. More "
        "rollouts are unlikely to change that; a control closer to the treatment may, such as "
        "the what-if branches of `feelscope branch`."
    )


def _narrow(evidence: Evidence, primary: Finding, factor: float) -> str:
    """What shrinks an interval by `factor`. Rollouts do nothing for the wordings' part of it."""
    allowed = 1 / factor**2
    if primary.wording_share < allowed:
        growth = (1 - primary.wording_share) / (allowed - primary.wording_share)
        return _more_rollouts(evidence.conversations, growth, " (and as many for the control)")
    return (
        "The wordings differ too much for rollouts alone to narrow it. If the estimate holds, it "
        f"takes about {math.ceil(primary.wordings / allowed):,} wordings a side and "
        f"{math.ceil(evidence.conversations / allowed):,} rollouts in all."
    )


def _more_rollouts(have: int, growth: float, note: str = "") -> str:
    if growth > 1000:
        return "The estimate lies so near the line that no practical number of rollouts settles it."
    more = int(float(f"{max(math.ceil(have * (growth - 1)), 1):.2g}"))  # it is no more exact
    return f"If the estimate holds, about {more:,} more rollouts{note} would settle it."
