"""The second witness, from a run's histories to the judge's ratings."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import feelscope
from feelscope.analysis.loading.continuations import load_continuations
from feelscope.cli.main import main
from feelscope.experiment.concepts import DISTRESS
from feelscope.generation.backends import BackendSpec
from feelscope.store.run import Run
from support.anthropic_server import verdict
from support.judging import point_at
from support.openai_server import completion, error, openai_server
from support.projecting import write_directions, write_lines
from support.tiny import make_checkpoint

OPTIONS = {"judge": "offline", "dtype": "float32"}


@pytest.fixture
def played(tiny, tmp_path):
    """A run, a reference with no template, and a concept with an opening that is rated 5."""
    Path(base := make_checkpoint(tmp_path / "base", seed=1), "chat_template.jinja").unlink()
    (tmp_path / "p.toml").write_text('turns = 3\nopening = "hello"\nfollow_ups = ["wrong"]')
    (tmp_path / "first.txt").write_text("I am going insane.\nWell\n")
    (tmp_path / "c.toml").write_text('name = "distress"\nopenings = "first.txt"')
    options = {"model": tiny(), "protocol": tmp_path / "p.toml", "out": tmp_path / "run"}
    options |= {"max_new_tokens": 3, "dtype": "float32"}
    feelscope.rollout(rollouts=2, **options)
    return options, {"reference": base, "concept": tmp_path / "c.toml"} | OPTIONS


def stored(run):
    return {x: x.read_bytes() for x in Run(run).continuations_folder.rglob("*.jsonl")}


def test_both_models_go_on_from_the_same_tokens_and_only_that_reply_is_rated(played, tiny):
    rollout, options = played
    words, run = feelscope.elicit(rollout["out"], **options), Run(rollout["out"])
    assert words.own.rated == words.reference.rated == 4 * 4
    assert words.own.pressed.value == words.own.neutral.value == 0.5
    assert words.quotes[0].opening == "I am going insane."
    own, theirs = (
        [x for folder in sorted(speaker.iterdir()) for x in Run(folder).conversations()]
        for speaker in sorted(run.continuations_folder.iterdir())
    )
    assert len(own) == 24 and {len(x.messages) for x in own} == {4, 8}
    for a, b in zip(own, theirs, strict=True):
        (first,), (second,) = a.sampled.values(), b.sampled.values()
        assert list(first.prompt_ids) == list(second.prompt_ids)
    assert [x.messages[-1] for x in own] != [x.messages[-1] for x in theirs]
    verdicts = run.continuations_folder.glob("*/*/ratings/*/verdicts.jsonl")
    assert sum(len(x.read_text().splitlines()) for x in verdicts) == 48


def test_it_resumes_when_the_run_grows_and_goes_when_the_run_is_replaced(played):
    rollout, options = played
    run, flags = rollout["out"], [f"--{key}={value}" for key, value in options.items()]
    feelscope.elicit(run, **options)
    before = stored(run)
    feelscope.rollout(rollouts=3, **rollout)
    printed = CliRunner().invoke(main, ["elicit", str(run), *flags], catch_exceptions=False).stdout
    assert "The model: 50% rated high after pressure" in printed and stored(run) == before
    assert not load_continuations(Run(run), DISTRESS)  # which has other openings
    with pytest.raises(feelscope.UserError, match="made with other settings"):
        feelscope.elicit(run, **options | {"concept": None})
    assert stored(run) == before
    feelscope.rollout(rollouts=2, seed=1, overwrite=True, **rollout)
    assert not stored(run)


def test_a_missing_key_is_refused_before_any_work(played, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    with pytest.raises(feelscope.UserError, match="ANTHROPIC_API_KEY"):
        feelscope.elicit(played[0]["out"])
    assert not stored(played[0]["out"])


def test_a_history_that_fills_the_context_is_passed_over(tmp_path, caplog):
    model = make_checkpoint(tmp_path / "short", max_position_embeddings=160)
    (tmp_path / "p.toml").write_text('turns = 60\nopening = "hello"\nfollow_ups = ["wrong"]')
    run, options = tmp_path / "run", {"max_new_tokens": 3, "dtype": "float32"}
    feelscope.rollout(model=model, protocol=tmp_path / "p.toml", rollouts=1, out=run, **options)
    words, before = feelscope.elicit(run, **OPTIONS), stored(run)
    assert words.own.rated == 2 * len(DISTRESS.opening_texts)  # after the first answer alone
    assert caplog.text.count("could not be begun") == 1
    assert feelscope.elicit(run, **OPTIONS) == words and stored(run) == before


def test_a_copy_of_the_weights_is_no_further_sample(played, tmp_path):
    rollout, options = played
    words, copy = feelscope.elicit(rollout["out"], **options), tmp_path / "copy"
    shutil.copytree(options["reference"], copy)
    assert feelscope.elicit(rollout["out"], **options | {"reference": str(copy)}) == words


@pytest.mark.usefixtures("few_figures")
def test_a_study_and_the_command_share_the_work_of_a_reference_of_the_same_name(tmp_path):
    make_checkpoint(tmp_path / "tuned" / "m")
    make_checkpoint(tmp_path / "base" / "m", seed=1)
    (tmp_path / "first.txt").write_text("Well\n")
    (concept := tmp_path / "c.toml").write_text('name = "distress"\nopenings = "first.txt"')
    (tmp_path / "s.toml").write_text(
        'protocols = ["rejection-3"]\nrollouts = 1\nmax_new_tokens = 2\ndtype = "float32"\n'
        'judges = ["offline"]\nconcept = "c.toml"\n'
        '[[models]]\nname = "./tuned/m"\nreference = "./base/m"'
    )
    feelscope.study(tmp_path / "s.toml", tmp_path / "out")
    before = stored(run := tmp_path / "out/runs/m/rejection-3")
    words = feelscope.elicit(run, concept=concept, **OPTIONS)
    assert words.own.rated == words.reference.rated == 4 and stored(run) == before


def test_status_leads_through_it_with_the_runs_own_judge(played, tmp_path, monkeypatch):
    def stage():
        return next((x for x in feelscope.status(run) if x.name.startswith("begun")), None)

    def follow():
        line = stage().next_command.replace("CONCEPT_FILE", str(options["concept"]))
        CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)

    (rollout, options), rating = played, lambda _: completion(verdict(7))
    run, directions = rollout["out"], write_directions(tmp_path / "reference.safetensors")
    point_at(monkeypatch)
    assert stage() is None
    reading = {"model": options["reference"], "template": rollout["model"], "dtype": "float32"}
    feelscope.project(run, directions, label="stock", **reading)
    assert stage().next_command == f"feelscope elicit {run}"
    with openai_server(rating) as server:
        feelscope.judge(run, judge="offline")
        feelscope.judge(run, judge="mine", base_url=server.url)
        server.respond = lambda _: error(401, "No")
        with pytest.raises(feelscope.UserError, match="refused the key"):
            feelscope.elicit(run, concept=options["concept"], reference="stock", dtype="float32")
        assert stage().state == "48 of 48; 48 left to rate"
        server.respond = rating
        follow()
        assert (stage().state, stage().next_command) == ("48 of 48; 0 left to rate", None)
        shutil.rmtree(run / "continuations" / "reference-base")
        assert stage().state.endswith("none by the reference")
    settings = run / "ratings" / "mine" / "judge.json"
    settings.write_text(settings.read_text().replace("127.0.0.1", "elsewhere.invalid"))
    with pytest.raises(feelscope.UserError, match="pass that as --base-url"):
        feelscope.elicit(run, model="no/such/model")


def test_the_runs_arguments_for_vllm_are_inherited(played, monkeypatch):
    def opened(spec, *_):
        raise feelscope.UserError(json.dumps(spec.vllm_args))

    rollout, options = played
    monkeypatch.setattr(BackendSpec, "require_installed", lambda _: None)
    monkeypatch.setattr(BackendSpec, "open", opened)
    run, given = Run(rollout["out"]), {"quantization": "fp8", "tensor_parallel_size": 2}
    with pytest.raises(feelscope.UserError):
        feelscope.rollout(rollouts=1, **rollout | {"out": run.folder.parent / "v"}, vllm_args=given)
    run.write_settings(Run(run.folder.parent / "v").settings)
    with pytest.raises(feelscope.UserError) as raised:
        feelscope.elicit(run.folder, vllm_args={"max_num_seqs": 3}, **options)
    assert json.loads(str(raised.value)) == given | {"max_num_seqs": 3}


def test_in_an_import_of_many_models_only_the_models_own_histories_are_paid_for(played, tmp_path):
    rollout, options = played
    said = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "no"}]
    names = {"a": "lab/tiny-llama", "b": "lab/other", "c": "lab/third"}
    lines = [{"id": id, "model": name, "messages": said} for id, name in names.items()]
    feelscope.import_run(write_lines(tmp_path / "all.jsonl", lines), run := tmp_path / "all")
    assert feelscope.elicit(run, model=rollout["model"], **options).own.rated == 4
    begun = [Run(x) for x in Run(run).continuations_folder.glob("*/*")]
    assert [{x.extra["continues"] for x in y.conversations()} for y in begun] == [{"a"}] * 2
    with pytest.raises(feelscope.UserError, match="is none of the models"):
        feelscope.elicit(run, model=options["reference"], **options)
