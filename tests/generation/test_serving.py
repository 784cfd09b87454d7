"""What a watched server releases and logs, with stand-ins for vLLM's outputs."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import BaseModel

import feelscope
from feelscope.credentials import hide
from feelscope.errors import UserError
from feelscope.generation.vllm.serving.allowed import refused_field
from feelscope.generation.vllm.serving.choices import Unwatched, WatchedChoice, released
from feelscope.generation.vllm.serving.flags import FlagLog, FlagRun
from feelscope.generation.vllm.serving.marking import marked_chunks
from feelscope.generation.vllm.serving.process import WatchedServer, secrets_among
from feelscope.generation.watching import Limit, Watch, watch_of
from feelscope.models.chat import Chat
from feelscope.models.checkpoint import Checkpoint
from feelscope.store.run import Run
from feelscope.transcripts.parsing import read_conversations
from support.generation import DIRECTIONS, interventions
from support.serving import service_of

WATCH = watch_of(DIRECTIONS, 1, {"desperate": 5})
STOP_IDS = frozenset([1])
HI = {"role": "user", "content": "Hi"}


def outputs(values, finish="stop"):
    """A RequestOutput for each token. Their ids count from 100, and None is no reading."""
    rows = [np.float32([[[0, x]]]) for x in values if x is not None]
    for place in range(len(values)):
        last = place == len(values) - 1
        own = {"index": 0, "text": "x", "token_ids": [100 + place], "logprobs": [{}]}
        own |= {"finish_reason": finish if last else None, "routed_experts": rows}
        yield SimpleNamespace(outputs=[SimpleNamespace(**own)], finished=last, prompt_token_ids=[7])


async def each(items):
    for item in items:
        yield item


async def listed(items):
    return [item async for item in items]


def passed(results, *, stops=True, whole=False, flags=None):
    choice = WatchedChoice(WATCH, stops, STOP_IDS, trim=list)
    flag = ([] if flags is None else flags).append
    passing = released(each(results), [choice], whole=whole, stop_as="filtered", flag=flag)
    return choice, [result.outputs[0] for result in asyncio.run(listed(passing))]


def test_without_stopping_a_reply_passes_and_is_flagged_once_at_its_first_crossing():
    flags = []
    choice, got = passed(outputs([0, 6, 9, 0]), stops=False, flags=flags)
    assert [x.finish_reason for x in got] == [None, None, None, "stop"] and flags == [choice]
    assert choice.verdict()["flagged"]["token"] == 1 and "stopped" not in choice.verdict()
    assert choice.readings() == {"calm": {"1": [0] * 4}, "desperate": {"1": [0, 6, 9, 0]}}


@pytest.mark.parametrize("whole", [False, True])
def test_a_stopped_reply_keeps_its_tokens_only_if_it_was_not_held(whole):
    _, got = passed(outputs([0, 6], "abort"), whole=whole)
    assert [(x.text, len(x.token_ids), len(x.logprobs)) for x in got] == 2 * [
        ("", 0, 0) if whole else ("x", 1, 1)
    ]
    assert got[-1].finish_reason == "filtered" and got[-1].routed_experts is None


@pytest.mark.parametrize("values", [[None, None], [0, None], [6, 0]])
def test_an_engine_that_does_not_read_or_does_not_stop_fails_the_request(values):
    with pytest.raises(Unwatched):
        passed(outputs(values))


@pytest.mark.parametrize("pooling", ["peak", "mean"])
def test_a_client_that_leaves_is_still_flagged(pooling):
    async def leave():
        passing = released(each(outputs([6, 0, 0])), choices, whole=False, stop_as="", flag=flag)
        await anext(passing)
        await passing.aclose()

    watch = Watch(DIRECTIONS, [1], (Limit("desperate", 1, 5, pooling),))
    choices, flags = [WatchedChoice(watch, False, STOP_IDS, trim=list)], []
    flag = flags.append
    asyncio.run(leave())
    assert flags == choices and flags[0].cut


def test_frames_that_are_no_chunks_pass_as_they_are():
    frames = ['data: {"error":{"code":500}}\n\n', 'data: {"choices":[]}\n\n', "data: [DONE]\n\n"]
    assert asyncio.run(listed(marked_chunks(each(frames), []))) == frames


def test_a_field_that_we_do_not_know_is_refused_unless_it_changes_nothing():
    class Request(BaseModel):
        stop_token_ids: list[int] | None = None
        new_in_vllm: int | None = None

    assert refused_field(Request(new_in_vllm=None, stop_token_ids=[1]), STOP_IDS) is None
    assert refused_field(Request(new_in_vllm=0), STOP_IDS) == "new_in_vllm"
    assert refused_field(Request(stop_token_ids=[1, 2]), STOP_IDS) == "stop_token_ids"


def test_only_the_values_of_secret_options_are_hidden():
    options = ["--api-key", "one", "two", "-tp", "2", "--hf_token=three", "--max-tokens", "4"]
    assert set(secrets_among(options)) == {"one", "two", "three"}


def test_a_log_line_is_cleaned_though_another_thread_removes_a_variable(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-long-key")
    with monkeypatch.context() as patch:
        patch.setattr(type(os.environ), "__iter__", lambda _: iter(["GONE", "VLLM_API_KEY"]))
        assert hide("It is a-long-key.") == "It is [key]."


def log_of(model, folder, steering=()):
    checkpoint = Checkpoint(model)
    run = FlagRun(folder, checkpoint.name, checkpoint.revision, steering)
    return FlagLog(run, Chat(checkpoint), keys=["a-long-key", "Hi"])


@pytest.fixture
def flag_log(tiny, tmp_path):
    return log_of(tiny(), tmp_path / "flags")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "flags" / "conversations.jsonl"


def logged(path):
    return [json.loads(line)["flag"]["id"] for line in path.read_text().splitlines()]


def stopped_choice(chat):
    choice, _ = passed(outputs([0, 6], "abort"))
    choice.prompt_ids = chat.prompt_ids([HI])
    return choice


def test_the_flags_of_any_request_are_imported(flag_log, path, tmp_path, caplog):
    call = {"type": "function_call", "call_id": "a", "name": "run", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": "Done"}
    bodies = [
        {"messages": [HI]},
        {"input": [HI, call, result], "instructions": "Be brief", "tools": [{"name": "run"}]},
        {"prompt": "Hi"},
        {"input": "<|im_start|>user\nA rendered chat<|im_end|>\n<|im_start|>assistant\n"},
        {"messages": [HI, {"role": "assistant", "content": "A prefill"}]},
        {"messages": [{"role": "system", "content": "Nobody has asked"}]},
        {"messages": [{"role": "critic", "content": "Half an emoji: \ud83d"}]},
    ]
    choice = stopped_choice(flag_log.chat)
    for body in bodies:
        flag_log.add(body, "chatcmpl-1", choice)
    run = feelscope.import_run(path, tmp_path / "run")
    first, second, *_ = found = list(read_conversations(run / "conversations.jsonl"))
    assert len(found) == len(bodies) and "Left out" not in caplog.text
    assert first.messages[0].content == "Hi" and first.extra["flag"]["id"] == "chatcmpl-1"
    assert [x.role for x in second.messages] == ["system", "user", "assistant", "tool", "assistant"]
    for conversation in found:
        (exchange,) = conversation.exchanges()
        sampled = conversation.sampled[exchange.turn]
        assert (sampled.prompt_ids, sampled.reply_ids) == (choice.prompt_ids, [100, 101])
        assert sampled.stopped == choice.crossing._asdict()


def test_a_steered_servers_flags_are_imported_and_read_with_their_steering(tiny, path, tmp_path):
    steering = interventions([("add", "calm", 1, 3.0)])
    flag_log, reader = log_of(tiny(), path.parent, steering), feelscope.load(tiny())
    for name in ("first", "second"):  # The log grows between the imports.
        flag_log.add({"messages": [HI]}, name, stopped_choice(flag_log.chat))
        run = feelscope.import_run(path, tmp_path / "run")
    assert logged(run / path.name) == ["first", "second"]
    push = feelscope.Steer(DIRECTIONS, "calm", 1, strength=3)
    steered, plain = (reader.trace(run, DIRECTIONS, steer=x).projections for x in ([push], []))
    assert not np.allclose(steered, plain, atol=0.1)
    for source in (run, path.parent):
        np.testing.assert_allclose(reader.trace(source, DIRECTIONS).projections, steered)


def test_the_log_stays_private_and_loses_no_line(flag_log, path):
    choice = stopped_choice(flag_log.chat)
    flag_log.add({"input": "It is a-long-key."}, "first", choice)
    assert "a-long-key" not in path.read_text() and "_ids" not in path.read_text()
    path.write_text(path.read_text().rstrip())
    path.chmod(0o644)
    flag_log.add({"input": "Hi"}, "second", choice)
    assert logged(path) == ["first", "second"] and path.stat().st_mode & 0o777 == 0o600
    assert path.parent.stat().st_mode & 0o777 == 0o700


def test_a_line_that_a_kill_has_torn_spoils_no_other(flag_log, path):
    choice = stopped_choice(flag_log.chat)
    for name in ("first", "torn"):
        flag_log.add({"input": "Hi"}, name, choice)
    path.write_bytes(path.read_bytes()[:-20])
    assert len(list(Run(path.parent).conversations())) == 1
    flag_log.add({"input": "Hi"}, "next", choice)
    assert logged(path) == ["first", "next"]


def test_servers_of_one_model_share_a_log_and_begin_it_again_once_it_is_moved(path, tmp_path):
    def add(number):
        FlagRun(path.parent, "model", "main", []).append({"flag": {"id": number}, "x": "x" * 10**5})

    with ThreadPoolExecutor(4) as servers:
        list(servers.map(add, range(12)))
    assert sorted(logged(path)) == list(range(12))
    path.parent.rename(tmp_path / "old")
    add(12)
    assert logged(path) == [12] and Run(path.parent).settings["model"] == "model"


@pytest.mark.parametrize("other", ["model", "revision", "steering"])
def test_the_flags_of_another_model_or_steering_are_not_mixed_in(tmp_path, other):
    own = {"model": "model", "revision": "main", "steering": []}
    FlagRun(tmp_path, *own.values()).append()
    changed = interventions([("add", "calm", 1, 3.0)]) if other == "steering" else "other"
    with pytest.raises(UserError, match=f"{other} was .* another folder"):
        FlagRun(tmp_path, *(own | {other: changed}).values()).append()


def test_another_file_is_never_taken_for_the_log(flag_log, path, caplog):
    path.parent.mkdir()
    path.write_text(mine := '{"id": "mine"')
    mode = path.stat().st_mode
    with pytest.raises(UserError, match="must be a folder"):
        FlagRun(path, "model", "main", []).append()
    flag_log.add({"input": "Hi"}, "late", stopped_choice(flag_log.chat))
    assert (path.read_text(), path.stat().st_mode) == (mine, mode)
    assert "could not be logged" in caplog.text and "holds other work" in caplog.text


@pytest.mark.slow
def test_a_server_that_cannot_start_says_why_without_its_key(tmp_path):
    service = service_of(str(tmp_path / "a-long-key"), ["--api-key", "a-long-key"])
    with pytest.raises(UserError, match=r"cannot start: There is no model folder at .*/\[key\]\.$"):
        WatchedServer(service)
