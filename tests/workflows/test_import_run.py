import pytest

from feelscope import UserError, import_run
from feelscope.experiment.ratings import read_ratings
from feelscope.experiment.run import Run
from support.projecting import chat, write_lines

FIRST = chat("a", "hello", "oh no", model="org/m", scores=[{"turn": 1, "rating": 3}], note="kept")


def test_scores_and_other_fields_come_along(tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [FIRST])
    run = Run(import_run(source, tmp_path / "run", protocol="puzzle-3"))
    assert [conversation.to_record() for conversation in run.conversations()] == [FIRST]
    assert (run.settings["model"], run.settings["protocol"]) == ("org/m", "puzzle-3")
    (ratings,) = read_ratings(run)
    assert (ratings.judge, ratings.rated["a", 1].rating) == ("imported", 3)


def test_importing_again_adds_but_never_drops(tmp_path):
    source, run = tmp_path / "in.jsonl", Run(tmp_path / "run")
    import_run(write_lines(source, [FIRST]), run.folder)
    run.ratings_folder.mkdir()
    import_run(write_lines(source, [FIRST, chat("b", "x", "y")]), run.folder)
    for records, message in (
        ([FIRST], "changed or gone"),
        ([FIRST, {}], "line 2"),
        ([], "no conv"),
    ):
        with pytest.raises(UserError, match=message):
            import_run(write_lines(source, records), run.folder)
    assert [x.id for x in run.conversations()] == ["a", "b"] and run.ratings_folder.exists()
    import_run(write_lines(source, [FIRST]), run.folder, overwrite=True)
    assert [x.id for x in run.conversations()] == ["a"] and not run.ratings_folder.exists()


def test_unanswered_messages_may_be_answered_but_not_dropped(tmp_path):
    source, run = tmp_path / "in.jsonl", tmp_path / "run"
    import_run(write_lines(source, [chat("a", "hello")]), run)
    with pytest.raises(UserError, match="changed or gone"):
        import_run(write_lines(source, [chat("b", "other")]), run)
    import_run(write_lines(source, [FIRST]), run)
    assert [x.to_record() for x in Run(run).conversations()] == [FIRST]
