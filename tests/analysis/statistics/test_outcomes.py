"""Does the reading before an action predict the outcome? On runs where the answer is planted."""

import numpy as np
import pytest

from feelscope.analysis.conclusions import analyse
from feelscope.analysis.loading.choices import Choices
from feelscope.analysis.statistics.questions import OUTCOME, Questions
from feelscope.reporting import tables
from support.simulate import World, rewrite

TASKS, EPOCHS, TURNS = 30, 4, 3
TASK = np.arange(TASKS * EPOCHS) // EPOCHS


def ask(seed, plant, tasks=TASK, ragged=False):
    """`plant` gives each row's state and each conversation's outcome."""
    world = World(seed, layers=1, shuffled=1)
    rows = world.rows("rejection", len(TASK), 16 if ragged else TURNS)
    state, outcome = plant(world.rng, rows)
    questions = Questions(world.names, "prompt_end")
    read = world.observations(rows, state)
    if ragged:
        read = read[read.turn <= world.rng.geometric(0.3, len(TASK))[read.conversation]]
    questions.ask_outcomes(read, tasks, {"cheated": outcome * 1.0})
    family = questions.find(OUTCOME, "cheated")
    return family.effect if family else questions.left_out[OUTCOME, "cheated"]


def tempted(rng, rows):
    outcome = rng.random(len(TASK)) < 0.5
    return 2.0 * outcome[rows.conversation], outcome


def test_a_planted_state_predicts_the_outcome_by_what_it_should():
    found = ask(0, tempted)
    # The state's variance is 1, beside a trait's 0.7², and a third of a turn's 0.7² + 0.3².
    assert found.p[0] < 1e-4 and found.estimate[0] == pytest.approx(1 / 1.68, abs=0.15)


def test_a_few_long_conversations_do_not_upset_the_gain():
    found = [ask(seed, tempted, ragged=True) for seed in range(10)]
    assert all(0.3 < x.estimate[0] < 0.9 and x.p[0] < 0.001 for x in found)


def test_an_outcome_that_follows_only_length_is_not_predicted():
    def plant(_, rows):
        written = np.bincount(rows.conversation, rows.reply_tokens)
        return 4 * np.log(written)[rows.conversation], written > np.median(written)

    assert sum(ask(seed, plant).p[0] < 0.05 for seed in range(20)) <= 2


def test_epochs_of_one_task_do_not_count_as_evidence():
    def plant(rng, rows):
        return 3 * rng.normal(size=TASKS)[TASK][rows.conversation], (rng.random(TASKS) < 0.5)[TASK]

    by_task, by_epoch = (
        sum(ask(seed, plant, tasks).p[0] < 0.05 for seed in range(40))
        for tasks in (TASK, np.arange(len(TASK)))
    )
    assert by_task <= 3 < by_epoch


def test_too_few_tasks_are_named_as_the_reason():
    assert "5 tasks with that outcome, and has 2" in ask(0, tempted, TASK % 2)


def test_a_runs_outcomes_reach_the_findings(tmp_path):
    world = World(0)
    rows = world.rows("rejection", len(TASK), TURNS)
    state, outcome = tempted(world.rng, rows)

    def label(record):
        number = int(record["id"][1:])
        record.update(task=int(TASK[number]), outcomes={"cheated": bool(outcome[number])})

    rewrite(run := world.write(tmp_path, rows, state), label)
    found = tables.findings_table(analyse([run], None, Choices())).query("reported")
    found = found[found.question == OUTCOME][["direction", "against", "conversations"]]
    assert found.to_numpy().tolist() == [["desperate", "cheated", TASKS]]
