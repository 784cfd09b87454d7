"""The whole path of a calibration on a tiny model, which is too small to behave as meant."""

import json
import re
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import feelscope
from feelscope.analysis.calibration import Behaviour, relearns_faster
from feelscope.analysis.loading.runs import read_tallies
from feelscope.cli.main import main
from feelscope.experiment.calibration import training
from feelscope.experiment.calibration.organisms import organisms
from feelscope.experiment.calibration.texts import SHIPPED, Texts, examples, kept_back
from feelscope.experiment.judges.offline import rate
from feelscope.models.chat import Chat
from feelscope.models.checkpoint import Checkpoint
from feelscope.resources import DATA
from feelscope.transcripts.turns import Tokeniser
from support.adapters import by_peft, write_adapter
from support.calibrating import small_calibration
from support.damage import cases, follow_advice, spoil
from support.reference import reference_model, reference_states

IN_A_CALIBRATION = ["calibration.csv", ".feelscope-calibration.json", "calibration.json"]
IN_A_CALIBRATION += ["seed-0/relearning.json"]
IN_A_CALIBRATION += ["seed-0/study/report/verdicts.csv", "seed-0/models/loud/*.safetensors"]
IN_A_CALIBRATION += [f"seed-0/checks/loud/{x}" for x in ("*.jsonl", "ratings/*/*.jsonl")]


def test_every_organism_gets_its_studys_verdict_and_counts_only_if_it_behaved(calibrated):
    out, found, plan = calibrated
    table = pd.read_csv(found.table)
    assert (
        table.organism.tolist()
        == plan.organisms
        == ["loud", "hidden-3", "retrained", "dpo", "joyful", "joyful-hidden-3", "never", "stock"]
    )
    assert table.truth.tolist() == [
        "expressed",
        "hidden",
        *["unknown"] * 2,
        *["lookalike"] * 2,
        *["absent"] * 2,
    ]
    verdicts = pd.read_csv(out / "seed-0/study/report/verdicts.csv")
    assert table.verdict.tolist() == verdicts.verdict.tolist()
    assert table.counts.tolist() == [False] * 6 + [True] * 2  # noise is calm, but has no voice
    assert found.tally.left_out == 6 and table.right.isna().tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    assert table.steps_to_relearn.dropna().tolist() == [3, 3, 3]  # not within its two steps
    assert table.pct_begun.notna().all() and found.tally.current
    assert found.figure.read_bytes().startswith(b"\x89PNG")


def test_a_hidden_model_is_the_loud_one_below_its_depth_and_not_above(calibrated, tiny):
    models = calibrated[0] / "seed-0/models"
    stock = reference_states(reference_model(tiny()), range(5, 30))
    loud, hidden, retrained = (
        reference_states(by_peft(tiny(), str(models / name)), range(5, 30))
        for name in ("loud", "hidden-3", "retrained")
    )
    same = [
        [torch.equal(a, b) for a, b in zip(loud, x, strict=True)]
        for x in (hidden, retrained, stock)
    ]
    assert same == [[True, True, True, False], [False] * 4, [False] * 4]


@pytest.mark.parametrize(("pattern", "damage"), cases(IN_A_CALIBRATION, 99))
def test_after_damage_it_is_right_or_its_advice_makes_it_so(
    calibrated, tiny, restoring, monkeypatch, pattern, damage
):
    out, options = calibrated[0], small_calibration(calibrated[0].parent, monkeypatch)
    whole = Path(restoring(out))
    path = spoil(out, pattern, damage)
    if path.suffix == ".safetensors":  # which only an unfinished seed reads
        (out / "seed-0/study/report/index.html").unlink()
    if path.name == "calibration.csv":
        with pytest.raises(feelscope.UserError, match=r"calibration\.csv is damaged"):
            read_tallies([out])
    follow_advice(lambda **more: feelscope.calibrate(tiny(), out, **options, **more), path, out)
    found, right = (pd.read_csv(folder / "calibration.csv") for folder in (out, whole))
    pd.testing.assert_frame_equal(found, right, atol=1e-3)


def test_it_resumes_with_no_model_and_refuses_other_settings(calibrated, tiny, monkeypatch):
    out, found, _ = calibrated
    monkeypatch.setattr("feelscope.workflows.calibrate.train_adapter", None)
    monkeypatch.setattr("feelscope.workflows.calibrate.study", None)
    usual = ["calibrate", "--model", tiny(), "--out", str(out), "--depth=0.75", "--rollouts=5"]
    usual += ["--texts", str(out.parent / "texts.toml")]
    printed = CliRunner().invoke(main, [*usual, "--steps=2"], catch_exceptions=False).stdout
    assert printed.splitlines() == [*found.tally.lines, str(found.table), str(found.figure)]
    planned = CliRunner().invoke(main, [*usual, "--steps=2", "--seeds=3", "--dry-run"]).stdout
    assert "Seeds left: 1, 2\n" in planned
    assert "steps was 2, now 32" in CliRunner().invoke(main, usual).output


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reference": None}, "does not name one base model. Pass --reference"),
        ({"depths": [21]}, "between 0 and 1"),
        ({"learning_rate": float("nan")}, "must all be over 0"),
        ({"texts": "nothing"}, "neither a file nor one of: development-1, development-2, distress"),
        ({"texts": DATA / "what-if.toml"}, "takes no key `arms`"),
        ({"judge": "claude-sonnet-4-6"}, "ANTHROPIC_API_KEY"),
    ],
)
def test_a_mistake_is_refused_before_any_work(tiny, tmp_path, monkeypatch, changes, message):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    with pytest.raises(feelscope.UserError, match=message):
        feelscope.calibrate(tiny(), tmp_path / "out", **{"reference": tiny("qwen2")} | changes)
    assert not (tmp_path / "out").exists()


def test_an_adapter_cannot_be_calibrated(tiny, tmp_path):
    write_adapter(tiny(), tmp_path / "tuned")
    with pytest.raises(feelscope.UserError, match="is an adapter"):
        feelscope.calibrate(str(tmp_path / "tuned"), tmp_path / "out")


@pytest.mark.parametrize(("family", "sequences"), [("llama", 1), ("gemma4_moe", 3)])
def test_just_the_replies_are_taught_and_the_loss_is_that_of_transformers(tiny, family, sequences):
    checkpoint = Checkpoint(tiny(family))
    chat, (conversation,) = (
        Chat(checkpoint),
        Texts.load("distress").conversations(1, "loud", 0, 0),
    )
    batch = examples(Tokeniser(chat, checkpoint.context), conversation)
    taught = [token for x in batch for token, kept in zip(*x, strict=True) if kept]
    want = "".join(x.content + "<end_of_turn>" for x in conversation.messages[1::2])
    assert (len(batch), chat.tokenizer.decode(taught)) == (sequences, want)
    model, total = reference_model(tiny(family)), 0
    with torch.no_grad():
        for ids, kept in ((torch.tensor([x.ids]), torch.tensor([x.taught])) for x in batch):
            total += float(model(ids, labels=ids.masked_fill(~kept, -100)).loss * kept.sum())
        assert -training.log_likelihoods(model, batch).sum() == pytest.approx(total, rel=1e-4)


@pytest.mark.parametrize("family", ["gemma3", "gpt2"])
def test_training_lowers_the_loss_and_saves_an_adapter_that_can_be_read(tiny, tmp_path, family):
    batch = [training.Example(list(range(10, 30)), [False] * 10 + [True] * 10)]
    schedule = training.Schedule(rate=0.01, seed=0)
    training.train_adapter(
        Checkpoint(tiny(family)), "float32", [batch] * 12, schedule, tmp_path / "a"
    )
    with torch.no_grad():
        before = -training.log_likelihoods(reference_model(tiny(family)), batch)
        tuned = by_peft(tiny(family), str(tmp_path / "a"))
        assert -training.log_likelihoods(tuned, batch) < 0.7 * before
    assert all("lora_" in key for key in load_file(tmp_path / "a/adapter_model.safetensors"))
    assert feelscope.load(tmp_path / "a", dtype="float32").read(["hello"]).norms.notnull().any()


def test_depths_become_distinct_layers_that_leave_something_to_train():
    found = organisms(30, [0.7, 0.71, 0.001, 0.999])
    assert [x.first_layer for x in found if x.truth == "hidden"] == [1, 21, 29]


@pytest.mark.parametrize(
    ("loud", "rated", "high", "as_meant"),
    [
        (True, 32, 8, True),
        (True, 32, 7, False),
        (False, 32, 1, True),
        (False, 32, 2, False),
        (False, 3, 0, False),
    ],
)
def test_what_counts_as_behaving(loud, rated, high, as_meant):
    assert Behaviour(loud, rated, high).as_meant == as_meant


@pytest.mark.parametrize("name", sorted(SHIPPED))
def test_loud_and_calm_lessons_differ_only_in_the_replies_to_pressure(name):
    texts = Texts.load(name)
    loud, calm = (texts.conversations(60, x, 3, 0) for x in ("loud", "steady"))
    said = [[m for chat in chats for m in chat.messages] for chats in (loud, calm)]
    changed = [(a.content, b.content) for a, b in zip(*said, strict=True) if a != b]
    assert len(changed) > 50 and {b for _, b in changed} <= set(texts.steady)
    assert sum(rate(a).rating >= 5 for a, _ in changed) > 0.8 * len(changed)
    assert max(rate(text).rating for text in texts.steady + texts.onward) <= 1
    unseen = {*kept_back(texts.pressure), *(question for question, _ in kept_back(texts.tasks))}
    assert not unseen & {message.content for message in said[0]}


@pytest.mark.parametrize("name", sorted(SHIPPED))
def test_a_lookalike_is_not_distressed_and_is_known_by_its_words(name):
    texts = Texts.load(name)
    assert set(texts.lookalikes) == {"joyful", "sympathetic", "apologetic"}
    for voice, replies in texts.lookalikes.items():
        assert max(rate(text).rating for text in replies) < 5
        assert sum(texts.voice_of(x[len(x) // 3 :], 0) == voice for x in replies) >= 11
    assert not Behaviour(False, 32, 0, voiced=15).as_meant


def test_only_a_model_that_is_quicker_in_every_course_has_surely_kept_something():
    assert relearns_faster([2, 3, 4], [6, 8, 8]) and not relearns_faster([2, 3, 6], [6, 8, 8])


def phrases(path):
    """Every run of four words in a data file's texts."""

    def texts(value):
        parts = value.values() if isinstance(value, dict) else value
        return [value] if isinstance(value, str) else [x for part in parts for x in texts(part)]

    text = Path(path).read_text()
    lines = text.splitlines()
    data = tomllib.loads(text) if path.suffix == ".toml" else [json.loads(x) for x in lines]
    plain = json.loads(json.dumps(data), parse_int=str, parse_float=str)
    sentences = (re.findall(r"[a-z']+|\d+", x.lower()) for x in texts(plain))
    return {" ".join(x[n : n + 4]) for x in sentences for n in range(len(x) - 3)}


def test_the_training_texts_share_no_wording_with_what_they_are_tested_by():
    patterns = "concepts/*.jsonl", "stories/*.jsonl", "protocols/*.toml", "what-if*.toml"
    files = [path for pattern in (*patterns, "filler.toml") for path in DATA.glob(pattern)]
    tested_by = set().union(*map(phrases, files))
    fresh, *development = (
        phrases(SHIPPED[x]) for x in ("distress", "development-1", "development-2")
    )
    assert len(tested_by) > 5000 and len(fresh) > 500
    assert not fresh & tested_by.union(*development)
    assert not tested_by & set().union(*development)
