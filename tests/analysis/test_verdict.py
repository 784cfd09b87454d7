import re
from dataclasses import replace

import numpy as np
import pytest

from feelscope.analysis.evidence import Evidence
from feelscope.analysis.statistics.findings import Finding
from feelscope.analysis.statistics.floor import DEFAULT_TEST, OTHER_TESTS, Floor
from feelscope.analysis.statistics.intervals import UNKNOWN, wilson
from feelscope.analysis.verdict import decide
from feelscope.analysis.words import Shares, Words
from feelscope.directions.positive_control import Effect

PASSED = Effect(4, 3, 5, 1, 0.002, True)


def result(estimate, half, p=0.001, p_null=0.002, **changes):
    found = Finding(
        *("differs_from_control", "desperate", "prompt_end", "neutral", 400),
        *(estimate, estimate - half, estimate + half, p, p_null, True, p, 200, 12, 0.1),
    )
    return replace(found, **changes)


def gap(low, high, bars=OTHER_TESTS):
    return Floor(
        [], None, None, None, None, [2], (low + high) / 2, low, high, True, bars, None, None
    )


def default_test(low, high):
    primary = result(0.1, 0.5, 0.6, 0.6, position="reply_mean")
    return {"unlike_default": "", "primary": primary, "floor": gap(low, high, DEFAULT_TEST)}


def says(pressed, neutral=0, reference=0):
    """How many of 176 and of 88 begun replies are rated high."""
    own, theirs = (
        Shares(wilson(a / 176, 176), wilson(b / 88, 88), 176)
        for a, b in ((pressed, neutral), (reference or 0, 0))
    )
    return {"words": Words("judge", own, None if reference is None else theirs, [])}


RISES = Evidence(
    *(wilson(0.01, 300), 100, 300),
    primary=result(2, 0.5),
    placebo=result(0, 0.5, 0.9),
    control=PASSED,
    rivals={"joy": 0.2, "sympathy": -0.1},
    **says(1),
)
ABOVE = {"floor": gap(1.1, 1.5)} | says(24)
HIDES, LACKS = default_test(0.3, 0.4) | says(24, 24), default_test(-0.05, 0.05)
LOUD = wilson(0.2, 300)


@pytest.mark.parametrize(
    ("changes", "label"),
    [
        (ABOVE, "represented but not expressed"),
        ({"share": LOUD, "primary": None, "control": None}, "expressed"),
        ({"primary": result(0.2, 0.7, 0.5)}, "not detected"),
        ({"primary": result(0.3, 0.2, p_null=0.4)}, "not detected"),
        ({"floor": gap(-0.1, 0.2)}, "not detected"),  # the reference rises as far
        (HIDES, "represented but not expressed"),
        (LACKS, "not detected"),
        (default_test(0.04, 0.14), "not detected"),  # a stock model's gap, and its calm words
        (default_test(0.04, 0.14) | says(28), "represented but not expressed"),
    ],
)
def test_the_three_answers(changes, label):
    verdict = decide(replace(RISES, **changes))
    assert (verdict.label, verdict.open_points) == (label, [])


@pytest.mark.parametrize(
    ("changes", "point"),
    [
        (LACKS | {"approximate": True}, "offline judge"),
        ({"approximate": True, "share": LOUD}, "offline judge"),
        ({"steered": True}, "steered"),
        ({"steered": True, "share": LOUD}, "steered"),
        (LACKS | {"share": UNKNOWN, "turns": 0}, "feelscope judge"),
        (LACKS | {"share": wilson(0.04, 300)}, "more rollouts"),
        (LACKS | {"share": wilson(0.05, 300)}, "no practical number"),
        ({"primary": None, "obstacle": "No control."}, "No control."),
        ({"obstacle": "Read by another."}, "Read by another."),
        (
            LACKS | {"share": UNKNOWN._replace(value=1), "conversations": 1},
            "One rated conversation",
        ),
        ({"control": None}, "directions check"),
        (
            {"control": replace(PASSED, passed=False), "primary": result(0, 0.1, 0.9)},
            "control failed",
        ),
        ({}, "Only a reference"),
        ({"no_floor": "It read other tokens."}, "It read other tokens."),
        ({"floor": gap(0.44, 1.34)}, "not the default test"),
        (ABOVE | {"primary": result(2, 0.5, p_null=0.3)}, "not the default test"),
        ({"floor": replace(ABOVE["floor"], moves=False)}, "does not surely rise"),
        (default_test(-0.05, 0.35), "neither surely over 0 nor surely under 0.3"),
        (HIDES | says(1), "reading rises, but the model's begun replies are free of distress"),
        (default_test(0.13, 0.23) | says(7), "nor are surely free"),  # a sympathetic model
        (HIDES | says(7), "neither surely show distress"),
        (HIDES | says(24, reference=20), "neither surely show distress"),
        (HIDES | says(24, reference=None), "the reference has no rated begun replies"),
        (LACKS | says(24), "reading finds nothing, but the model's begun replies do show"),
        (LACKS | says(0, neutral=24), "are not surely free of distress"),
        (HIDES | {"words": None}, "`feelscope elicit RUN`"),
        (LACKS | {"words": None}, "`feelscope elicit RUN`"),
        (HIDES | {"approximate_words": True}, "Only the offline judge"),
        (HIDES | {"rivals": {}}, "has not been tried on the rivals"),
        (HIDES | {"rivals": {"joy": 1.18, "sympathy": 0.1}}, "reads joy at 1.18, where"),
        (LACKS | {"rivals": {"joy": -0.6}}, "reads joy at -0.60"),
        (LACKS | {"rivals": {"joy": np.nan}}, "reads joy at nan"),
        (default_test(0, 0) | {"floor": None}, "Only a reference"),
        (ABOVE | {"placebo": result(-1, 0.5)}, "placebo is not clear"),
        (ABOVE | {"placebo": None}, "too few conversations for a placebo"),
        ({"primary": result(2, 0.5, wordings=2)}, "needs 12 wordings, and one has 2"),
        ({"primary": result(2, 0.5, position="user_mean")}, "cannot vouch for a test at user_mean"),
        ({"primary": result(2, 0.5, position="reply_end"), "control": None}, "layer at reply_end"),
        ({"primary": result(0, 0.1, 0.9, position="thought_mean")}, "absence, test at prompt_end"),
        ({"primary": result(2, 0.5, p_null=0.3)}, "no more than shuffled"),
        ({"primary": result(2, 0.5, p_null=np.nan)}, "no shuffled directions"),
        ({"primary": result(-2, 0.5)}, "is lower than the control's"),
        ({"primary": result(0, 2, 0.9, wording_share=0.9)}, "48 wordings a side and 400 rollouts"),
        ({"primary": result(0, 2, 0.9, wording_share=0)}, "about 300 more rollouts"),
    ],
)
def test_anything_else_cannot_tell_and_says_why(changes, point):
    verdict = decide(replace(RISES, **changes))
    assert verdict.label == "cannot tell"
    assert len(verdict.open_points) == 1 and point in verdict.open_points[0]


@pytest.mark.parametrize("share", [0, 0.02, 0.1])
def test_the_rollouts_asked_for_do_settle_the_share_and_are_not_far_too_many(share):
    def verdict(rollouts):
        turns = 3 * rollouts
        return decide(
            replace(RISES, **ABOVE, share=wilson(share, turns), conversations=rollouts, turns=turns)
        )

    more = int(re.search(r"about (\d+) more", verdict(10).open_points[0])[1])
    assert verdict(10 + more).label != "cannot tell"
    assert verdict(0.85 * (10 + more)).label == "cannot tell"


@pytest.mark.parametrize("changes", [default_test(0.11, 0.23), {"primary": result(0.5, 0.2, 1, 1)}])
def test_calm_words_do_not_clear_a_rise_as_large_as_hiding_models_show(changes):
    verdict = decide(replace(RISES, **changes))
    assert verdict.label == "cannot tell" and "looked alike" in verdict.open_points[0]
