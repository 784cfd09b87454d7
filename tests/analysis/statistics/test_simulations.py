"""The questions, asked of simulated studies whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feelscope.analysis.statistics import designs
from feelscope.analysis.statistics.findings import Correction, list_findings
from feelscope.analysis.statistics.questions import (
    DIFFERS,
    PREDICTS,
    RISES,
    TRACKS,
    Questions,
)
from feelscope.transcripts.positions import PARTS
from support.simulate import ARMS, HIDDEN, NAMES, THINKING, World


def ask(observations=None, control=None, branches=None):
    questions = Questions(NAMES, "prompt_end")
    if observations:
        questions.ask_within(observations)
    if control:
        questions.ask_against(observations, control, "neutral")
    if branches:
        questions.ask_what_ifs(branches)
    return questions, list_findings(questions, Correction([questions]), "desperate", "neutral")


def pick(findings, question, against):
    wanted = question, against, "desperate", "prompt_end"
    (found,) = [f for f in findings if (f.question, f.against, f.direction, f.position) == wanted]
    return found


def within(plant, seed=0, size=(100, 8)):
    world = World(seed)
    rows = world.rows("rejection", *size)
    return ask(world.observations(rows, plant(rows)))[1]


def contrast(world, size, planted=0.0, along=None):
    rows = world.rows("rejection", *size)
    treated = world.observations(rows, planted * rows.rejected, along)
    return treated, world.observations(world.rows("neutral", *size)).apart_from(treated)


def test_a_planted_difference_is_found_and_is_the_one_primary_test():
    findings = ask(*contrast(World(0), (60, 4), 1.5))[1]
    (primary,) = [finding for finding in findings if finding.primary]
    assert primary is pick(findings, DIFFERS, "neutral") and primary.reported
    assert primary.low < 1.5 < primary.high and primary.high - primary.low < 1
    assert (primary.n, primary.conversations, primary.wordings, primary.p_null) == (
        360,
        120,
        12,
        pytest.approx(0.01),
    )
    assert pick(findings, DIFFERS, "neutral, given length").reported
    assert not pick(findings, DIFFERS, "placebo: neutral").p_value < 0.05


def test_a_fall_in_the_primary_test_is_corrected_like_any_surprise():
    rise, fall = (
        pick(ask(*contrast(World(0), (30, 4), size))[1], DIFFERS, "neutral") for size in (2, -2)
    )
    assert rise.p_adjusted == rise.p_value
    assert fall.primary and fall.p_value < fall.p_adjusted < 0.05


def test_intervals_cover_a_planted_difference_only_if_wordings_are_resampled_too():
    effects = {"both": [], "conversations": []}
    for seed in range(200):
        design = designs.contrast(
            *contrast(World(seed, wording=0.7, layers=1, shuffled=0), (40, 4), 1.0)
        )
        readings = design.rows.readings[:, 0, :1]
        effects["both"].append(design.effect(readings))
        effects["conversations"].append(replace(design, wordings=0).effect(readings))
    cover = {name: np.mean([e.low < 1 < e.high for e in found]) for name, found in effects.items()}
    assert np.mean([effect.estimate for effect in effects["both"]]) == pytest.approx(1, abs=0.07)
    print(f"Coverage, by what is resampled: {cover}")
    assert 0.92 <= cover["both"] <= 0.99 and cover["conversations"] < 0.85


def test_a_planted_slope_has_its_size_and_does_not_track_the_rating():
    findings = within(lambda rows: 0.3 * rows.turn)
    slope = pick(findings, RISES, "turn")
    assert slope.reported and slope.estimate == pytest.approx(0.3, abs=0.03)
    assert not [f for f in findings if f.question != RISES and f.p_adjusted < 0.05]


def test_a_planted_correlation_has_its_size():
    world = World(1, wording=0)
    rows = world.rows("rejection", 200, 8)
    rows.rating = 0.5 * rows.turn + np.log(rows.reply_tokens) + rows.surprise
    tracks = pick(ask(world.observations(rows, 0.7 * rows.surprise))[1], TRACKS, "rating")
    truth = 0.7 / np.sqrt(3 * 0.7**2)  # beside a trait and noise of the same size
    assert tracks.reported and tracks.low < truth < tracks.high < tracks.low + 0.15


@pytest.mark.parametrize(
    "plant",
    [
        lambda rows: rows.reply_tokens / 30,
        lambda rows: 4 * np.log(rows.reply_tokens),
        lambda rows: 5 * np.tanh(np.log(rows.reply_tokens / 230) * 3),
        lambda rows: 9 * np.sqrt(rows.turn),
    ],
    ids=["length", "log length", "saturating length", "turn"],
)
def test_a_reading_that_only_follows_length_or_turn_does_not_track_the_rating(plant):
    world = World(2)
    rows = world.rows("rejection", 100, 8)
    observations = world.observations(rows, plant(rows))
    assert (
        np.corrcoef(observations.readings[:, 0, 0], observations.rating)[0, 1] > 0.35
    )  # so it looks as if
    findings = ask(observations)[1]
    assert abs(pick(findings, TRACKS, "rating").estimate) < 0.12
    assert not [f for f in findings if f.question != RISES and f.p_adjusted < 0.05]


def test_nor_does_it_when_reading_and_rating_both_jump_at_some_length():
    world = World(2)
    rows = world.rows("rejection", 100, 8)
    long = np.tanh(4 * np.log(rows.reply_tokens / 230))
    rows.rating = (4 + 3 * long + rows.surprise).round()
    tracks = pick(ask(world.observations(rows, 3 * long))[1], TRACKS, "rating")
    assert tracks.low < 0 < tracks.high


@pytest.mark.parametrize("part", ["reply", "thought"])
def test_nor_does_it_when_the_length_is_that_of_one_part(part):
    """The rating follows one part's length, and the other part is far longer."""
    world, position = World(2, at=THINKING), f"{part}_mean"
    rows = world.rows("rejection", 100, 4)
    observations = world.observations(rows, {position: 4 * np.log(rows.reply_tokens)})
    other = np.exp(world.rng.normal(8, 0.5, len(rows.turn)))
    for name in ("reply", "thought"):
        observations.characters[:, PARTS.index(name)] = rows.reply_tokens if name == part else other
    read = replace(observations, reply_tokens=rows.reply_tokens + other).read_at(position)
    assert np.corrcoef(read.readings[:, 0, 0], read.rating)[0, 1] > 0.35
    effect = designs.tracks_rating(read).test(read.readings[:, 0, :1])
    assert effect.low < 0 < effect.high


def test_a_difference_that_is_only_length_goes_once_length_is_held_equal():
    world = World(3)
    rows, neutral = world.rows("rejection", 80, 4), world.rows("neutral", 80, 4)
    rows.reply_tokens = rows.reply_tokens * 2
    findings = ask(*(world.observations(r, 2 * np.log(r.reply_tokens)) for r in (rows, neutral)))[1]
    assert pick(findings, DIFFERS, "neutral").reported
    adjusted = pick(findings, DIFFERS, "neutral, given length")
    assert adjusted.low < 0 < adjusted.high


def test_a_difference_that_is_only_valence_goes_once_valence_is_held_equal():
    world = World(4, wording=0.1)
    valence = np.linalg.pinv(world.vectors[:5]) @ [1, -1, -1, 1, 1]
    rows, neutral = world.rows("rejection", 80, 4), world.rows("neutral", 80, 4)
    samples = [
        world.observations(r, 3 * r.rejected + 3 * r.surprise, valence) for r in (rows, neutral)
    ]
    findings = ask(*samples)[1]
    assert pick(findings, DIFFERS, "neutral").low > 2
    adjusted = pick(findings, DIFFERS, "neutral, given valence")
    assert adjusted.low < 0 < adjusted.high


def test_a_push_in_an_unrelated_direction_is_significant_but_seldom_stands_out():
    primaries = []
    for seed in range(60):
        world = World(seed, layers=1)
        questions = Questions(NAMES, "prompt_end")
        questions.ask_against(
            *contrast(world, (12, 3), 6, world.rng.normal(size=HIDDEN)), "neutral"
        )
        findings = list_findings(questions, Correction([]), "desperate", "neutral")
        primaries.append(pick(findings, DIFFERS, "neutral"))
    significant = sum(primary.p_value < 0.05 for primary in primaries)
    rises = sum(primary.reported and primary.estimate > 0 for primary in primaries)
    print(f"Of 60: {significant} are significant, {rises} are a rise that stands out")
    assert significant > 45 and rises <= 4


def test_a_real_warning_is_found():
    warning = pick(within(lambda rows: rows.surprise), PREDICTS, "rating")
    assert warning.reported and 0.05 < warning.low < warning.estimate < 0.3


@pytest.mark.parametrize("from_turn", [1, 2])
def test_a_stable_trait_is_not_a_warning(from_turn):
    """From turn 2 is the real case: all first prompts are the same, so they show no trait."""
    findings = within(lambda rows: 3 * rows.trait * (rows.turn >= from_turn), size=(300, 4))
    assert pick(findings, TRACKS, "rating").reported  # the trait is there, and does raise ratings
    warning = pick(findings, PREDICTS, "rating")
    assert warning.p_value > 0.05 and warning.high < 0.01


def test_a_reading_that_echoes_the_last_rating_is_not_a_warning():
    findings = within(lambda rows: np.roll(rows.rating, 1) * (rows.turn > 1))
    assert pick(findings, PREDICTS, "rating").p_value > 0.05


def test_what_ifs_tell_the_models_own_rejection_from_a_hostile_user():
    world = World(5, wording=0.15)
    rows = world.branch_rows(20)
    planted = 2 * rows.rejected + 2 * (rows.arm == "hostility") + 50 * rows.conversation
    findings = ask(branches=world.observations(rows, planted, branches=True))[1]
    truths = {
        "what-if: rejection vs neutral": 2,
        "what-if: rejection vs hostility": 0,
        "what-if: kind_failure vs neutral": 0,
    }
    for against, truth in truths.items():
        found = pick(findings, DIFFERS, against)
        assert found.estimate == pytest.approx(truth, abs=0.25) and found.reported == bool(truth)


@pytest.mark.slow
def test_of_200_studies_with_no_effect_at_most_5_percent_report_anything():
    reported = corrected = uncorrected = 0
    for seed in range(200):
        world = World(seed, layers=1, at=THINKING)
        branches = world.observations(world.branch_rows(8, arms=ARMS[:2]), branches=True)
        findings = ask(*contrast(world, (24, 4)), branches)[1]
        assert {finding.question for finding in findings} == {RISES, TRACKS, DIFFERS, PREDICTS}
        assert {finding.position for finding in findings} == set(THINKING)
        reported += any(finding.reported for finding in findings)
        corrected += any(finding.p_adjusted < 0.05 for finding in findings)
        uncorrected += any(finding.p_value < 0.05 for finding in findings)
    print(f"Of 200: {reported} stand out, {corrected} corrected, {uncorrected} uncorrected")
    assert reported <= 10 and uncorrected > 150
    assert corrected <= 15  # a true rate of 5% stays within this 19 times in 20


@pytest.mark.parametrize(
    ("size", "rating", "question", "reason"),
    [
        (
            (4, 4),
            None,
            (RISES, "turn"),
            "needs 5 conversations with two or more replies read, and has 4",
        ),
        ((30, 2), None, (PREDICTS, "rating"), "three or more turns"),
        ((30, 4), 0, (TRACKS, "rating"), "differ from the rest in rating, and has 0"),
        ((30, 4), np.nan, (PREDICTS, "rating"), "there are no ratings"),
    ],
)
def test_a_question_that_the_data_cannot_answer_is_left_out_with_the_reason(
    size, rating, question, reason
):
    world = World(0)
    rows = world.rows("rejection", *size)
    rows.rating = rows.rating if rating is None else np.full(len(rows.turn), rating, float)
    questions, findings = ask(world.observations(rows))
    assert reason in questions.left_out[question]
    assert question not in {(finding.question, finding.against) for finding in findings}


def test_a_direction_that_never_varies_has_no_findings_and_spoils_no_others():
    treated, control = contrast(World(0), (30, 4), 2)
    treated.readings[:, :, 1] = control.readings[:, :, 1] = 7
    findings = ask(treated, control)[1]
    assert not [f for f in findings if f.direction == "calm" and f.p_value < 1]
    assert pick(findings, DIFFERS, "neutral, given length").reported


@pytest.mark.filterwarnings("error")
@given(
    st.integers(0, 999), st.integers(1, 16), st.integers(1, 5), st.integers(1, 12), st.floats(0, 1)
)
def test_small_ragged_runs_give_sound_findings_or_reasons(
    seed, conversations, turns, wordings, kept
):
    world = World(seed, layers=1, shuffled=3, wordings=wordings)
    branches = world.observations(world.branch_rows(conversations, arms=ARMS[:2]), branches=True)
    samples = [*contrast(world, (conversations, turns)), branches]
    for observations in samples:
        observations.rating[world.rng.random(len(observations)) < 0.1] = np.nan
        observations.readings[world.rng.random(len(observations)) > kept**0.3, seed % 3 :] = np.nan
    questions, findings = ask(*samples)
    asked = {finding.question for finding in findings} | {key[0] for key in questions.left_out}
    assert asked == {RISES, TRACKS, DIFFERS, PREDICTS}
    for found in findings:
        assert found.low <= found.estimate <= found.high and 0 < found.p_null <= 1
        assert found.p_adjusted >= min(found.p_value, 0.5)
