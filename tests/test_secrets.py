"""A secret is planted in every URL and key, and looked for in all that comes out."""

import json
import logging
import os
import random
import socket
import string
import traceback
from base64 import b64encode
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import httpx2
import openai
import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from feelscope.cli.main import main
from feelscope.credentials import hide, secrets_in
from feelscope.errors import UserError
from feelscope.experiment.judges.claude import Claude
from feelscope.generation.backends import BackendSpec
from feelscope.generation.base import Request, Sampling, generate
from feelscope.generation.hosted.backend import OpenAIBackend
from feelscope.generation.hosted.server import Server
from feelscope.generation.vllm.process import EngineProcess
from feelscope.store.run import Run
from feelscope.workflows.judge import judge
from feelscope.workflows.rollout import rollout
from support import anthropic_server as claude
from support.hub_server import loopback_hub
from support.judging import make_run, no_certificates, no_pauses, point_at, worth
from support.openai_server import by_seed, completion, error, openai_server
from support.projecting import write_directions
from support.toy_engine import ToyEngine

MARK = "S3CR3T"
LOGIN, QUERY = f"user{MARK}:pass%2F{MARK}", f"api-key=query{MARK}"
BASIC = b64encode(f"user{MARK}:pass/{MARK}".encode()).decode()
VARIABLES = ["OPENAI_API_KEY", "OPENROUTER_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN"]
VLLM_ARGS = {
    "hf_token": f"hf_{MARK}",
    "otlp_traces_endpoint": f"http://{LOGIN}@127.0.0.1:1/traces?{QUERY}",
    "model_loader_extra_config": {"s3_secret_access_key": f"s3{MARK}", "threads": 2},
    "hf_overrides": {"eos_token": "</s>", "eos_token_id": [1]},
}


def locked(url):
    return url.replace("//", f"//{LOGIN}@") + f"?{QUERY}"


@pytest.fixture
def lab(monkeypatch, tmp_path):
    no_pauses(monkeypatch)
    no_certificates(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    point_at(monkeypatch, ANTHROPIC_API_KEY=claude.KEY, **{x: f"{x}-{MARK}" for x in VARIABLES})
    for name in [x for x in os.environ if x.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with (
        openai_server() as first,
        openai_server() as second,
        claude.anthropic_server() as api,
        socket.socket() as unheard,
    ):
        unheard.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        yield SimpleNamespace(first=first, second=second, api=api, dead=dead)


def play(out, url, rollouts=1):
    return rollout(model="m", protocol="rejection-3", rollouts=rollouts, out=out, base_url=url)


def test_no_command_stores_or_prints_a_secret(lab, tiny, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    shown, server, api = [], lab.first, lab.api

    def run(line, *more, fails):
        """A program that called the same function would show the traceback."""
        words = [*line.split(), *more]
        result = CliRunner().invoke(main, words, standalone_mode=False)
        shown.append(result.output + "".join(traceback.format_exception(result.exception)))
        assert fails is None or bool(result.exception or result.return_value) == fails, shown[-1]

    def echo(of):
        return f"No: {of.heard[-1].split()[0]} {BASIC} pass/{MARK} {claude.KEY} {of.heard[-1]}"

    def everything(url, theirs, fails):
        run("rollout --model m --protocol rejection-3 --rollouts 2 --out run", *url, fails=fails)
        run("judge given --judge j", *url, fails=fails and None)
        run("judge given", *theirs, fails=fails and None)
        run("judge given --batch --rubric honesty", *theirs, fails=fails and None)
        for writer, where in (("m", url), ("claude-haiku-4-5", theirs)):
            lists = "--feelings two.txt --topics two.txt --per-topic 1 --neutral 0"
            command = f"directions stories --model {writer} --out {writer}.jsonl {lists}"
            run(command, *where, fails=fails)
        run("status given", fails=False)

    make_run(Path("given"), worth(1)[0])
    Path("two.txt").write_text("calm\nsad\n")
    given = ["--base-url", locked(server.url)], ["--base-url", locked(api.url)]
    for status in (400, 401, 402, 404, 307):
        server.respond = lambda _, status=status: error(status, echo(server))
        api.respond = lambda _, status=status: claude.error(status, echo(api))
        api.before_batch = partial(api.respond, None) if status != 400 else lambda: None
        server.location = api.location = locked(lab.dead)
        everything(*given, fails=True)
    for url in (locked(lab.dead), f"{LOGIN}@127.0.0.1", f"http://me:1/{MARK}@127.0.0.1"):
        everything(["--base-url", url], ["--base-url", url], fails=True)
    for proxy in (locked(lab.dead), f"ftp://{LOGIN}@127.0.0.1", f"http://me:{MARK}/@127.0.0.1"):
        with monkeypatch.context() as patch:
            patch.setenv("HTTP_PROXY", proxy)
            everything(*given, fails=True)

    # A gateway that gives its error as a reply, at addresses from the environment.
    server.respond = lambda _: completion(f"Reply, worth 1. {BASIC} {QUERY}")
    api.respond, api.before_batch = lambda _: claude.message(f"Bad {claude.KEY}"), lambda: None
    monkeypatch.setenv("OPENAI_BASE_URL", locked(server.url))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", locked(api.url))
    everything(["--backend", "openai"], [], fails=False)
    assert all(QUERY in x and f"Basic {BASIC}" in x for x in server.heard + api.heard)
    run("report run given --out report", fails=False)

    with loopback_hub(monkeypatch, tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_TOKEN", f"hf_token{MARK}")
        for url in (hub.url, lab.dead):
            monkeypatch.setattr(constants, "ENDPOINT", url.replace("//", f"//{LOGIN}@"))
            template = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            run("rollout --model acme/none --protocol puzzle-3 --rollouts 1 --out x", fails=True)
    Path("study.toml").write_text(
        'protocols = ["rejection-3"]\nrollouts = 1\ndtype = "float32"\n'
        f'judges = [{{ name = "j", base_url = "{locked(server.url)}" }}]\n'
        f'[[models]]\nname = "m"\nreader = "{tiny()}"\nbase_url = "{locked(server.url)}"\n'
        'directions = "set.safetensors"\n[primary]\ndirection = "d0"'
    )
    write_directions(tmp_path / "set.safetensors")
    for flag in (["--dry-run"], []):
        run("study study.toml --out study", *flag, fails=False)
    local = f"rollout --model {tiny()} --protocol puzzle-3 --rollouts 1 --out y --ray-address"
    run(local, locked(lab.dead).replace("http", "ray"), fails=True)
    run("status given", locked(server.url), fails=True)  # one argument too many

    Path("study.toml").unlink()  # the user's own
    files = {str(x): x.read_bytes().decode("latin-1") for x in Path().rglob("*") if x.is_file()}
    assert "[key]" in files["given/ratings/j/verdicts.jsonl"] and "HTTP Request" in caplog.text
    for name, text in [*files.items(), *enumerate(shown), ("log", caplog.text)]:
        for secret in (MARK, BASIC, claude.KEY):
            assert secret not in text, (name, text[max(0, text.find(secret) - 300) :][:400])


def test_vllms_arguments_are_stored_and_logged_without_their_secrets(lab, tiny, monkeypatch):
    monkeypatch.setattr(BackendSpec, "require_installed", lambda _: None)
    assert BackendSpec(str(tiny()), vllm_args=VLLM_ARGS).settings()["vllm_args"] == {
        "otlp_traces_endpoint": "http://127.0.0.1:1/traces",
        "model_loader_extra_config": {"threads": 2},
        "hf_overrides": VLLM_ARGS["hf_overrides"],
    }
    with pytest.raises(UserError, match="threads") as raised:
        EngineProcess(partial(ToyEngine, str(VLLM_ARGS)), "The toy", secrets_in(VLLM_ARGS))
    (log,) = (x.read_text() for x in Path("cache").rglob("*.log"))
    assert "threads" in log and MARK not in log + str(raised.value)


def test_a_token_in_an_older_run_is_not_shown_and_goes_when_it_resumes(lab):
    run = play("run", lab.first.url)
    run.write_settings(run.settings | {"vllm_args": {"hf_token": MARK}, "rollouts": 2})
    printed = CliRunner().invoke(main, ["status", "run"]).output
    assert "feelscope rollout" in printed and MARK not in printed
    assert len(list(play("run", lab.first.url, 2).conversations())) == 2
    assert MARK not in run.settings_path.read_text()


def test_any_password_is_sent_whole_and_hidden_however_it_is_echoed():
    rng = random.Random(0)
    for _ in range(200):
        password = MARK + "".join(rng.choices(string.printable[:95] + "é", k=rng.randrange(9)))
        url = f"https://me:{quote(password, '')}@host/v1?token={quote(password, '')}x"
        server = Server(url, "")
        assert server.address == hide(url) == "https://host/v1"
        options = server.client_options(lambda auth, **_: auth)
        assert options["http_client"] == ("me", password)
        assert options["default_query"] == {"token": f"{password}x"}
        for echo in (password, json.dumps(password), {"got": password}, url, f"{password}x"):
            assert MARK not in server.said({"error": echo})


@pytest.fixture
def first_request(monkeypatch):
    """Gives what a hosted back end sends first. A mock answers it, so nothing leaves."""
    sent = []

    def answer(request):
        sent.append(request)
        return httpx2.Response(200, json=completion("Hello")[1])

    mocked = partial(openai.DefaultHttpxClient, transport=httpx2.MockTransport(answer))
    monkeypatch.setattr(openai, "DefaultHttpxClient", mocked)

    def ask(model, **options):
        request = Request([{"role": "user", "content": "Hi"}], Sampling(), seed=0)
        with closing(OpenAIBackend(model, **options)) as backend:
            list(generate(backend, [(0, request)]))
        return sent[0]

    return ask


def test_openrouter_gets_its_own_key_and_nothing_of_openais(lab, first_request, monkeypatch):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, name)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gate : OPENAI_A\nauthorization: OPENAI_B")
    sent = first_request("a/b")
    assert sent.url.host == "openrouter.ai" and "OPENAI_" not in str(sent.headers.raw)
    assert sent.headers["Authorization"] == f"Bearer OPENROUTER_API_KEY-{MARK}"


@pytest.mark.parametrize(
    ("url", "variables", "key"),
    [
        ("https://other.invalid/v1", {}, "none"),
        ("https://other.invalid/v1", {"FEELSCOPE_API_KEY": "own"}, "own"),
        ("https://other.invalid/v1", {"OPENAI_BASE_URL": "https://other.invalid/v2"}, "usual"),
        ("http://other.invalid/v1", {"OPENAI_BASE_URL": "https://other.invalid/v1"}, "none"),
        ("https://api.openai.com/v1", {"FEELSCOPE_API_KEY": "own"}, "usual"),
        ("http://localhost:8000/v1", {}, "usual"),
        ("http://localhost:8000/v1", {"FEELSCOPE_API_KEY": "own"}, "own"),
    ],
)
def test_openais_key_goes_only_where_it_is_for(url, variables, key, first_request, monkeypatch):
    for name, value in (variables | {"OPENAI_API_KEY": "usual", "OPENAI_ORG_ID": "org"}).items():
        monkeypatch.setenv(name, value)
    sent = first_request("m", base_url=url)
    assert sent.headers["Authorization"] == f"Bearer {key}"
    assert ("OpenAI-Organization" in sent.headers) == (key == "usual")


def test_anthropics_key_goes_to_no_other_host(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "usual")
    with pytest.raises(UserError, match="Set FEELSCOPE_API_KEY"):
        Claude("claude-haiku-4-5", base_url="https://other.invalid")


def test_no_other_server_gets_a_key_that_is_not_meant_for_it(lab, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    run = make_run(Path("given"), worth(1)[0])
    play("run", lab.first.url)
    lab.first.respond = lab.api.respond = lambda _: (307, {})
    lab.first.location = lab.api.location = f"{lab.second.url}/chat/completions"
    for name, url in (("j", lab.first.url), ("claude-haiku-4-5", lab.api.url)):
        with pytest.raises(UserError, match=f"redirects to {lab.second.url}"):
            judge(run.folder, judge=name, base_url=url)
    with claude.anthropic_server() as elsewhere:  # which a batch names as the home of its results
        url, lab.api.url, lab.api.respond = lab.api.url, elsewhere.url, claude.planted
        assert len(judge(run.folder, base_url=url, batch=True).rated) == 2
    assert not lab.second.heard and not elsewhere.heard
    assert MARK not in "".join(lab.first.heard + lab.api.heard)


def test_each_reply_and_verdict_names_its_server(lab):
    urls = lab.first.url, lab.second.url
    for count, server in enumerate((lab.first, lab.second), 1):
        server.respond = by_seed
        run = play("run", locked(server.url), count)
        server.respond = lambda _: completion(claude.verdict(3))
        judge(run.folder, judge="j", base_url=locked(server.url))
    assert tuple(x.extra["server"] for x in Run("run").conversations()) == urls
    verdicts = map(json.loads, Path("run/ratings/j/verdicts.jsonl").read_text().splitlines())
    assert {(x["conversation"], x["server"]) for x in verdicts} == {
        ("rollout-1", urls[0]),
        ("rollout-2", urls[1]),
    }
    for path in (run.settings_path, Path("run/ratings/j/judge.json")):
        stored = json.loads(path.read_text())
        assert (stored["first_base_url"], stored["base_url"]) == urls
    with pytest.raises(UserError, match="backend was openai, now anthropic"):
        judge(run.folder, judge="j", backend="anthropic", base_url=lab.api.url)
