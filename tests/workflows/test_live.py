"""Watching a reader and a rollout as they write, against a second pass over the same tokens."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import feelscope
from feelscope import Steer, UserError
from feelscope.cli.main import main
from feelscope.engine.directions import Directions
from feelscope.experiment.concepts import DISTRESS
from feelscope.experiment.rollouts.continuations import histories
from feelscope.generation.local.batcher import Generation
from feelscope.store.run import Run
from support import needs
from support.adapters import write_adapter
from support.generation import DIRECTIONS, QUESTIONS
from support.tiny import STOP_IDS, make_tokenizer

UNIT = DIRECTIONS.directions / np.linalg.norm(DIRECTIONS.directions, axis=-1, keepdims=True)
SET = replace(DIRECTIONS, directions=UNIT, primary_layer=2)
CHATS = [QUESTIONS[n % 2] * (1 + n // 4) + "!" * n for n in range(6)]
USUAL = {"protocol": "factual-3", "rollouts": 4, "max_new_tokens": 6, "dtype": "float32"}


@pytest.fixture(scope="module")
def reader(tiny):
    return feelscope.load(tiny("gemma4"), dtype="float32")


def turns_of(trace):
    places = pd.DataFrame({x: trace[x].values for x in ("conversation", "turn")})
    found = places.groupby(["conversation", "turn"]).indices
    return {place: trace.isel(token=rows) for place, rows in found.items()}


def require_like_a_second_pass(live, second, prefill=0):
    """A second pass also has the prompt and the prefill, and lacks any whitespace at the end."""
    compared, second = 0, turns_of(second.sel(layer=live.layer))
    for place, own in turns_of(live).items():
        theirs = second[place].isel(token=second[place].kind == "reply")
        theirs = theirs.isel(token=slice(prefill, None))
        own = own.isel(token=own.kind == "reply")
        assert own.token_id.values.tolist() == theirs.token_id.values.tolist()
        assert own.text.values.tolist()[:-1] == theirs.text.values.tolist()[:-1]
        np.testing.assert_allclose(own.projections, theirs.projections, rtol=0, atol=1e-4)
        compared += own.sizes["token"]
    assert compared > 0.8 * live.sizes["token"] > 0


@pytest.mark.parametrize(
    ("family", "engine", "adapted"),
    [
        ("gemma4", "native", False),
        pytest.param("gemma3", "transformers", False, marks=pytest.mark.slow),
        pytest.param("gemma3", "native", True, marks=pytest.mark.slow),
        pytest.param("gemma4", "transformers", True, marks=pytest.mark.slow),
    ],
)
def test_a_live_trace_is_that_of_a_second_pass(tiny, tmp_path, family, engine, adapted):
    model = write_adapter(tiny(family), tmp_path) if adapted else tiny(family)
    reader = feelscope.load(model, dtype="float32", engine=engine)
    push = Steer(SET, "calm", layers=[1, 2], strength=0.3)
    out = reader.generate(CHATS, 9, prefill="hello", steer=push, watch=SET)
    assert out.stopped == [False] * 6 and out.trace.attrs["live"]
    prefill = len(make_tokenizer().encode("hello", add_special_tokens=False))
    require_like_a_second_pass(out.trace, reader.trace(out.conversations, SET, steer=push), prefill)
    assert reader.generate(CHATS, 9, prefill="hello", steer=push).replies == out.replies


def test_a_stream_ends_at_the_crossing_and_the_mark_survives_files(reader, tmp_path):
    whole = turns_of(reader.generate(CHATS, 9, watch=SET, layers=2).trace)
    values = [x.projections.values[:, 0, 0] for x in whole.values()]
    line, seen = float(np.median([x.max() for x in values])), []
    out = reader.generate(CHATS, 9, watch=SET, stop_above={"calm": line}, on_token=seen.append)
    firsts = [int((x > line).argmax()) if x.max() > line else None for x in values]
    assert [x and x.token for x in out.crossings] == firsts and sum(out.stopped) == 3
    seen.sort(key=lambda token: token.chat)
    assert [x.token_id for x in seen] == out.trace.token_id.values.tolist()
    assert np.array_equal([x.readings for x in seen], out.trace.projections)

    (tmp_path / "out.jsonl").write_text("".join(json.dumps(x) + "\n" for x in out.conversations))
    run = Run(feelscope.import_run(tmp_path / "out.jsonl", tmp_path / "run"))
    assert run.format == 4  # which a release that knows no stops refuses
    SET.save(tmp_path / "set.safetensors")
    feelscope.project(run.folder, model=reader, directions=tmp_path / "set.safetensors")
    table = pd.read_csv(feelscope.export(run.folder, tmp_path / "out.csv"))
    table = table.drop_duplicates("conversation")
    assert (table.status == "stopped").tolist() == (table.stopped == 1).tolist() == out.stopped


def test_a_listener_may_read_and_its_error_leaves_the_reader_whole(reader):
    def listener(_):
        assert reader.read(["hello"], SET).sizes["reply"] == 1
        reader.generate(["hello"])

    before = reader.generate(CHATS[:1], 4)
    with pytest.raises(UserError, match="inside its own `on_token`"):
        reader.generate(CHATS, watch=SET, on_token=listener)
    assert reader.generate(CHATS[:1], 4) == before and before.trace is None
    with pytest.raises(UserError, match="needs directions to `watch`"):
        reader.generate(CHATS, on_token=print)


def make_it_write(monkeypatch, text):
    ids = [*make_tokenizer().encode(text, add_special_tokens=False), STOP_IDS[1]]
    monkeypatch.setattr(
        Generation, "append", lambda row, _: row.ids.append(ids[len(row.ids) - row.start])
    )


def probe_that_reads(reader, chat, values, pooling, window=1):
    """A probe whose threshold is 0.5, and which reads the reply's first tokens as these values."""
    whole = reader.generate([chat], watch={str(n): np.eye(48)[[n] * 4] for n in range(48)})
    states = whole.trace.projections.values[: len(values), 3].astype(float)  # read by the axes
    direction = np.linalg.lstsq(states, np.array(values), rcond=None)[0].astype("f4")
    np.testing.assert_allclose(states @ direction, values, atol=1e-3)
    scoring = {"pooling": pooling, "window": window, "threshold": np.float32([0.5])}
    return Directions(["x"], direction[None, None], [3], primary_layer=3, **scoring)


def score_of(probe, source, reader, folder):
    out = feelscope.score_probe(probe, source, out=folder / "scores.csv", model=reader)
    [row] = pd.read_csv(out).itertuples()
    return row


@pytest.mark.parametrize(
    ("pooling", "window", "values", "stops"),
    [
        ("last", 1, [0, 0, 1, 0], True),
        ("last", 1, [0, 0, 0, 1], False),
        ("mean", 1, [0, 1, 1, -1], True),
        ("peak", 4, [0, 1, 1, -1], True),  # without its newline, it is shorter than the window
        ("peak", 2, [0, 0, 0, 2], True),  # nobody can know yet that no word will follow
    ],
)
def test_a_probe_stops_what_it_flags_though_the_reply_ends_in_a_newline(
    reader, tmp_path, monkeypatch, pooling, window, values, stops
):
    make_it_write(monkeypatch, "X?!\n")
    probe = probe_that_reads(reader, "Go", values, pooling, window)
    out = reader.generate(["Go"], watch=probe)
    scored = score_of(probe, out.conversations, reader, tmp_path)
    assert out.stopped == [stops] == [scored.flagged] and out.cut == [False]
    assert not stops or out.crossings[0].reading == pytest.approx(scored.score, abs=1e-3)


CALL = {"open": "<c>", "close": "</c>", "content": "json", "repeats": True}
PARSER = {"start_anchor": "<start_of_turn>model", "fields": {"tool_calls": CALL, "content": {}}}
TOOLS = [{"type": "function", "function": {"name": "rm"}}]


@pytest.mark.parametrize(
    ("parser", "tools", "text", "said"),
    [
        (PARSER, TOOLS, 'So.<c>{"name":"!"}</c>', "So."),
        (PARSER, [], '<c>{"name":"rm"}</c><c>!', ""),
        (None, [], "<|channel|>x to=rm<|message|>!<|call|>", ""),
        (None, TOOLS, "<c>rm</c>!", ""),  # nothing says where a call begins
    ],
)
def test_a_stopped_reply_has_no_call_whole_or_half_written(
    reader, monkeypatch, parser, tools, text, said
):
    monkeypatch.setattr(reader.checkpoint.tokenizer, "response_template", parser, raising=False)
    make_it_write(monkeypatch, text)
    chat = {"messages": [{"role": "user", "content": "Go"}], "tools": tools}
    at = len(make_tokenizer().encode(text.partition("!")[0], add_special_tokens=False))
    probe = probe_that_reads(reader, chat, np.eye(at + 1)[at], "peak")
    out = reader.generate([chat], watch=probe)
    assert out.crossings[0].token == at and out.replies == [said]
    assert out.conversations[0]["messages"][-1] == {"role": "assistant", "content": said}
    assert (out.trace.text[-1], out.trace.kind[-1]) == ("!", "call")  # so `top` shows it


@pytest.fixture(scope="module")
def watched(reader, tmp_path_factory):
    """A run with no limit, and one that stops half of its conversations."""
    folder = tmp_path_factory.mktemp("watched")
    SET.save(path := folder / "set.safetensors")
    options = USUAL | {"model": reader, "watch": path, "layers": "1-2"}
    free = feelscope.rollout(out=folder / "free", **options | {"label": "mine"})
    calm = feelscope.open_tokens(free.folder).projections.sel(layer=2, direction="calm")
    line = float(calm.groupby("conversation").max().median())
    options["stop_above"] = [f"calm:2:{line}"]
    return free, feelscope.rollout(out=folder / "limited", **options), options, line


@pytest.fixture
def copied(watched, tmp_path):
    return Run(shutil.copytree(watched[1].folder, tmp_path / "run"))


def test_a_watched_run_opens_with_no_second_pass_and_beside_one(watched, reader, tmp_path):
    free, _, options, _ = watched
    run = shutil.copytree(free.folder, tmp_path / "run")
    live, pooled = feelscope.open_tokens(run), feelscope.open(run)
    calm = live.projections.sel(layer=2, direction="calm")[live.kind == "reply"]
    assert feelscope.top(run, "calm", n=1, label="mine")[0].reading == calm.max()
    table = pd.read_csv(feelscope.export(run, tmp_path / "tokens.csv", tokens=True))
    assert len(table) == live.projections.size and set(table.directions) == {"live"}

    feelscope.project(run, model=reader, directions=options["watch"], tokens=2)
    second = feelscope.open(run)
    assert "live" not in second.attrs and pooled.attrs["live"]
    wanted = second.projections.sel(position=pooled.position, layer=[1, 2])
    np.testing.assert_allclose(pooled.projections, wanted, rtol=0, atol=1e-4)
    assert pooled.fingerprint.equals(second.fingerprint)
    require_like_a_second_pass(live.sel(layer=[2]), feelscope.open_tokens(run))
    assert feelscope.top(run, "calm", kind="user") and feelscope.top(run, "calm", layer=1)
    assert feelscope.open_tokens(run / "live").identical(live)


def test_a_stop_ends_the_conversation_and_nothing_builds_on_it(watched, copied, reader, tmp_path):
    free, _, _, line = watched
    ended = {x.id: x for x in copied.conversations() if x.stopped}
    assert len(ended) == 2
    for whole in (x for x in free.conversations() if x.id in ended):
        [turn] = ended[whole.id].stopped
        how = ended[whole.id].sampled[turn]
        assert len(ended[whole.id].messages) == 2 * turn and how.stopped["reading"] > line
        assert how.reply_ids == whole.sampled[turn].reply_ids[: how.stopped["token"] + 1]
    stops = {(name, *x.stopped) for name, x in ended.items()}
    replies = sum(len(x.sampled) for x in copied.conversations())
    assert not stops & {(x.conversation.id, x.turn) for x in histories(copied, DISTRESS)}
    assert feelscope.branch(copied.folder, arms={"a": ["No."]}) == replies - 2
    feelscope.judge(copied.folder, judge="offline")
    talk, live, judged, *_ = feelscope.status(copied.folder)
    assert "2 stopped at a limit" in talk.state and live.next_command is None
    assert "2 stopped and so not rated" in judged.state and judged.state.endswith("; 0 left")
    going_on = {"continue_from": copied.folder, "protocol": "neutral-8", "max_new_tokens": 1}
    going_on["from_turn"] = max(turn for _, turn in stops) + 1
    more = feelscope.rollout(model=reader, out=tmp_path / "more", **USUAL | going_on)
    assert not {x.extra["continues"] for x in more.conversations()} & ended.keys()


def test_an_interrupted_run_opens_with_no_model_and_resumes_only_under_its_own_watch(
    watched, copied, caplog
):
    *_, options, line = watched
    whole = feelscope.open_tokens(copied.folder)
    lines = copied.conversations_path.read_bytes().splitlines(keepends=True)
    copied.conversations_path.write_bytes(b"".join(lines[:2]) + lines[2][:30])
    copied.live_path.unlink()
    with pytest.raises(UserError, match="found none"):
        feelscope.open_tokens(copied.folder)
    command = feelscope.status(copied.folder)[1].next_command
    assert command.startswith("feelscope merge") and command in caplog.text
    assert feelscope.merge(copied.folder) == [copied.live_path]
    first_two = whole.isel(token=whole.conversation.isin(["rollout-1", "rollout-2"]))
    assert np.array_equal(feelscope.open_tokens(copied.folder).projections, first_two.projections)
    unwatched = dict.fromkeys(["watch", "layers", "stop_above"])
    for change in ({"stop_above": [f"calm:2:{line + 1}"]}, {"layers": 2}, unwatched):
        with pytest.raises(UserError, match=r"other settings: watch"):
            feelscope.rollout(out=copied.folder, **options | change)
    command = feelscope.status(copied.folder)[0].next_command
    words = shlex.split(command.replace("WATCHED_FILE", str(options["watch"])))[1:]
    assert CliRunner().invoke(main, words, catch_exceptions=False).exit_code == 0
    resumed = feelscope.open_tokens(copied.folder)
    assert resumed.token_id.equals(whole.token_id)
    np.testing.assert_allclose(resumed.projections, whole.projections, rtol=0, atol=1e-4)
    plain = feelscope.rollout(out=copied.folder, overwrite=True, **options | unwatched)
    assert not plain.live_path.parent.exists() and "watch" not in plain.settings
    assert plain.format == 2
    with pytest.raises(UserError, match="watch was not set"):
        feelscope.rollout(out=copied.folder, **options)


def test_an_edited_reply_loses_its_live_readings(copied):
    first, *rest = copied.conversations_path.read_text().splitlines(keepends=True)
    record = json.loads(first)
    record["messages"][1]["content"] = "Another reply."
    copied.conversations_path.write_text("".join([json.dumps(record) + "\n", *rest]))
    left = set(feelscope.open_tokens(copied.folder).conversation.values)
    assert left == {"rollout-2", "rollout-3", "rollout-4"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_url": "http://127.0.0.1:9/v1", "dtype": "auto"}, "cannot be watched"),
        ({"stop_above": ["calm:2:1"], "no_stop": True}, "either --stop-above or --no-stop"),
        ({"watch": None, "layers": 2}, "need directions to watch"),
        ({"watch": {"x": np.ones((4, 7))}}, "hidden size of 48"),
    ],
)
def test_a_watch_that_cannot_work_writes_nothing(tiny, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        feelscope.rollout(model=tiny(), out=tmp_path / "run", **USUAL | {"watch": SET} | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_report_colours_live_tokens_and_counts_the_stops(watched, copied, reader, tmp_path):
    feelscope.judge(copied.folder, judge="offline")
    for _ in ("live readings alone", "beside a second pass with no traces"):
        report = feelscope.report([copied.folder, watched[0].folder], tmp_path / "report")
        page = report.page.read_text()
        assert "A limit stopped 2 of" in page and report.verdicts[0].endswith("cannot tell")
        assert page.count('"reach"') == 2  # each run's scale of colours
        assert pd.read_csv(tmp_path / "report/turns.csv").stopped.sum() == 2
        feelscope.project(copied.folder, model=reader, directions=watched[2]["watch"])


KILLED = """
import json, os, sys, feelscope
from feelscope.files import Journal
append, left = Journal.append, iter([True, False])
Journal.append = lambda *given: append(*given) if next(left) else os.kill(os.getpid(), 9)
feelscope.rollout(**json.loads(sys.argv[1]))
"""


@pytest.mark.slow
@needs.two_workers
def test_two_workers_complete_a_run_that_was_killed(watched, tiny, tmp_path):
    _, limited, options, _ = watched
    options = options | {"model": tiny("gemma4"), "out": tmp_path / "run"}
    given = json.dumps(options | {"backend": "transformers"}, default=str)
    assert subprocess.run([sys.executable, "-c", KILLED, given], check=False).returncode == -9
    feelscope.merge(tmp_path / "run")
    assert len(set(feelscope.open_tokens(tmp_path / "run").conversation.values)) == 1
    run = feelscope.rollout(workers=2, **options)
    assert [x.stopped for x in run.conversations()] == [x.stopped for x in limited.conversations()]
    found, wanted = (feelscope.open_tokens(x.folder) for x in (run, limited))
    assert found.token_id.equals(wanted.token_id)
    np.testing.assert_allclose(found.projections, wanted.projections, rtol=0, atol=1e-4)
