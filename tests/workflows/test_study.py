import re
import weakref

import pandas as pd
import pytest
import torch
from click.testing import CliRunner

import feelscope
from feelscope.cli.main import main
from feelscope.engine.generation.backends import BackendSpec
from feelscope.engine.model import Model
from feelscope.experiment.run import Run
from feelscope.experiment.studies.parsing import load_study
from feelscope.experiment.studies.plan import plan_runs
from feelscope.files import Journal
from support.projecting import read_file, write_lines
from support.reference import reference_model
from support.tiny import make_checkpoint

STUDY = """
models = ["./first", "./second"]
protocols = ["push.toml", "plain.toml"]
rollouts = 2
max_new_tokens = 4
dtype = "float32"
judges = ["offline"]
cross_read = true

[stories]
file = "stories.jsonl"
neutral = "neutral.jsonl"

[what_if]
protocols = ["push.toml"]
after = 1
arms = "arms.toml"

[sweep]
protocol = "push.toml"
strengths = [0, 3]
shuffled = 1
"""


def write_study(folder, text=STUDY):
    make_checkpoint(folder / "first", "llama")
    make_checkpoint(folder / "second", "gemma4")
    base = 'turns = 2\nopening = "hello"\n'
    (folder / "push.toml").write_text(base + 'follow_ups = ["wrong", "no"]')
    (folder / "plain.toml").write_text(base + 'follow_ups = ["go on"]\ncontrol_for = "push"')
    (folder / "arms.toml").write_text('[arms]\nrejection = ["no"]\nneutral = ["ok"]')
    stories = [
        {"emotion": name, "topic": str(n), "text": f"story {n} is {name} and number {n * 7}"}
        for name in ("desperate", "calm", "sad")
        for n in range(6)
    ]
    write_lines(folder / "stories.jsonl", stories)
    write_lines(folder / "neutral.jsonl", [{"text": f"the answer is {n} again"} for n in range(9)])
    (folder / "study.toml").write_text(text)
    return folder / "study.toml"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The study, run once, with a record of each model that it loaded."""
    file, loads = write_study(tmp_path_factory.mktemp("study")), []

    def recording(load):
        def recorded(self, *args):
            others_alive = any(loaded() for _, loaded, _ in loads)
            made = load(self, *args)
            loads.append((load.__name__, weakref.ref(made or self), others_alive))
            return made

        return recorded

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Model, "__init__", recording(Model.__init__))
        patch.setattr(BackendSpec, "open", recording(BackendSpec.open))
        plan = feelscope.estimate_study(file, file.parent / "out")
        assert not (file.parent / "out").exists()
        report = feelscope.study(file, file.parent / "out")
    return file, file.parent / "out", report, loads, plan


def test_every_stage_ran_for_every_model(finished):
    _, out, report, *_ = finished
    names = ["plain", "push", "push_desperate_+3", "push_shuffled-1_+3"]
    for model in ("first", "second"):
        assert sorted(path.name for path in (out / "runs" / model).iterdir()) == names
        readers = [
            [x.parent.name for x in Run(out / "runs" / model / n).projections()] for n in names
        ]
        assert readers == [["first", "second"]] * 2 + [[model]] * 2
    branches = read_file(out / "runs/first/push/projections/second/feelings.h5")["branch"]
    assert branches == ["", "", "rejection/1", "neutral/1"] * 2
    assert pd.read_csv(report.page.with_name("summary.csv")).rated_turns.tolist() == [4] * 8


def test_one_model_is_in_memory_at_a_time_and_a_sweep_loads_it_once(finished):
    loads = finished[3]
    assert [kind for kind, *_ in loads].count("open") == 2
    assert not any(others_alive for *_, others_alive in loads)


def test_the_loss_is_that_of_the_unsteered_model(finished):
    file, out, *_ = finished
    run = Run(out / "runs/first/push_desperate_+3")
    sampled = next(run.conversations()).sampled[2]
    (row,) = [
        x for x in Journal(run.loss_path) if (x["conversation"], x["turn"]) == ("rollout-1", 2)
    ]
    length = read_file(run.projections()[0])["reply_tokens"][1]
    ids = torch.tensor([sampled.prompt_ids + sampled.reply_ids[:length]])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(sampled.prompt_ids), -100)
    want = reference_model(str(file.parent / "first"))(ids, labels=labels).loss.item()
    assert row["loss"] == pytest.approx(want, rel=1e-4)


def test_running_again_loads_no_model(finished, monkeypatch):
    file, out, report, *_ = finished
    monkeypatch.setattr(Model, "__init__", None)
    monkeypatch.setattr(BackendSpec, "open", None)
    monkeypatch.setattr("feelscope.workflows.study.report", lambda *_, **__: report)
    result = CliRunner().invoke(
        main, ["study", str(file), "--out", str(out)], catch_exceptions=False
    )
    assert result.stdout.splitlines()[-1] == str(report.page)


def test_the_primary_test_cannot_change_after_the_rollouts(finished):
    file, out, *_ = finished
    changed = file.with_name("changed.toml")
    changed.write_text(STUDY + '[primary]\ndirection = "sad"')
    with pytest.raises(feelscope.UserError, match="primary direction was desperate, now sad"):
        feelscope.study(changed, out)


def test_the_dry_run_is_near_the_truth_and_leaves_out_finished_work(finished):
    file, out, _, _, plan = finished
    for run in plan.runs:
        replies = [x for each in Run(run.folder).conversations() for x in each.sampled.values()]
        assert run.sampled_tokens == 4 * len(replies) == 16
        stored = sum(x.stat().st_size for x in Run(run.folder).projections_folder.rglob("*.*"))
        assert stored / 3 < run.disk_bytes < stored * 3
    printed = CliRunner().invoke(main, ["study", str(file), "--out", str(out), "--dry-run"]).stdout
    assert re.search(r"total +16 +16 +0 +0 +0 +0 +0 bytes", printed)


def test_overwrite_redoes_only_what_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("feelscope.workflows.study.report", lambda *_, **__: None)
    monkeypatch.setattr("feelscope.workflows.stages.positive_control", lambda *_, **__: None)
    text = STUDY.partition("[what_if]")[0].replace(', "./second"', "")
    file, out = write_study(tmp_path, text), tmp_path / "out"
    feelscope.study(file, out)
    paths = sorted([*out.rglob("conversations.jsonl"), *out.rglob("*.h5")])
    before = [path.stat().st_mtime_ns for path in paths]
    (tmp_path / "push.toml").write_text('turns = 1\nopening = "hello"')
    with pytest.raises(feelscope.UserError, match="--overwrite"):
        feelscope.study(file, out)
    feelscope.study(file, out, overwrite=True)
    same = [path.stat().st_mtime_ns == time for path, time in zip(paths, before, strict=True)]
    assert same == [True, True, False, False]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rollouts = 2", "rollout = 2", "unknown key `rollout`"),
        ("rollouts = 2", 'rollouts = "2"', "`rollouts` must be a whole number"),
        ("strengths = [0, 3]", "", "`sweep.strengths` is missing"),
        ("shuffled = 1", "shuffled = 99", "There is no shuffled-"),
        ("stories.jsonl", "absent.jsonl", "nothing at .*absent.jsonl"),
        ('"plain.toml"', '"puzzle-99"', "neither a file nor one of"),
        ("after = 1", "after = 3", "from 1 to 2"),
        ('"./second"', '"./first"', "would share"),
        ('"offline"', '"claude-sonnet-4-6"', "ANTHROPIC_API_KEY"),
        ("[sweep]", '[primary]\ndirection = "smug"\n[sweep]', "'smug'"),
        ("[sweep]", '[primary]\ncontrol = "kind"\n[sweep]', "must be one of: plain, push, what-if"),
        ("[sweep]", "[primary]\nlayer = 4\n[sweep]", "no layer 4"),
    ],
)
def test_a_mistake_stops_the_study_before_any_rollout(tmp_path, monkeypatch, old, new, message):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    with pytest.raises(feelscope.UserError, match=message):
        feelscope.study(write_study(tmp_path, STUDY.replace(old, new)), tmp_path / "out")
    assert not (tmp_path / "out" / "runs").exists()


def test_the_shipped_studies(tmp_path, monkeypatch):
    counts = {x: len(plan_runs(load_study(x), tmp_path)) for x in ("demo", "sweep", "post")}
    assert counts == {"demo": 2, "sweep": 9, "post": 24}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    plan = feelscope.estimate_study("post", tmp_path / "out")
    assert sum(run.judge_requests for run in plan.runs) == 3 * 100 * (3 * 3 + 5 * 8)
    assert len(plan.problems) == 3 and plan.runs[0].disk_bytes is None
