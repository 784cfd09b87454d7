"""The second witness, from a run's histories to the judge's ratings."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import feelscope
from feelscope.analysis.loading.continuations import load_continuations
from feelscope.cli.main import main
from feelscope.experiment.concepts import DISTRESS
from feelscope.experiment.run import Run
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
