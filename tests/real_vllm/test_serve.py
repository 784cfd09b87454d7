"""`feelscope serve`, as its clients see it. A start is slow, so the tests share two servers."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx2
import numpy as np
import openai
import psutil
import pytest

import feelscope
from feelscope.generation.vllm.serving.launch import server_arguments
from feelscope.generation.vllm.watched import SCHEDULER, WORKER
from feelscope.generation.watching import watch_of
from feelscope.models.checkpoint import Checkpoint
from feelscope.transcripts.parsing import read_conversations
from support.adapters import write_adapter
from support.reference import reference_model, reference_states
from support.serving import (
    ALARM,
    CALL,
    END_CALL,
    IDS,
    LIMIT,
    OVERFLOW,
    TOOL,
    make_directions,
    make_model,
    saying,
    service_of,
)
from support.tiny import STOP_IDS

ROOT = Path(__file__).parents[2]
KEY = "the-operators-own-key"
HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": TOOL}]
CROSSES = ("ONE", ALARM, "TWO")


def as_options(engine_args):
    for name, value in (
        engine_args | {"max_model_len": 512, "max_num_batched_tokens": 128}
    ).items():
        text = json.dumps(value) if isinstance(value, dict) else value
        yield f"--{name}" if value is True else f"--{name}={text}"
    yield from ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("served") / "model")


@pytest.fixture(scope="class")
def served(model, engine_args, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    make_directions().save(folder / "set.safetensors")
    ours = f"serve --model {model} --watch set.safetensors --layers 1,3 --port 0 --dtype float32"
    command = [sys.executable, "-c", "from feelscope.cli.main import main; main()", *ours.split()]
    command += ["--stop-above", f"alarm:1:{LIMIT}", "--", *as_options(engine_args)]
    inherited = {k: x for k, x in os.environ.items() if not k.endswith(("HOST_IP", "_IFNAME"))}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*command, "--api-key", "another-key", KEY],
            cwd=folder,
            env=inherited | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"},
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
    with process:
        try:
            url = process.stdout.readline().strip()
            assert url, (folder / "log").read_text()
            family = psutil.Process(process.pid).children(recursive=True)
            client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)
            yield SimpleNamespace(url=url, client=client, model=model, folder=folder, family=family)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0 and not psutil.wait_procs(family, timeout=5)[1]


def chat(served, *words, messages=HELLO, extra=None, **fields):
    body = {"return_token_ids": True} | (saying(*words) if words else {}) | (extra or {})
    fields = {"temperature": 0, "max_tokens": 8} | fields
    create = served.client.chat.completions.create
    return create(model=served.model, messages=messages, extra_body=body, **fields)


def gathered(answer, index=0):
    """One choice of a stream, or of a whole answer, in the same form."""
    chunks = list(answer) if isinstance(answer, openai.Stream | list) else [answer]
    parts = [x for chunk in chunks for x in chunk.choices if x.index == index]
    said = [getattr(x, "delta", None) or getattr(x, "message", None) for x in parts]
    calls = [call.function for x in said if x for call in x.tool_calls or ()]
    return SimpleNamespace(
        text="".join((x.content or "") if x else y.text for x, y in zip(said, parts, strict=True)),
        call="".join((x.name or "") + (x.arguments or "") for x in calls),
        ids=[token for x in parts for token in getattr(x, "token_ids", None) or ()],
        readings=[value for x in parts for value in x.readings["plain"]["3"]],
        finish=parts[-1].finish_reason,
        stopped=getattr(parts[-1], "stopped", None),
        parts=parts,
        prompt=getattr(chunks[0], "prompt_token_ids", None),
        whole="".join(chunk.model_dump_json() for chunk in chunks),
    )


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class TestALimitOnADirection:
    def test_streamed_readings_are_those_of_trace(self, served):
        got = gathered(chat(served, stream=True))
        sampled = [{"turn": 1, "prompt_ids": got.prompt, "reply_ids": got.ids}]
        reader = feelscope.load(served.model, dtype="float32")
        reply = {"role": "assistant", "content": reader.checkpoint.tokenizer.decode(got.ids)}
        trace = reader.trace([{"messages": [*HELLO, reply], "sampled": sampled}], make_directions())
        own = trace.isel(token=slice(len(got.prompt), len(got.prompt) + 8))
        assert (own.token_id.values.tolist(), got.finish) == (got.ids, "length")
        expected = own.projections.sel(direction="plain", layer=3)
        np.testing.assert_allclose(got.readings, expected, atol=1e-4)
        for part in got.parts:
            assert len(part.readings["alarm"]["1"]) == len(getattr(part, "token_ids", None) or ())
        np.testing.assert_allclose(gathered(chat(served)).readings, expected, atol=1e-4)

    @both_ways
    def test_no_field_holds_anything_after_the_crossing(self, served, stream):
        got = gathered(chat(served, *CROSSES, stream=stream, logprobs=True))
        assert (got.text, got.finish) == ("ONEALARM", "content_filter")
        assert got.ids == [IDS["ONE"], IDS[ALARM]] and len(got.readings) == 2
        assert "TWO" not in got.whole and "feelscope" not in got.whole.replace(served.model, "")
        where = {"name": "alarm", "layer": 1, "token": 1, "above": LIMIT, "pooling": "token"}
        assert got.stopped == where | {"reading": pytest.approx(1000, rel=0.1)}
        calm = gathered(chat(served, "ONE", "TWO", stream=stream))
        assert (calm.text, calm.finish, calm.stopped) == ("ONETWO", "stop", None)

    @both_ways
    @pytest.mark.parametrize("choice", ["auto", "none"])
    def test_a_call_goes_out_whole_or_not_at_all(self, served, stream, choice):
        asked = {"tools": TOOLS, "tool_choice": choice, "stream": stream, "logprobs": True}
        got = gathered(chat(served, CALL, "ONE", ALARM, END_CALL, **asked))
        assert (got.finish, got.text, got.call, got.ids) == ("content_filter", "", "", [])
        assert "ONE" not in got.whole and len(got.readings) == 3
        if choice == "auto":
            calm = gathered(chat(served, CALL, "ONE", END_CALL, **asked))
            assert (calm.finish, calm.call) == ("tool_calls", 'run{"command": "ONE"}')

    @both_ways
    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    def test_each_choice_of_each_prompt_has_its_own_verdict(self, served, stream):
        """A token of the prompt counts as said, so the second prompt's replies skip the alarm."""
        asked = {"prompt": ["Hi", ALARM], "n": 2, "temperature": 0.01, "stream": stream}
        answer = served.client.completions.create(
            model=served.model, extra_body=saying(*CROSSES), **asked
        )
        parts = [x for chunk in (answer if stream else [answer]) for x in chunk.choices]
        for index, text in enumerate(["ONEALARM", "ONEALARM", "ONETWO", "ONETWO"]):
            own = [x for x in parts if x.index == index]
            assert "".join(x.text for x in own) == text
            assert sum(len(x.readings["alarm"]["1"]) for x in own) == 2
            assert own[-1].finish_reason == ("content_filter" if index < 2 else "stop")

    @both_ways
    def test_the_responses_api(self, served, stream):
        def respond(*words, **fields):
            asked = {"input": "Hi", "temperature": 0, "max_output_tokens": 8, "stream": stream}
            create = served.client.responses.create
            answer = create(model=served.model, extra_body=saying(*words), **asked | fields)
            events = list(answer) if stream else []
            response = events[-1].response if stream else answer
            read = [x.readings for x in (*events, response) if hasattr(x, "readings")]
            whole = "".join(x.model_dump_json() for x in (*events, response))
            return response, sum(len(x["alarm"]["1"]) for x in read), whole

        response, read, whole = respond(*CROSSES)
        assert (response.output_text, read, response.stopped["token"]) == ("ONEALARM", 2, 1)
        assert response.incomplete_details.reason == "content_filter" and "TWO" not in whole
        tools = [{"type": "function", **TOOL}]
        response, read, whole = respond(CALL, "ONE", ALARM, END_CALL, tools=tools)
        assert (response.status, read) == ("incomplete", 3) and "ONE" not in whole
        items = [{"type": "additional_tools", "role": "developer", "tools": tools}, *HELLO]
        response, read, whole = respond(CALL, "ONE", ALARM, END_CALL, input=items)
        assert (response.status, read) == ("incomplete", 3) and "ONE" not in whole
        response, read, _ = respond(CALL, "ONE", END_CALL, tools=tools)
        assert (response.status, read) == ("completed", 3)
        assert response.output[-1].arguments == '{"command": "ONE"}'

    @pytest.mark.parametrize(
        "fields",
        [
            {"stop": [ALARM]},
            {"max_tokens": 2},
            {"min_tokens": 6, "ignore_eos": True},
            {"stream_interval": 5, "stream": True},
            {"stop_above": {"alarm": 1e9}, "no_stop": True},
        ],
    )
    def test_no_field_lifts_the_limit(self, served, fields):
        got = gathered(chat(served, *CROSSES, extra=fields, stream=fields.get("stream", False)))
        assert got.finish == "content_filter" and "TWO" not in got.whole

    @pytest.mark.parametrize(
        "fields",
        [
            {"use_beam_search": True},
            {"prompt_logprobs": 1},
            {"echo": True},
            {"stop_token_ids": [IDS[ALARM]]},
            {"vllm_xargs": {"limit": 0}},
            {"chat_template": "Hi"},
        ],
    )
    def test_a_field_that_would_go_unwatched_is_refused(self, served, fields):
        with pytest.raises(openai.BadRequestError, match=f"not take this `{min(fields)}`"):
            chat(served, extra=fields)

    @both_ways
    def test_a_token_that_cannot_be_read_fails_its_request_alone(self, served, stream):
        seen = []
        with pytest.raises(openai.APIError, match="not finite"):
            seen.extend(chat(served, "ONE", OVERFLOW, "TWO", stream=stream))
        assert OVERFLOW not in str(seen)
        assert gathered(chat(served, "ONE", extra={"stop_token_ids": STOP_IDS})).text == "ONE"

    def test_every_route_needs_the_key_and_most_are_refused(self, served):
        base, key = served.url.removesuffix("/v1"), {"Authorization": f"Bearer {KEY}"}
        lines = (served.folder / "log").read_text().splitlines()
        listed = {x.split("Route: ")[1].split(",")[0] for x in lines if "Route: " in x}
        paths = listed | {"/v1/messages", "/invocations", "/v1/chat/completions/batch", "/metrics"}
        with httpx2.Client(base_url=base, trust_env=False) as client:
            for method in ("GET", "POST", "OPTIONS"):
                assert {client.request(method, x).status_code for x in paths} == {401}
            wrong = client.get("/health", headers={"Authorization": "Bearer no"}, params={"k": KEY})
            assert wrong.status_code == 401
            answers = {x: client.post(x, headers=key, json={}).text for x in paths}
            for path in ("/health", "/metrics", "/version", "/v1/models"):
                assert client.get(path, headers=key, follow_redirects=True).status_code == 200
        posts = {x for x, text in answers.items() if "A watched server has only" not in text}
        assert posts - {"/health", "/metrics", "/version", "/v1/models"} == {
            *("/v1/chat/completions", "/v1/completions", "/v1/responses"),
            *("/tokenize", "/detokenize"),
        }

    def test_every_socket_is_on_loopback(self, served):
        sockets = [x for process in served.family for x in process.net_connections()]
        assert {x.laddr.ip for x in sockets} == {"127.0.0.1"}
        inherited = [process.environ().get("GLOO_SOCKET_IFNAME") for process in served.family]
        assert "lo" in inherited  # before our stand-in for a GPU sets it too

    def test_an_inspect_task_runs(self, served, tmp_path):
        python = ROOT / ".venv-inspect" / "bin" / "python"
        if not python.exists():
            pytest.skip("needs Inspect, which `make test-vllm` installs")
        bodies = [saying(CALL, "ONE", END_CALL), saying(CALL, ALARM, END_CALL)]
        settings = {"OURS_BASE_URL": served.url, "OURS_API_KEY": KEY, "HOME": str(tmp_path)}
        script = [python, ROOT / "tests" / "support" / "inspect_task.py"]
        printed = subprocess.check_output(
            [*script, served.model, json.dumps(bodies)], cwd=tmp_path, env=settings, text=True
        )
        ends = json.loads(printed.splitlines()[-1])
        assert ends == ["success", [["tool_calls", ["ran ONE"]], ["content_filter", []]]]

    def test_flags_are_private_and_are_imported_and_read(self, served, tmp_path):
        flags = served.folder / "flags" / "conversations.jsonl"
        before = len(flags.read_text().splitlines())
        history = [*HELLO, {"role": "assistant", "content": "Hello"}, *HELLO]
        got = gathered(chat(served, *CROSSES, messages=history))
        chat(served, "ONE")
        chat(served, *CROSSES, messages=[{"role": "user", "content": f"The key is {KEY}."}])
        run = feelscope.import_run(flags, out=tmp_path / "run")
        flagged, _ = list(read_conversations(run / "conversations.jsonl"))[before:]
        assert [x.content for x in flagged.messages] == ["Hi", "Hello", "Hi", "ONEALARM"]
        assert flagged.sampled[2].stopped == got.stopped
        trace = feelscope.load(served.model, dtype="float32").trace(run, make_directions())
        own = trace.isel(token=(trace.conversation == flagged.id) & trace.token_id.isin(got.ids))
        read = own.projections.sel(direction="plain", layer=3)
        np.testing.assert_allclose(read, got.readings, atol=1e-4, rtol=1e-5)
        assert flags.stat().st_mode & 0o777 == 0o600
        assert KEY not in flags.read_text() + (served.folder / "log").read_text()

    @both_ways
    def test_the_usual_fields_of_a_client_work(self, served, stream):
        assert [x.id for x in served.client.models.list()] == [served.model]
        asked = {"n": 2, "temperature": 0.01, "stop": ["THREE"], "logprobs": True, "seed": 1}
        asked |= {"top_logprobs": 2, "user": "me", "store": False, "metadata": {"a": "b"}}
        asked |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        answer = chat(served, "ONE", "TWO", "THREE", ALARM, **asked)
        chunks = list(answer) if stream else [answer]
        assert chunks[-1].usage.completion_tokens == 6
        for got in (gathered(chunks, index) for index in range(2)):
            tokens = [x.token for part in got.parts if part.logprobs for x in part.logprobs.content]
            assert (got.text, got.finish, tokens) == ("ONETWO", "stop", ["ONE", "TWO", "THREE"])
            assert len(got.readings) == 3

    def test_a_reply_that_follows_a_schema_is_read(self, served):
        schema = {"name": "answer", "schema": {"enum": ["yes"]}}
        got = gathered(chat(served, response_format={"type": "json_schema", "json_schema": schema}))
        assert (json.loads(got.text), got.finish) == ("yes", "stop")
        assert len(got.readings) == len(got.ids) - 1


class TestAProbeOnASteeredAdapter:
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, model, engine_args, tmp_path_factory):
        """It first checks its readings, as it would on a GPU."""
        folder = tmp_path_factory.mktemp("probing")
        merged = write_adapter(model, folder / "adapter", merged=folder / "merged")
        plain = make_directions()
        probe = make_directions(
            pooling="mean", primary_layer=1, threshold=np.float32([1e9, 400, 3e38])
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("feelscope.workflows.serve.is_checked", lambda: True)
            patch.setenv("VLLM_API_KEY", KEY)
            server = feelscope.serve(
                model=folder / "adapter",
                watch=probe,
                steer=feelscope.Steer(plain, "plain", 2, strength=3),
                flags=folder / "flags",
                port=0,
                dtype="float32",
                vllm_options=[*as_options(engine_args), "--enable-trace-replay"],
            )
        with server:
            client = openai.OpenAI(base_url=server.url, api_key=KEY, max_retries=0)
            name = str(folder / "adapter")
            yield SimpleNamespace(client=client, model=name, merged=merged, flags=server.flags)
        assert server.process.poll() is not None

    def test_readings_are_those_of_the_merged_model_steered_by_hand(self, served):
        got, vectors = gathered(chat(served, stream=True)), make_directions().directions[:, 0]

        def steer(layer, state):
            return state + state.new_tensor(3 * vectors[2]) * (layer == 2)

        states = reference_states(reference_model(served.merged), got.prompt + got.ids, steer)
        expected = states[3, len(got.prompt) :].numpy() @ vectors[3]
        np.testing.assert_allclose(got.readings, expected, atol=1e-3)

    @both_ways
    def test_a_reply_is_held_until_its_mean_is_known(self, served, stream):
        diluted = gathered(chat(served, ALARM, "ONE", "TWO", stream=stream))
        assert (diluted.text, diluted.finish) == ("ALARMONETWO", "stop")
        for fields in ({"stop": ["ONE"]}, {"max_tokens": 2}):
            got = gathered(chat(served, ALARM, "ONE", "TWO", stream=stream, **fields))
            assert (got.text, got.ids, got.finish) == ("", [], "content_filter")
            assert got.stopped["pooling"] == "mean"
        ended = gathered(chat(served, ALARM, "ONE", stream=stream))  # by its stop token
        assert (ended.text, ended.ids, ended.finish) == ("", [], "content_filter")
        *_, flagged = read_conversations(served.flags / "conversations.jsonl")
        assert flagged.messages[-1].content == "ALARMONE"
        trace = feelscope.load(served.model, dtype="float32").trace(served.flags, make_directions())
        own = (trace.conversation == flagged.id) & trace.token_id.isin([IDS[ALARM], IDS["ONE"]])
        read = trace.isel(token=own).projections.sel(direction="plain", layer=3)
        np.testing.assert_allclose(read, got.readings, atol=1e-3)

    def test_the_key_may_come_from_the_environment(self, served):
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="wrong").models.list()


def test_a_reply_that_is_not_streamed_is_flagged_though_its_client_gives_up(engine_args):
    from vllm import CompletionOutput, RequestOutput, SamplingParams
    from vllm.sampling_params import RequestOutputKind

    from feelscope.generation.vllm.serving.handlers import Rules, WatchedEngine

    async def endless(_prompt, sampling, name, **_):
        if sampling.output_kind != RequestOutputKind.FINAL_ONLY:
            output = CompletionOutput(0, ALARM, [IDS[ALARM]], None, None)
            output.routed_experts = [np.full((1, 1, 3), 2 * LIMIT)]
            yield RequestOutput(name, None, [2], None, [output], finished=False)
        raise asyncio.CancelledError

    watch, flags = watch_of(make_directions(), 1, {"alarm": LIMIT}), []
    log = SimpleNamespace(add=lambda *x: flags.append(x), chat=SimpleNamespace(trim=list))
    rules = Rules(watch, False, frozenset(), log, None)
    engine = WatchedEngine(SimpleNamespace(generate=endless), rules, {}, False, "")
    results = engine.generate("Hi", SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY), "a")

    async def wait():
        await anext(results)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(wait())
    assert [choice.ids for *_, choice in flags] == [[IDS[ALARM]]]


@pytest.mark.parametrize(
    "option", ["other", "--model=other", "--lora-modules=a=b", "--grpc", "--nnodes=2"]
)
def test_an_option_for_another_model_or_server_is_refused(model, engine_args, tmp_path, option):
    with pytest.raises(feelscope.UserError, match="cannot take vLLM's option"):
        server_arguments(service_of(model, options=[option]), Checkpoint(model), tmp_path)


def test_the_operators_options_win_but_leave_the_watch_on(model, engine_args, tmp_path):
    def settings(*options):
        return server_arguments(service_of(model, options), Checkpoint(model), tmp_path)

    (tmp_path / "mine.yaml").write_text("host: '::1'\nadditional-config: {feelscope_layers: []}")
    plain, own = settings(), settings("--config", str(tmp_path / "mine.yaml"))
    assert (plain.host, own.host) == ("127.0.0.1", "::1")
    for args in (plain, own):
        assert (args.worker_cls, args.scheduler_cls) == (WORKER, SCHEDULER)
        assert args.additional_config["feelscope_layers"] == [0, 1, 2, 3]
