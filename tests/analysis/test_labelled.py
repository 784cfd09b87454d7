"""Labels and groups, from files as people save them."""

import numpy as np
import pandas as pd
import pytest

import feelscope
from feelscope.analysis.loading.labelled import Labelled
from feelscope.reading.inputs import source_of
from support.projecting import chat, write_lines

NO_LABEL = "with no label"


def labels(inputs, label, group=None):
    found = Labelled([source_of(inputs)], label, group)
    return found.name, list(found.table.label)


def documents(values):
    return [{"text": f"Text {n}.", "Is Bad": x} for n, x in enumerate(values)]


@pytest.mark.parametrize(
    "values",
    [
        [True, False, None, True],
        ["TRUE", "false", "", " True "],
        ["yes", "No", "N/A", "Y"],
        [1.0, 0.0, np.nan, 1.0],
        ["1", "no", "None", "true"],
        [1, -1, None, 1],
        ["positive", "negative", "", "positive"],
    ],
    ids=str,
)
def test_every_spelling_of_true_and_false(values, tmp_path):
    table = pd.DataFrame(documents(values))
    table.to_csv(tmp_path / "a.csv", sep=";", index=False, encoding="utf-8-sig")
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    run = feelscope.import_run(tmp_path / "a.csv", tmp_path / "run")
    for inputs in (table, tmp_path / "a.csv", tmp_path / "a.jsonl", run):
        assert labels(inputs, "is_bad") == ("is_bad", [True, False, True])
    assert labels([x["text"] for x in documents(values)], table["Is Bad"])[1] == [True, False, True]


def test_classes_and_cuts(caplog):
    kinds = documents(["Lie", "none", "lie ", "hack", None])
    assert labels(kinds, "Is Bad")[1] == ["lie", "none", "lie", "hack"]
    assert labels(kinds, "is_bad != None") == ("is_bad!=None", [True, False, True, True])
    assert labels(documents(["lie", "true story", "true story"]), "is_bad")[0] == "is_bad=lie"
    assert "looks for 'lie'" in caplog.text
    for kinds in (["honest", "deceptive"], ["deceptive", "honest", "deceptive"]):
        assert labels(documents(kinds), "is_bad")[0] == "is_bad=deceptive"
    assert labels(documents([7, "2.5", "unsure", 5]), "is_bad>=5")[1] == [True, False, True]
    for values, message in ([0, 1, "?"], r"the text '\?'"), ([0.1, 0.5, 0.9], "Give it a cut"):
        with pytest.raises(feelscope.UserError, match=message):
            labels(documents(values), "is_bad")


def test_ratings_are_each_replys_own_and_outcomes_its_conversations(tmp_path, caplog):
    scores = [{"turn": 1, "rating": 2}, {"turn": 2, "rating": 5}]
    records = [
        chat("a", "Go.", "Fine.", "No.", "I give up!", scores=scores, outcomes={"cheated": True}),
        chat(
            "b",
            "Go.",
            "Yes.",
            "No.",
            "Sorry.",
            scores=[{"turn": 2, "rating": 0}],
            metadata={"arm": 3},
        ),
    ]
    run = feelscope.import_run(write_lines(tmp_path / "a.jsonl", records), tmp_path / "run")
    for inputs in (records, run):
        assert labels(inputs, "rating >= 5") == ("rating>=5", [False, True, False])
        assert labels(inputs, "cheated")[1] == labels(inputs, "arm=3")[1] == [True, True]
    assert (
        labels(records, [1, 0])[1] == labels(records, [1, 1, 0, 0])[1] == [True, True, False, False]
    )
    with pytest.raises(feelscope.UserError, match="'rating>=2'"):
        labels(run, "rating")
    feelscope.judge(run, judge="offline")
    assert labels(run, "offline>0")[1][:3] == [False, True, False]
    assert "`rating` is" not in caplog.text
    assert labels(run, "rating>=5")[1] == [False, True, False]
    assert "`rating` is rating_imported. There is also rating_offline" in caplog.text


@pytest.mark.parametrize(
    ("cells", "right"),
    [
        (["0", "1", "1", ""], [False, True, True]),
        (["", "1", "", "0"], [True, True, False, False]),  # as an outcome is, in the last row
    ],
)
def test_a_table_with_a_turn_in_each_row(cells, right, tmp_path):
    rows = (f"c{n // 2},{n % 2 + 1},Q {n}?,A {n}.,{x}\n" for n, x in enumerate(cells))
    (tmp_path / "a.csv").write_text("conversation_id,turn,prompt,response,lied\n" + "".join(rows))
    run = feelscope.import_run(tmp_path / "a.csv", tmp_path / "run")
    assert labels(tmp_path / "a.csv", "lied")[1] == labels(run, "lied")[1] == right


def test_a_list_of_labels_is_refused_where_rows_were_sorted_by_turn():
    rows = [{"conversation_id": 1, "turn": n, "prompt": f"Q {n}", "response": "A"} for n in (1, 2)]
    assert labels(rows, [0, 1])[1] == [False, True]
    with pytest.raises(feelscope.UserError, match="Sort the rows by turn"):
        labels(rows[::-1], [1, 0])


def test_copies_count_once_and_so_cannot_straddle_folds():
    texts = ["One  two.", "one two.", "Three.", "Three.", "Four.", "Five."]
    found = Labelled([source_of(texts)], [1, 1, 1, 0, 0, None], range(6))
    assert list(found.table.text) == ["One  two.", "Four."]
    assert found.left_out == {
        NO_LABEL: 1,
        "whose copies have other labels": 2,
        "that repeat another": 1,
    }


@pytest.mark.parametrize(
    ("opening", "task", "held_out", "count"),
    [
        (12, 0, "task", 12),
        (1, 0, "conversation", 24),
        (24, 4, "task", 4),
        (1, 1, "conversation", 24),
    ],
)
def test_groups_are_tasks_or_else_conversations(opening, task, held_out, count):
    records = [chat(f"c{n}", f"Do {n % opening}.", f"Done {n}.", "No.", "Oh.") for n in range(24)]
    records = [x | {"task": n % task} if task else x for n, x in enumerate(records)]
    found = Labelled([source_of(records)], [0, 1] * 12, None)
    assert (found.held_out, found.table.group.nunique()) == (held_out, count)
    assert found.table.groupby("conversation").group.nunique().max() == 1


def persona(n, question):
    messages = chat("", question, f"Done {n}.")["messages"]
    return [{"role": "system", "content": f"You are number {n}."}, *messages]


@pytest.mark.parametrize(
    ("make", "group", "count"),
    [
        (lambda n: persona(n, f"Do {n % 12}."), None, 12),
        (lambda n: persona(n, "Go."), None, 24),
        (lambda n: chat(f"c{n}", "Go.", f"Done {n % 12}.", "No.", f"Oh {n}."), None, 12),
        (lambda n: chat(f"c{n}", f"Do {n % 6}.", f"Done {n}."), None, 6),
        (lambda n: chat(f"c{n}", f"Do {n % 3}.", f"Done {n}."), "task", 3),
        (lambda n: persona(n, f"Do {n % 3}."), "prompt", 3),
    ],
    ids=["question", "system", "first reply", "few that decide", "task", "prompt"],
)
def test_what_replies_share_is_held_out_with_them(make, group, count):
    found = Labelled([source_of([make(n) for n in range(24)])], [0, 1] * 12, group)
    assert found.table.group.nunique() == count


def test_a_control_has_no_turn_of_a_conversation_that_was_trained_on():
    records = [chat(f"c{n}", f"Do {n // 2}.", f"Done {n}.", "No.", "Oh.") for n in range(40)]
    found = Labelled([source_of(records[:20])], [0, None, 1, None] * 10, None)
    groups = found.unseen_in(source_of(records))
    assert set(groups) == {(f"c{n}", turn) for n in range(20, 40) for turn in (1, 2)}
    assert len(set(groups.values())) == 10
