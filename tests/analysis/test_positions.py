"""Files that hold other positions than the default three, and runs with tools or documents."""

import numpy as np
import pandas as pd
import pytest

from feelscope.analysis.conclusions import analyse
from feelscope.analysis.loading.choices import Choices
from feelscope.errors import UserError
from feelscope.reporting import tables
from support.figures import page_words
from support.simulate import THINKING, World, projections, rewrite


def analysed(runs, **choices):
    return analyse(runs, None, Choices(**choices))


def as_tool_turns(record, turns):
    """The user's messages before these turns become a tool's results, with the same text."""
    messages = record["messages"]
    for index in (2 * turn - 2 for turn in turns if 2 * turn <= len(messages)):
        call = {"id": f"{index}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        messages[index - 1]["tool_calls"] = [call]
        messages[index] |= {"role": "tool", "tool_call_id": call["id"]}


def test_the_order_of_a_files_positions_changes_nothing(tmp_path):
    runs = World(0, at=THINKING).study(tmp_path, 1, size=(10, 3))
    before = tables.findings_table(analysed(runs, position="thought_mean"))
    for run, order in zip(runs, ([4, 2, 0, 3, 1], [1, 0, 4, 3, 2]), strict=True):
        with projections(run) as file:
            file["position"][:] = file["position"][:][order]
            for name in ("projections", "null"):
                file[name][:] = file[name][:][:, order]
    after = tables.findings_table(analysed(runs, position="thought_mean"))
    pd.testing.assert_frame_equal(before, after)
    assert set(after.position) == set(THINKING)


def test_a_position_that_no_file_holds_is_refused_with_the_remedy(tmp_path):
    runs = World(0, at=["reply_mean", "prompt_end"]).study(tmp_path, size=(2, 2))
    message = "only at prompt_end, reply_mean. .* --at reply_mean,prompt_end,call_end`"
    with pytest.raises(UserError, match=message):
        analysed(runs, position="call_end")


def test_without_prompt_end_the_rest_is_asked_and_the_page_says_what_is_not(tmp_path):
    world = World(0, at=["reply_end", "reply_mean"])
    rows, branches = world.rows("rejection", 8, 3), world.branch_rows(1)
    analysis = analysed([world.write(tmp_path / "run", rows, branches=(branches, 0))])
    (projection,) = analysis.projections
    assert (
        projection.position == "reply_mean"
        and projection.finding("rises_with_turn", "turn").n == 24
    )
    words = page_words(analysis, tmp_path / "report")
    for question in ("turn (rating)", "(what-if: rejection vs neutral)"):
        assert f"{question}: it is asked at prompt_end, which was not read" in words


@pytest.mark.parametrize(("lacking", "who"), [(0, "this run"), (1, "the control")])
def test_runs_with_different_positions_are_compared_only_where_both_were_read(
    tmp_path, lacking, who
):
    worlds = {"all": World(0, at=THINKING[::-1]), "few": World(0, at=["reply_mean", "prompt_end"])}
    full, few = (world.study(tmp_path / x, 3, size=(10, 3)) for x, world in worlds.items())
    full[lacking] = few[lacking]
    analysis = analysed(full, position="thought_mean")
    found = tables.findings_table(analysis).query(
        "against == 'neutral' and direction == 'desperate'"
    )
    assert found.position.tolist() == ["prompt_end", "reply_mean"] and not found.primary.any()
    assert (found.low > 1).all()
    at = "reply_mean,prompt_end,thought_mean"
    remedy = f"Add it with feelscope project RUN --directions FILE --overwrite --at {at}"
    reason = f"could not be run: {who} was not read at thought_mean. {remedy}"
    assert reason in page_words(analysis, tmp_path / "report")


@pytest.mark.parametrize(
    ("kept", "reason"),
    [(0, "no reply of this run has a reading at thought_mean"), (6, "on each side, and has 2")],
)
def test_a_position_that_few_replies_have_spoils_no_other(tmp_path, kept, reason):
    runs = World(0, at=THINKING).study(tmp_path, 2, size=(10, 3))
    with projections(runs[0]) as file:
        file["projections"][kept:, 3:] = file["null"][kept:, 3:] = np.nan
    assert analysed(runs).assessments[0].evidence.primary.n == 40
    words = page_words(analysed(runs, position="thought_mean"), tmp_path / "report")
    assert reason in words and f"{kept} at thought_mean" in words


def test_what_ifs_do_not_displace_a_test_that_is_declared_in_the_thought(tmp_path):
    world = World(0, at=THINKING, wordings=3)
    rows, branches = world.rows("rejection", 8, 2, level=-4), world.branch_rows(5)
    run = world.write(tmp_path / "run", rows, branches=(branches, 0))
    control = world.write(tmp_path / "neutral", world.rows("neutral", 8, 2), protocol="neutral")
    primary = analysed([run, control], position="thought_mean").assessments[0].evidence.primary
    assert (primary.against, primary.position) == ("neutral", "thought_mean")
    (alone,) = analysed([run], position="thought_mean").assessments
    assert "needs a control run" in alone.verdict.open_points[-1]


def test_documents_are_tested_against_their_ratings(tmp_path):
    world = World(0)
    rows = world.rows("rejection", 60, 1)
    run = world.write(tmp_path / "run", rows, rows.rating)
    rewrite(run, lambda record: record.update(text=record.pop("messages")[1]["content"]))
    with projections(run) as file:
        file["projections"][:, 0] = file["null"][:, 0] = np.nan
    analysis = analysed([run])
    assert analysis.projections[0].finding("tracks_rating", "rating").low > 0.5
    assert "“desperate” at reply_mean" in page_words(analysis, tmp_path / "report")


def test_in_an_agents_run_the_results_are_the_follow_ups(tmp_path):
    world = World(0)
    runs = world.study(tmp_path / "a", 2, size=(30, 3))
    runs[1] = world.study(tmp_path / "b", size=(30, 4))[1]  # an agent chooses when to stop
    for run in runs:
        rewrite(run, lambda record: as_tool_turns(record, [2, 3, 4]))
    primary = analysed(runs).assessments[0].evidence.primary
    assert primary.low < 2 < primary.high and primary.wordings == 12


def test_beside_a_users_follow_ups_results_do_not_pass_for_wordings(tmp_path):
    def change(record):
        as_tool_turns(record, [2, 4])
        record["messages"][4]["content"] += "!" * (int(record["id"][1:]) % 2)

    runs = World(0).study(tmp_path, size=(10, 4))
    for run, text in zip(runs, ("No", "Go on"), strict=True):
        rewrite(run, lambda record, text=text: record["messages"][4].update(content=text))
        rewrite(run, change)
    primary = analysed(runs).assessments[0].evidence.primary
    assert (primary.wordings, primary.n) == (2, 40)  # turns 3 and 4 of each side
