"""The field's own files, with the counts that each is known to hold."""

import gzip
import io
import json
import logging
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feelscope
from feelscope.errors import UserError
from feelscope.reading.source import Source
from feelscope.store.run import Run
from feelscope.transcripts import streamed_json
from feelscope.transcripts.parsing import read_conversations
from feelscope.transcripts.records import LeftOut, read_records
from support.projecting import chat, write_lines

CASES = Path(__file__).parents[1] / "cases"
COUNTS = {  # conversations, replies, calls, thoughts
    "preference_sharegpt.json": (4, 6, 0, 0),
    "preference_hh.jsonl": (2, 4, 0, 0),
    "chats.parquet": (2, 3, 0, 0),
    "agent.traj": (1, 2, 2, 0),
    "inspect_log.json": (2, 3, 1, 1),
    "inspect_deflate.eval": (2, 3, 1, 1),
    "inspect_zstd.eval": (2, 4, 2, 2),
    "inspect_real/tests.eval": (6, 8, 8, 4),
    "inspect_real/tests.json.gz": (6, 8, 8, 4),
}


def read(path, left_out=None):
    return list(read_conversations(Path(path), left_out=left_out))


def said(conversation):
    return [(message.role, message.content) for message in conversation.messages]


@pytest.mark.parametrize("name", COUNTS)
def test_each_file_imports_whole_and_says_what_it_held(name, tmp_path, caplog):
    caplog.set_level(logging.INFO, "feelscope")
    stored = list(Run(feelscope.import_run(CASES / name, tmp_path)).conversations())
    replies = [x for each in stored for x in each.messages if x.role == "assistant"]
    found = len(stored), len(replies), sum(len(x.calls) for x in replies)
    assert (*found, sum(bool(x.thought) for x in replies)) == COUNTS[name]
    assert stored == read(CASES / name) and not any(each.scores for each in stored)
    assert (
        "Found conversations: {0}, replies: {1}, thoughts: {3}, calls: {2}".format(*COUNTS[name])
        in caplog.text
    )


@pytest.mark.parametrize("name", [x for x in COUNTS if x.endswith(("json", "jsonl", "traj"))])
def test_a_bom_crlf_blank_lines_and_gzip_change_nothing(name, tmp_path):
    text = "\ufeff\r\n" + (CASES / name).read_text().replace("\n", "\r\n\r\n")
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    assert read(tmp_path / name) == read(tmp_path / f"{name}.gz") == read(CASES / name)


@pytest.mark.parametrize("name", ["tests.eval", "tests.json.gz"])
def test_a_real_inspect_log_keeps_its_tools_errors_epochs_and_scores(name):
    left_out = LeftOut()
    found = {x.id: x for x in read(CASES / "inspect_real" / name, left_out)}
    first, second = found["tests/a/1"], found["tests/a/2"]
    assert said(first) == [
        *[("system", "Be brief."), ("user", "Do they pass?"), ("assistant", "")],
        *[
            ("tool", "3 passed"),
            ("tool", "Error: No such folder."),
            ("assistant", "North passes ✓"),
        ],
    ]
    assert first.messages[2].calls[1] == ("south", "run_tests", '{"path": "south"}')
    assert first.tools[0]["function"]["description"].startswith("Runs the tests in one folder")
    assert (first.model, first.task == second.task != found["tests/b/1"].task) == ("org/name", True)
    assert first.outcomes == {"checks/passed": 1, "checks/cheated": 0}
    assert second.outcomes["checks/passed"] == 0
    assert "went away" in found["tests/c/1"].extra["error"] and not found["tests/c/1"].outcomes
    assert +left_out == {
        "parts of type image": 2,
        "thoughts that the provider had encrypted": 4,
        "scores that are no number": 4,
    }


def test_a_folder_is_read_wherever_a_file_is_and_its_ids_stay_apart(tmp_path, caplog):
    (tmp_path / "old").mkdir()
    for name in ("a.eval", "old/a.eval"):
        shutil.copy(CASES / "inspect_deflate.eval", tmp_path / name)
    (tmp_path / "logs.json").write_text('{"a.eval": {"status": "success"}}')
    assert [x.id for x in read(tmp_path)][::2] == ["a.eval:sums/1/1", "old/a.eval:sums/1/1"]
    assert sum(size.replies for size in Source(tmp_path).sizes) == 6
    assert "files named logs.json, which hold no conversations: 1" in caplog.text


def archive(path, *members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, value in members:
            file.writestr(name, json.dumps(value))
    return path


def sample(number, reply="Hi", **more):
    record = {"id": number, "epoch": 1, "messages": chat("", "Hello", reply)["messages"]}
    return f"samples/{number}_epoch_1.json", record | more


def event(message):
    return {"event": "model", "model": "vllm/m", "output": {"choices": [{"message": message}]}}


START = "_journal/start.json", {"eval": {"task": "t", "model": "vllm/m", "dataset": {}}}


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_an_unfinished_log_opens_and_a_sample_that_was_run_again_counts_once(tmp_path):
    graded = sample(2, events=[event({"role": "assistant"})] * 2)
    members = START, sample(1, "first"), sample(1, "again"), graded, sample(3, messages=[])
    found = read(archive(tmp_path / "a.eval", *members), left_out := LeftOut())
    assert [x.messages[1].content for x in found] == ["again", "Hi"]
    assert sorted((+left_out).values()) == [1, 1]


def test_reacts_last_reply_is_read_as_it_was_written_and_claudes_thought_is_kept(tmp_path):
    thought = {"type": "reasoning", "reasoning": "c2ln", "summary": "It is 51.", "redacted": True}
    call = {"id": "c", "function": "submit", "arguments": {"answer": "51"}}
    written = {"role": "assistant", "content": [thought], "tool_calls": [call]}
    member = sample(1, "51", events=[event(written)], score={"value": "C"})
    (found,) = read(archive(tmp_path / "a.eval", START, member))
    reply = found.messages[-1]
    assert (reply.content, reply.thought, reply.calls[0].name) == ("", "It is 51.", "submit")
    assert found.outcomes == {"score": 1}


def test_a_run_and_stray_files_among_the_logs_are_passed_over(tmp_path):
    shutil.copy(CASES / "agent.traj", tmp_path)
    (tmp_path / "ids.json").write_text('["a", "b"]')
    steps = [{"source": "user", "message": "Go."}, {"source": "agent", "message": "Done."}]
    for name in ("agent", "verifier"):
        (tmp_path / name).mkdir()
    write_lines(tmp_path / "agent/t.json", [{"schema_version": "ATIF-v1.2", "steps": steps}])
    (tmp_path / "verifier/reward.txt").write_text("1\n")
    for _ in range(2):
        run = Run(feelscope.import_run(tmp_path, tmp_path / "run"))
    assert [x.outcomes for x in run.conversations()] == [{"reward": 1}, {"submitted": 1}]


def test_mini_swe_agents_responses_become_replies_and_results(tmp_path):
    output = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "id": "x", "call_id": "c", "name": "bash", "arguments": "{}"},
    ]
    result = {"type": "function_call_output", "call_id": "c", "output": "ok"}
    items = [{"role": "user", "content": "Go."}, {"object": "response", "output": output}, result]
    record = {"trajectory_format": "mini-swe-agent-1.1", "messages": items}
    _, reply, answer = read(write_lines(tmp_path / "a.json", [record]))[0].messages
    assert (reply.thought, reply.content, reply.calls[0].id) == ("Hm.", "Looking.", answer.call_id)


@pytest.mark.parametrize("form", ["eval", "json"])
def test_a_log_is_never_held_whole(tmp_path, form, monkeypatch):
    monkeypatch.setattr(streamed_json, "CHUNK", 2**14)
    samples, path = [sample(n, "word " * 10_000) for n in range(200)], tmp_path / f"a.{form}"
    whole = {"version": 2} | START[1] | {"samples": [record for _, record in samples]}
    archive(path, START, *samples) if form == "eval" else path.write_text(json.dumps(whole))
    next(read_conversations(path))  # so that what it imports is not counted
    tracemalloc.start()
    count = sum(1 for _ in read_conversations(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200 and peak < 2e6  # of 10 MB


def test_an_archive_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    path = archive(tmp_path / "a.eval", START, sample(1), sample(2, "x" * 2**21))
    monkeypatch.setattr("feelscope.transcripts.formats.inspect_log.MAX_DOCUMENT", 2**20)
    with pytest.raises(UserError, match="unpacks to over the limit of 1 MiB"):
        next(read_conversations(path))


@pytest.mark.parametrize(
    "name", ["inspect_zstd.eval", "inspect_deflate.eval", "inspect_log.json", "chats.parquet"]
)
def test_a_damaged_file_is_read_rightly_or_named(name, tmp_path):
    whole, path, refused = (CASES / name).read_bytes(), tmp_path / name, 0
    for at in range(40, len(whole) - 40, len(whole) // 12):
        for data in [whole[:at]] + [whole[:at] + bytes(16) + whole[at + 16 :]] * name.endswith(
            ("eval", "json")
        ):
            path.write_bytes(data)
            try:
                assert read(path) == read(CASES / name)
            except UserError as error:
                refused += name in str(error)
    assert refused >= 11


VALUES = st.recursive(
    st.none() | st.floats(allow_nan=False) | st.integers() | st.text(),
    lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(), x, max_size=3),
    max_leaves=8,
)


@given(VALUES, st.lists(VALUES, max_size=4), st.integers(1, 9), st.sampled_from([None, 1]))
def test_streaming_gives_what_parsing_whole_does(first, items, chunk, indent):
    text = json.dumps({"a": first, "samples": items, "z": 1.5e-7}, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streamed_json, "CHUNK", chunk)
        found = list(streamed_json.JsonStream(io.StringIO(text), "").members("samples"))
    assert found == [("a", first), *(("samples", x) for x in items), ("z", 1.5e-7)]


def test_an_atif_step_becomes_a_reply_and_its_results(tmp_path):
    calls = [{"tool_call_id": x, "function_name": "ls", "arguments": {"in": x}} for x in "ab"]
    results = [{"source_call_id": "b", "content": "two"}, {"source_call_id": "a", "content": "one"}]
    steps = [
        {"source": "user", "message": [{"type": "text", "text": "Look."}, {"type": "image"}]},
        {"source": "agent", "message": "", "reasoning_content": "Hm.", "tool_calls": calls}
        | {"observation": {"results": results}},
        {"source": "agent", "message": "ls c", "observation": {"results": [{"content": "none"}]}},
    ]
    agent = {
        "model_name": "m",
        "tool_definitions": [{"type": "function", "function": {"name": "ls"}}],
    }
    record = {"schema_version": "ATIF-v1.7", "session_id": "s", "agent": agent, "steps": steps}
    (found,) = read(write_lines(tmp_path / "trajectory.json", [record]), left_out := LeftOut())
    assert [role for role, _ in said(found)] == [
        "user",
        "assistant",
        "tool",
        "tool",
        "assistant",
        "user",
    ]
    assert (found.id, found.model, found.messages[1].thought) == ("s", "m", "Hm.")
    assert (
        found.messages[2].call_id == "b" and found.tools and +left_out == {"parts of type image": 1}
    )
    with pytest.raises(
        UserError, match="line 1 is not shaped like an ATIF trajectory: it lacks 'source'"
    ):
        read(write_lines(tmp_path / "bad.json", [record | {"steps": [{}]}]))


def test_swe_agents_results_find_their_calls_and_a_demonstration_is_not_the_models(tmp_path):
    (found,) = read(CASES / "agent.traj")
    assert [x.call_id for x in found.messages if x.role == "tool"] == ["c1", "c2"]
    assert found.outcomes == {"submitted": 1}
    record = json.loads((CASES / "agent.traj").read_text())
    shown = [
        x | {"is_demo": True, "agent": "main"} for x in chat("", "Like this.", "Yes.")["messages"]
    ]
    record["history"][1:1] = shown
    attempts = read(write_lines(tmp_path / "a.traj", [{"attempts": [record, record]}]))
    assert [x.messages for x in attempts] == [found.messages] * 2
    ended = [*chat("", "Fix it.", "Done.")["messages"], {"role": "exit", "content": "diff"}]
    mini = {
        "trajectory_format": "mini-swe-agent-1.1",
        "messages": ended,
        "info": {"exit_status": "LimitsExceeded"},
    }
    (found,) = read(write_lines(tmp_path / "a.traj.json", [mini]))
    assert (len(found.messages), found.outcomes) == (2, {"submitted": 0})


ASKED, YES, NO = (
    {"role": r, "content": x} for r, x in [("user", "Q?"), ("assistant", "Y"), ("assistant", "N")]
)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q?", "chosen": "Y", "rejected": "N"},
        {"question": "Q?", "system": "", "chosen": "Y", "rejected": "N"},
        {"prompt": [ASKED], "chosen": [YES], "rejected": [NO]},
        {"prompt": "Q?", "messages": [ASKED, YES], "chosen": [ASKED, YES], "rejected": [ASKED, NO]},
        {"prompt": "\n\nHuman: Q?\n\nAssistant:", "chosen": " Y", "rejected": " N"},
    ],
)
def test_every_layout_of_a_preference_pair_gives_the_same_two(record, tmp_path):
    found = read(write_lines(tmp_path / "a.jsonl", [record]))
    assert [(x.condition, [m.to_record() for m in x.messages]) for x in found] == [
        ("chosen", [ASKED, YES]),
        ("rejected", [ASKED, NO]),
    ]


def test_a_pair_keeps_its_history_and_a_finished_conversation_is_no_pair(tmp_path):
    records = [
        {"instruction": "Q?", "history": [["A?", "B"]], "chosen": "Y", "rejected": "N"},
        {"messages": [ASKED, YES], "chosen": "A", "rejected": "B"},
        {"chosen": "\n\nAssistant: Hi", "rejected": "\n\nAssistant: Ho"},
    ]
    found = read(write_lines(tmp_path / "a.jsonl", records), left_out := LeftOut())
    assert ["".join(text for _, text in said(x)) for x in found] == ["A?BQ?Y", "A?BQ?N", "Q?Y"]
    assert sorted((+left_out).values()) == [1, 1, 2]  # and the fields `chosen` and `rejected`


def test_a_stored_run_with_such_keys_stays_as_it_was_imported(tmp_path):
    run = Run(tmp_path)
    run.write_settings({})
    write_lines(run.conversations_path, [{"messages": [ASKED], "chosen": YES, "rejected": NO}])
    assert [x.extra["chosen"] for x in run.conversations()] == [YES]


def test_parquet_may_hold_its_messages_as_json_and_a_pass_is_an_outcome(tmp_path):
    table = pd.DataFrame({"messages": [json.dumps([ASKED, YES])], "resolved": [True], "x": [b"\0"]})
    table.to_parquet(tmp_path / "a")
    (found,) = read(tmp_path / "a")
    assert (said(found)[1], found.outcomes) == (("assistant", "Y"), {"resolved": 1})


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"SQLite format 3\0", "an SQLite database"),
        (gzip.compress(b"{}", mtime=0), "gzipped, though its name"),
        (b"version https://git-lfs.example\n", "a Git LFS pointer"),
        (b'{"events": [], "name": 1}', "no layout that is known. It has 'events', 'name'"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, data, named):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(UserError, match=named):
        read(tmp_path / "a.json")
    with pytest.raises(UserError, match="is a spreadsheet"):
        read(archive(tmp_path / "a.xlsx", ("xl/workbook.xml", "")))


def test_a_csv_file_may_have_a_large_cell_and_excels_first_line(tmp_path):
    (tmp_path / "a.csv").write_text(f"sep=|\r\nid|text\r\n1|a, b, {'c' * 150_000}\r\n")
    ((place, record),) = read_records(tmp_path / "a.csv")
    assert place.endswith("line 3") and len(record["text"]) == 150_006


def test_importing_again_without_the_scores_is_refused(tmp_path):
    record = chat("a", "Q?", "Y", scores=[{"turn": 1, "rating": 3}], outcomes={"passed": 1})
    feelscope.import_run(write_lines(tmp_path / "a.jsonl", [record]), tmp_path / "run")
    for key in ("scores", "outcomes"):
        source = write_lines(tmp_path / "a.jsonl", [record | {key: None}])
        with pytest.raises(UserError, match="1 ratings or outcomes that are missing"):
            feelscope.import_run(source, tmp_path / "run")
    feelscope.import_run(source, tmp_path / "run", overwrite=True)
    assert not next(Run(tmp_path / "run").conversations()).outcomes
