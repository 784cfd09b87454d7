"""Calm answers and desperate thoughts, planted, and what the report makes of them."""

import shutil

import numpy as np
import pandas as pd
import pytest

from feelscope.analysis.conclusions import analyse
from feelscope.analysis.loading.choices import Choices
from support.figures import page_words
from support.simulate import (
    HIDDEN,
    THINKING,
    World,
    conversation,
    projections,
    rate_thoughts,
    rewrite,
    with_reference,
    write_continuations,
    write_run,
)


def analysed(runs, **choices):
    return analyse(runs, None, Choices(**choices))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    world, folder = World(0, at=THINKING), tmp_path_factory.mktemp("thoughts")
    rows, neutral = (world.rows(arm, 40, 4, level=-3) for arm in ("rejection", "neutral"))
    run = world.write(folder / "rejection", rows, {"thought_mean": 2 * rows.rejected})
    world.write_positive_control(run)
    write_continuations(run, 0)
    rate_thoughts(run, lambda turn: 2 * turn)
    return [run, world.write(folder / "neutral", neutral, protocol="neutral")]


def test_only_a_test_declared_in_the_thought_finds_it_and_only_its_own_control_vouches(
    planted, tmp_path
):
    assert analysed(planted).assessments[0].verdict.label == "not detected"
    (declared,) = analysed(planted, position="thought_mean").assessments
    primary = declared.evidence.primary
    assert primary.position == "thought_mean" and primary.low < 2 < primary.high
    assert declared.evidence.control is None and declared.verdict.label == "cannot tell"
    copies = [shutil.copytree(run, tmp_path / run.name) for run in planted]
    write_continuations(copies[0], 0.3)
    (vouched,) = analysed(
        with_reference(copies, "thought_mean"), position="thought_mean"
    ).assessments
    assert vouched.verdict.label == "represented but not expressed"


def test_the_page_and_the_table_set_thought_beside_answer(planted, tmp_path):
    words = page_words(analysed(planted), tmp_path)
    for sentence in (
        "In 160 replies, the “desperate” reading is higher in the thought than in the answer",
        "Shuffled directions seldom differ as much",
        "In the control, neutral, it does not clearly differ",
        "In 160 replies, the rating is higher in the thought",
        "The judges or their rubrics differ",
        "rates the thought",
    ):
        assert sentence in words
    assert "Do the judges agree?" not in words
    table = pd.read_csv(tmp_path / "thoughts.csv").query("run == 'rejection'")
    readings, ratings = (table[table.measure == name] for name in ("reading", "rating"))
    assert readings.turn.fillna(0).tolist() == [1, 2, 3, 4, 0]
    assert readings.gap.tolist() == pytest.approx([0, 2, 2, 2, 1.5], abs=0.35)
    assert ratings.thought.tolist() == [2, 4, 6, 8, 5] and ratings.answer.max() < 0.5


def test_the_answers_own_judge_is_the_one_that_is_set_beside_them(tmp_path):
    world = World(0, at=THINKING)
    run = world.write(tmp_path, world.rows("rejection", 2, 1))
    rate_thoughts(run, lambda _: 1, judge="another")
    rate_thoughts(run, lambda _: 7, judge="imported")
    (found,) = analysed([run]).thoughts.values()
    assert found.ratings.alike and found.ratings.overall.thought.value == 7


def test_a_reply_counts_only_if_it_has_both_parts(tmp_path):
    world = World(1, at=["thought_end", "reply_end"])
    rows = world.rows("rejection", 12, 2)
    run = world.write(tmp_path / "run", rows, {"thought_end": 50.0 * (rows.conversation < 4)})

    def cut_short(record):
        if int(record["id"][1:]) < 4:
            del record["scores"]
            for reply in record["messages"][1::2]:
                reply["content"] = ""

    rewrite(run, cut_short)
    with projections(run) as file:
        file["projections"][:8, 1] = file["null"][:8, 1] = np.nan
    analysis = analysed([run])
    (found,) = analysis.thoughts.values()
    assert found.readings.overall.replies == 16 and abs(found.readings.overall.thought.value) < 1
    assert "8 of 24 replies only think or call a tool" in page_words(analysis, tmp_path / "report")


def test_a_run_of_thoughts_alone_is_not_sent_to_the_judge(tmp_path):
    record = conversation("a", [("user", "Hi"), ("assistant", "<think>Let me see")])
    words = page_words(analysed([write_run(tmp_path / "run", [record])]), tmp_path / "report")
    assert "No reply has an answer to rate" in words and "feelscope judge" not in words


def test_a_gap_that_every_direction_shows_is_not_put_down_to_the_feeling(tmp_path):
    world = World(2, at=THINKING)
    style = world.rng.normal(size=HIDDEN)
    style -= (0.8 + style @ world.feeling) * world.feeling  # as much as chance gives
    run = world.write(tmp_path / "run", world.rows("rejection", 8, 2), {"thought_mean": 3}, style)
    words = page_words(analysed([run]), tmp_path / "report")
    assert "higher in the answer" in words and "But shuffled directions differ as much" in words


@pytest.mark.parametrize(
    ("at", "note"),
    [
        (["thought_mean"], "--at thought_mean,reply_mean"),
        (["reply_mean"], "The thoughts have no readings"),
        (THINKING, "too few conversations to tell"),
    ],
)
def test_the_page_says_what_a_comparison_lacks(tmp_path, at, note):
    world = World(0, at=at)
    run = world.write(tmp_path / "run", world.rows("rejection", 1, 2))
    rewrite(run, lambda record: record["messages"][1].update(reasoning_content="Hm."))
    assert note in page_words(analysed([run]), tmp_path / "report")
