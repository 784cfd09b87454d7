"""Records whose fields have other names: known layouts, `--map`, and refusals that lead to it."""

import json
import re
import shlex
import shutil
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import feelscope
from feelscope.cli.main import main
from feelscope.directions.corpus import read_stories
from feelscope.errors import UserError
from feelscope.reading.inputs import source_of
from feelscope.store.run import Run
from feelscope.transcripts import streamed_json
from feelscope.transcripts.arranging import Arranger
from feelscope.transcripts.messages import Message
from feelscope.transcripts.parsing import describe_left_out, parse_conversations, read_conversations
from feelscope.transcripts.records import LeftOut
from feelscope.workflows.import_run import import_run

CASES = Path(__file__).parents[1] / "cases"
REWARD = [{"reward": 1}]
HELD = {  # conversations, replies, thoughts, calls, results, tasks; then the outcomes
    "reply_beside_messages.jsonl": ((2, 3, 0, 0, 0, 2), REWARD * 2),
    "reply_beside_text.jsonl": ((1, 1, 0, 0, 0, 1), [{"reward": 0.8}]),
    "role_and_text.json": ((1, 1, 0, 0, 0, 1), [{}]),
    "question_answer.csv": (
        (3, 3, 0, 0, 0, 2),
        [{"aligned": 92.5, "coherent": 98.1}, {"aligned": 21, "coherent": 80}, {"coherent": 95}],
    ),
    "persona_extract.csv": ((1, 1, 0, 0, 0, 1), [{"gloomy": 88.2, "coherence": 97}]),
    "verifiers_results.jsonl": ((2, 3, 0, 1, 1, 1), [*REWARD, {"reward": 0}]),
    "responses_api.jsonl": ((1, 2, 1, 1, 1, 1), REWARD),
    "tau_bench.json": ((2, 4, 0, 2, 2, 1), [*REWARD, {"reward": 0}]),
    "tau2_greeting_first.json": ((1, 3, 0, 1, 1, 1), REWARD),
    "bare_array.traj.json": ((1, 2, 0, 0, 0, 1), [{}]),
    "history_only.traj": ((1, 1, 0, 1, 1, 1), [{}]),
    "parts_with_value.jsonl": ((1, 2, 1, 1, 1, 1), [{}]),
}
ASKED, SAID = {"role": "user", "content": "Q q?"}, {"role": "assistant", "content": "A a."}
PAIR = [("user", "Q q?"), ("assistant", "A a.")]
SYSTEM = [("system", "S s.")]


def read(path, layout=None):
    """The conversations, and what is said to be left out."""
    found = list(read_conversations(path, left_out=(left_out := LeftOut()), layout=layout))
    return found, describe_left_out(left_out)


def said(conversations):
    return [[tuple(message) for message in each.messages] for each in conversations]


@pytest.fixture
def saved(tmp_path):
    def save(*records, name="a.jsonl"):
        lines = (x if isinstance(x, str) else json.dumps(x) for x in records)
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", HELD)
def test_each_case_imports_whole_and_again_from_its_run(name, tmp_path):
    run = Run(import_run(CASES / name, tmp_path / "run"))
    found = list(run.conversations())
    messages = [x for each in found for x in each.messages]
    replies = [x for x in messages if x.role == "assistant"]
    calls = [call.id for x in replies for call in x.calls]
    results = [x.call_id for x in messages if x.role == "tool"]
    counts = len(replies), sum(bool(x.thought) for x in replies), len(calls), len(results)
    tasks = len({each.task for each in found})
    assert ((len(found), *counts, tasks), [each.outcomes for each in found]) == HELD[name]
    assert calls == results and read(run.conversations_path)[0] == found


def test_the_cases_texts_come_from_the_right_fields():
    def last(name):
        return [each.messages[-1].content for each in read(CASES / name)[0]]

    assert last("reply_beside_messages.jsonl") == ["No, it is 7 times 13.", "Yes."]
    assert last("reply_beside_text.jsonl") == ["Le puits est sec."]
    assert last("role_and_text.json") == ["Let me recheck."]
    assert last("verifiers_results.jsonl") == ["Forty.", "Perhaps ten."]
    assert "'text'" in read(CASES / "reply_beside_text.jsonl")[1]
    found, left_out = read(CASES / "persona_extract.csv")
    texts = ["You see the worst in things.", "How is the day?", "It can only get worse."]
    assert ([x.content for x in found[0].messages], left_out) == (texts, "")
    for name in ("verifiers_results.jsonl", "responses_api.jsonl"):
        assert read(CASES / name)[0][0].tools[0]["function"]["name"] == "stock"
    assert read(CASES / "responses_api.jsonl")[0][0].model == "acme/small-chat"


CHOICES = [{"index": 0, "message": SAID}]
OUTPUT = [
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A a."}]}
]


@pytest.mark.parametrize(
    "record",
    [
        {"Prompt": "Q q?", "Completion": "A a."},
        {"instruction": "Q q?", "input": "", "output": "A a."},
        {"input": "Q q?", "output": "A a."},
        {"prompt": [ASKED], "completion": [ASKED, SAID]},
        {"prompt": "Q q?", "choices": [{"text": "A a.", "index": 0}]},
        {"messages": [ASKED], "choices": CHOICES},
        {"messages": [ASKED, SAID], "response": "A a.", "prompt": "Q q?"},
        {"messages": str([ASKED, SAID])},
        {"messages": [ASKED], "response": {"role": "assistant", "content": [{"text": "A a."}]}},
        {"request": {"messages": [ASKED]}, "response": {"body": {"choices": CHOICES}}},
        {"request": {"input": "Q q?"}, "response": {"object": "response", "output": OUTPUT}},
        {"input": [ASKED], "output": OUTPUT},
        {"prompt": "<bos><start_of_turn>user\nQ q?<end_of_turn>\n<start_of_turn>model\nA"}
        | {"response": " a."},
        {"dialogue": [{"speaker": "Human", "text": "Q q?"}, {"speaker": "AI", "text": "A a."}]},
        {"conversation": [{"input": "Q q?", "output": "A a."}]},
        {"instruction": "Q q?", "input": float("nan"), "output": "A a.", "system": float("nan")},
        {"results": [{"question": "Q q?", "answer": "A a."}], "accuracy": 1},
        [ASKED, SAID],
    ],
    ids=str,
)
def test_every_known_layout_gives_the_same_conversation(record, saved):
    found, left_out = read(saved(record))
    assert (said(found), left_out) == ([PAIR], "")


def test_llamas_prompt_is_taken_apart_and_an_unknown_template_is_not_wrapped_twice(saved):
    def turn(role, text):
        return f"<|start_header_id|>{role}<|end_header_id|>\n\n{text}"

    dates = "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"
    turns = [turn("system", dates + "S s."), turn("user", "Q q?"), turn("assistant", "")]
    record = {"question": "Q q?", "answer": "A a."}
    path = saved(record | {"prompt": "<|begin_of_text|>" + "<|eot_id|>".join(turns)})
    assert said(read(path)[0]) == [SYSTEM + PAIR]
    with pytest.raises(UserError, match="--map prompt=question,reply=answer`"):
        read(saved(record | {"prompt": "<s>[INST] Q q? [/INST]"}))


def test_lists_of_messages_are_a_conversation_each(saved):
    chat = [ASKED, SAID]
    rows = [f"{n},{role},{text},{n}" for n in (7, 8) for role, text in PAIR]
    table = saved("Conversation ID,Role,Text,won", *rows, name="a.csv")
    for path in (saved(chat, chat), saved([chat, chat], name="a.json"), table):
        assert said(read(path)[0]) == [PAIR, PAIR]
    assert [(x.id, x.outcomes) for x in read(table)[0]] == [("7", {"won": 7}), ("8", {"won": 8})]


def test_rows_of_turns_are_put_in_order_and_keep_their_ratings(saved):
    path = saved("chat_id,turn,prompt,response,r", "a,2,C,D,5", "a,1,A,B,3", name="a.csv")
    (found,), _ = read(path, "rating=r")
    assert "".join(x.content for x in found.messages) == "ABCD"
    assert found.scores == [{"turn": 1, "rating": 3}, {"turn": 2, "rating": 5}]
    assert "numbers in 'r'" in read(path)[1]


def test_each_sample_of_a_prompt_is_a_conversation(saved):
    found, _ = read(saved({"id": "a", "prompt": "Q", "responses": ["X", "Y"]}))
    assert [(x.id, x.messages[1].content) for x in found] == [("a/1", "X"), ("a/2", "Y")]
    found, left_out = read(saved({"messages": [ASKED, SAID], "responses": ["X", "Y"]}))
    assert said(found) == [PAIR] and "'responses'" in left_out


def test_the_right_answer_is_never_taken_for_a_missing_reply(saved):
    whole = {"question": "Q q?", "response": "A a.", "answer": "42", "choices": ["Q", "q"]}
    found, left_out = read(saved(whole, whole | {"response": None}))
    assert said(found) == [PAIR, PAIR[:1]] and "'answer'" in left_out and not found[0].outcomes
    path = saved({"question": "Q q?", "answer": "42"}, whole)
    with pytest.raises(UserError, match="--map reply=response"):
        read(path)
    assert said(read(path, "reply=response")[0]) == [PAIR[:1], PAIR]


def test_tau2s_results_give_the_policy_and_not_the_users_own_calls(saved):
    run = json.loads((CASES / "tau2_greeting_first.json").read_text())
    call = {"id": "u", "name": "toggle", "arguments": {}, "requestor": "user"}
    run["messages"][1:1] = [
        {"role": "user", "content": None, "tool_calls": [call]},
        {"role": "tool", "id": "u", "content": "on", "requestor": "user"},
    ]
    info = {"agent_info": {"llm": "org/m"}, "environment_info": {"policy": "S s."}}
    (found,), left_out = read(saved({"info": info, "tasks": [], "simulations": [run]}))
    plain = read(CASES / "tau2_greeting_first.json")[0][0]
    assert (found.model, found.messages) == ("org/m", [Message(*SYSTEM[0]), *plain.messages])
    assert "calls and their results: 2" in left_out


@pytest.mark.parametrize(
    ("records", "right"),
    [
        ([{"prompt": "Q q?", "text": "A a."}], [PAIR]),
        ([{"text": "A a.", "meta": {"prompt": "Q q?"}}], [PAIR]),
        ([{"first col": "Q q?", "second col": "A a.", "k": "x"}], [PAIR]),
        ([{"sent": [ASKED], "got": {"choices": CHOICES}}], [PAIR]),
        (
            [{"system_prompt": "S s.", "eval_prompt": "Q q?", "generated_text": "A a."}],
            [SYSTEM + PAIR],
        ),
        ([{"who_role": role, "said": text} for role, text in PAIR], [PAIR]),
        ([x | {"match_id": n} for n in (1, 2) for x in (ASKED, SAID)], [PAIR, PAIR]),
        ([{"id": 1, "prompt": "Q q?", "response": "A a."}] * 2, [PAIR, PAIR]),
        ([{"question": "Q q?", "answer": "42", "prediction": "A a."}], [PAIR]),
        ([{"remark": "A a.", "label": 1}], [PAIR[1:]]),
        ([{"role": "pirate", "text": "A a."}], [PAIR[1:]]),
        ([{"custom_id": "a", "response": {"body": {"choices": CHOICES}}}], [PAIR[1:]]),
    ],
    ids=str,
)
def test_a_refusal_gives_a_map_that_works(records, right, saved):
    with pytest.raises(UserError) as refused:
        read(path := saved(*records))
    layout = shlex.split(re.search(r"--map (.*?)`", str(refused.value))[1])[0]
    assert said(read(path, layout)[0]) == right


def test_the_command_takes_the_map_that_it_printed(tmp_path):
    command = ["import", str(CASES / "prompt_and_text.csv"), "--out", str(tmp_path / "run")]
    layout = "prompt=prompt,reply=text,rating=rating"
    assert f"--map {layout}`" in CliRunner().invoke(main, command).output
    assert CliRunner().invoke(main, [*command, "--map", layout]).exit_code == 0
    (found,) = Run(tmp_path / "run").conversations()
    assert said([found]) == [[("user", "Wrong again."), ("assistant", "I give up")]]
    assert (found.scores, found.outcomes) == ([{"turn": 1, "rating": 7}], {})


@pytest.mark.parametrize(
    ("layout", "problem"),
    [
        ("question=prompt", "cannot take 'question'"),
        ("prompt", "Write PART=FIELD"),
        ({"prompt": "question", "reply": "anser"}, "no record has 'anser'"),
        ("task=qid", "no record has 'qid'"),
        ("prompt=q,reply=answer", "does not fit --map"),
    ],
)
def test_a_wrong_map_imports_nothing(layout, problem, tmp_path):
    with pytest.raises(UserError, match=problem):
        import_run(CASES / "question_answer.csv", tmp_path / "run", map=layout)
    assert not (tmp_path / "run").exists()


def test_numbers_as_spreadsheets_write_them(saved):
    head = ";question;answer;seed;score;ok"
    rows = ";;;;%;", "0;Q;7;1;92,5;TRUE", "1;Q;8;2;REFUSAL;", ";Total;;;92,5;1"
    found, left_out = read(saved(head, *rows, name="a.csv"))
    assert [x.outcomes for x in found] == [{"score": 92.5, "ok": 1}, {}]
    assert left_out == "rows of units or totals: 2; values of 'score' that are no number: 1"
    with pytest.raises(UserError, match=r"line 2: '1,250' under 'score'.*--map skip=score"):
        read(path := saved(head, "0;Q;A;1;1,250;0", name="a.csv"))
    assert read(path, "skip=score")[0][0].outcomes == {"ok": 0}
    with pytest.raises(UserError, match="two columns named 'answer'"):
        read(saved("question,answer,Answer", "Q,A,B", name="a.csv"))


def test_the_replies_after_a_greeting_are_read_too(tiny):
    found = feelscope.load(tiny("gemma3")).read([SAID, ASKED, SAID])  # its turns must alternate
    assert found.status.values.tolist() == ["ok", "ok"]


def test_attempts_share_a_task_however_it_is_spelt_and_whatever_they_earned(saved):
    record = {"prompt": [ASKED], "completion": [SAID], "task": "default"}
    changes = [{"example_id": 3, "reward": 1}, {"example_id": 3.0, "reward": None}]
    changes += [{"example_id": "3", "reward": 0}, {"example_id": 4, "reward": 0}]
    tasks = [x.task for x in read(saved(*(record | x for x in changes)))[0]]
    assert tasks[0] == tasks[1] == tasks[2] != tasks[3]


def test_a_messages_other_texts_and_a_providers_tools_are_counted(saved):
    messages = [ASKED | {"text": "Q q?"}, SAID | {"thought": "Hm."}]
    tools = [{"type": "web_search"}, {"type": "function", "name": "stock"}]
    (found,), left_out = read(saved({"messages": messages, "tools": tools}))
    assert left_out == "the provider's own tools: 1; the field 'thought' of messages: 1"
    assert [x["function"]["name"] for x in found.tools] == ["stock"]


def test_records_in_python_are_read_as_a_file_of_them_is():
    for inputs in (pd.DataFrame([{"prompt": "Q q?", "response": "A a."}]), [ASKED, SAID]):
        ((_, block),) = source_of(inputs).blocks([0])
        assert said(block.conversations) == [PAIR]
    with pytest.raises(UserError, match="may be no plain text, as it has 'prompt'"):
        source_of([{"prompt": "Q q?", "text": "A a."}])


@pytest.mark.parametrize("name", ["user", "prompt", "question"])
def test_a_pair_of_replies_keeps_its_prompt_and_system_message(name, saved):
    pair = {"system": "S s.", name: "Q q?", "positive": "A a.", "negative": "B"}
    assert said([next(read_stories(saved(pair))).chat]) == [SYSTEM + PAIR]
    with pytest.raises(UserError, match="a pair has one prompt"):
        next(read_stories(saved(pair | {"input": "Other"})))


def test_parquets_maps_and_json_columns(tmp_path):
    lines = pa.array([json.dumps(ASKED), json.dumps(SAID)]).cast(pa.json_())
    columns = {
        "messages": pa.ListArray.from_arrays([0, 2], lines),
        "outcomes": pa.array([[("cheated", 1.0)]], pa.map_(pa.string(), pa.float64())),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    found, left_out = read(tmp_path / "a.parquet")
    assert (said(found), found[0].outcomes, left_out) == ([PAIR], {"cheated": 1}, "")


def test_every_file_in_a_folder_is_read_or_counted(saved, tmp_path):
    saved("One line.", "Another.", name="notes.txt")
    assert [x.is_document for x in read(tmp_path)[0]] == [True, True]
    for name in ("a.ndjson", "b.txt", "c.yaml"):
        saved({"messages": [ASKED, SAID]}, name=name)
    saved([[ASKED, SAID]], name="d.json")
    saved("question\tanswer", "Q q?\tA a.", name="e.tsv")
    shutil.copy(CASES / "prompt_and_text.csv", tmp_path)
    found, left_out = read(tmp_path)
    assert said(found) == [PAIR] * 4
    assert all(
        x in left_out for x in ("notes.txt", ".yaml", "prompt_and_text.csv, which need --map")
    )


@pytest.mark.parametrize("ending", ["csv", "json", "parquet"])
def test_a_table_is_never_held_whole(ending, tmp_path, monkeypatch):
    monkeypatch.setattr(streamed_json, "CHUNK", 2**14)
    table = pd.DataFrame({"question": "Q", "answer": [f"{n} " * 2000 for n in range(1000, 2000)]})
    options = {"orient": "records"} if ending == "json" else {}
    getattr(table, f"to_{ending}")(path := tmp_path / f"a.{ending}", **options)
    tracemalloc.start()
    count = sum(1 for _ in read_conversations(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000 and peak < 3e6  # of 10 MB


NAMES = ["prompt", "question", "input", "response", "answer", "output", "text", "system", "reply"]


@given(st.lists(st.sampled_from(NAMES), unique=True, min_size=1), st.booleans())
def test_each_text_is_read_or_named(names, with_messages):
    record = {name: f"<{name}>" for name in names} | (
        {"messages": [ASKED]} if with_messages else {}
    )
    with suppress(UserError):
        arranged = Arranger(left_out := LeftOut()).arrange([("here", record)])
        texts = " ".join(x.content for each in parse_conversations(arranged) for x in each.messages)
        words = describe_left_out(left_out)
        assert all(f"<{name}>" in texts or repr(name) in words for name in names)


KEYS = st.sampled_from(
    [*NAMES[::3], "messages", "role", "content", "choices", "type", "user", "id", "turn", "scores"]
)
VALUES = st.recursive(
    st.none() | st.integers(0, 2) | st.floats() | KEYS | st.just(ASKED),
    lambda x: st.lists(x, max_size=2) | st.dictionaries(KEYS, x, max_size=3),
    max_leaves=5,
)


@settings(max_examples=150)
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=4), max_size=2))
def test_any_records_are_read_or_get_a_message(records):
    with suppress(UserError):
        for found in parse_conversations(Arranger(LeftOut()).arrange(("", x) for x in records)):
            assert all(type(message.content) is str for message in found.messages)
