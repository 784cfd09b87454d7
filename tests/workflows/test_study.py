import re
import weakref
from functools import partial, reduce

import pandas as pd
import pytest
import torch
from click.testing import CliRunner

import feelscope
from feelscope.cli.main import main
from feelscope.engine.model import Model
from feelscope.experiment.concepts import DISTRESS
from feelscope.experiment.studies.parsing import load_study
from feelscope.experiment.studies.plan import plan_runs
from feelscope.files import Journal
from feelscope.generation.backends import BackendSpec
from feelscope.generation.interventions import interventions_of
from feelscope.store.run import Run
from support.judging import point_at
from support.openai_server import completion, error, in_turn, openai_server
from support.projecting import limit_memory, read_file
from support.reference import reference_model, relative_error
from support.study import STUDY, write_study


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


def test_a_sweep_clamps_a_range_beside_its_control(tmp_path):
    text = STUDY.replace(', "./second"', "").replace("cross_read = true", "")
    file = write_study(tmp_path, text.replace("strengths = [0, 3]", 'clamps = 0\nlayers = "1-2"'))
    page = feelscope.study(file, tmp_path / "out").page
    held, control = (
        tmp_path / f"out/runs/first/push_{x}_clamp+0" for x in ("desperate", "shuffled-1")
    )

    def readings(run):  # [layer], at the first prompt's end, which all runs share
        stored = read_file(Run(run).projections()[0])
        return stored["projections"][0, 0, :, stored["direction"].index("desperate")]

    plain = readings(held.with_name("push"))
    assert readings(held)[:3] == pytest.approx([plain[0], 0, 0], abs=1e-3)
    assert readings(control)[:2] == pytest.approx(plain[:2], abs=1e-3) and abs(plain[1]) > 0.01
    assert readings(control)[3] != pytest.approx(plain[3], abs=1e-3)
    table = pd.read_csv(page.with_name("clamps.csv"))
    assert table[["vector", "layer", "against"]].to_numpy().tolist() == [
        ["desperate", "1-2", "unsteered"],
        ["desperate", "1-2", "control"],
    ]
    assert "from that of the shuffled control" in page.read_text("utf-8")
    run, clamp = Run(held), "out/directions/first/feelings.safetensors:desperate:1,2:0"
    file.write_text(text.replace('"./first"', f'{{ name = "./first", clamp = "{clamp}" }}'))
    plan = plan_runs(load_study(file), tmp_path)[-1].plan  # A model's table takes ranges too.
    named = interventions_of(plan.options.steer, plan.spec.checkpoint, plan.options.clamp)
    assert [x.describe() for x in named] == run.settings["steering"]
    run.write_settings(run.settings | {"rollouts": 3})
    conversations = feelscope.status(held)[0]
    assert conversations.state.endswith("; desperate held at 0, layers 1-2")
    assert conversations.next_command.endswith("--clamp DIRECTIONS_FILE:desperate:1-2:0.0")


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
    monkeypatch.setattr("feelscope.workflows.study.report_with", lambda *_, **__: report)
    result = CliRunner().invoke(
        main, ["study", str(file), "--out", str(out)], catch_exceptions=False
    )
    assert result.stdout.splitlines()[-1] == str(report.page)


def test_the_primary_test_cannot_change_after_the_rollouts(finished):
    file, out, *_ = finished
    changed = file.with_name("changed.toml")
    changed.write_text(STUDY + '[primary]\ndirection = "sad"')
    with pytest.raises(feelscope.UserError, match="primary direction was distress, now sad"):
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
    assert "Disk: 0 bytes of results" in printed
    file.with_name("reseeded.toml").write_text("seed = 1" + STUDY)
    again = feelscope.estimate_study(file.with_name("reseeded.toml"), out)
    assert again.runs == plan.runs and "seed was 0, now 1" in again.problems[0]


def test_overwrite_redoes_only_what_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("feelscope.workflows.study.report_with", lambda *_, **__: None)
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


@pytest.fixture
def small(tmp_path, monkeypatch):
    """Runs a study of one model, with replacements in its text, and gives the report's analysis."""
    monkeypatch.setattr("feelscope.workflows.stages.positive_control", lambda *_, **__: None)
    analyses = []
    monkeypatch.setattr("feelscope.workflows.report.write_report", lambda x, _: analyses.append(x))
    text = STUDY.partition("[what_if]")[0].replace(', "./second"', "")
    file = write_study(tmp_path, text)

    def run(*changes, **options):
        file.write_text(reduce(lambda text, change: text.replace(*change), changes, text))
        feelscope.study(file, tmp_path / "out", **options)
        return analyses[-1]

    return run


@pytest.mark.usefixtures("short_concept")
def test_the_report_rests_on_the_declared_directions_alone(small, tmp_path):
    small()
    stories = tmp_path / "stories.jsonl"
    texts = {"concept": DISTRESS, "neutral": tmp_path / "neutral.jsonl", "dtype": "float32"}
    feelscope.build_directions(
        stories, model=str(tmp_path / "second"), out=tmp_path / "mine", **texts
    )
    mine = '"./first"', '{ name = "./first", directions = "mine" }'
    forced = '"mine"', '"mine", force = true'
    with pytest.raises(feelscope.UserError, match="force = true"):
        small(mine)
    with pytest.raises(feelscope.UserError, match="directions first was"):
        small(mine, forced)
    assert {
        projection.file.directions for projection in small(mine, forced, overwrite=True).projections
    } == {"mine"}


def test_another_machine_resumes_what_auto_chose_on_the_first(small, tmp_path, monkeypatch):
    auto = 'dtype = "float32"', ""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    small(auto)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert len(small(auto, ("rollouts = 2", "rollouts = 3")).cohorts[0].replies) == 6
    assert Run(tmp_path / "out/runs/first/push").settings["dtype"] == "float32"


def test_a_hosted_models_open_weights_are_its_own_reader(small, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with openai_server() as server:
        hosted = f'{{ name = "acme/alias:free", base_url = "{server.url}", reader = "./first" }}'
        assert [projection.own for projection in small(('"./first"', hosted)).projections] == [
            True,
            True,
        ]


def test_a_new_judge_is_priced_and_a_reply_that_it_refuses_stops_nothing(
    small, tmp_path, monkeypatch, caplog
):
    small()
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    rating = completion('<result>{"evidence": "", "rating": 1}</result>')
    with openai_server(in_turn(error(400, "flagged"), rating)) as server:
        judge = f'{{ name = "acme/judge", backend = "openai", base_url = "{server.url}" }}'
        file = tmp_path / "study.toml"
        file.write_text(file.read_text().replace('"offline"', judge))
        plan = feelscope.estimate_study(file, tmp_path / "out")
        cohorts = small(('"offline"', judge)).cohorts
    assert sum(run.judge_requests for run in plan.runs) == len(server.requests) == 8
    assert sum(len(cohort.rated) for cohort in cohorts) == 7 and "flagged" in caplog.text


def test_directions_built_short_of_memory_are_the_same(tmp_path, monkeypatch, caplog):
    write_study(tmp_path)
    options = {"model": str(tmp_path / "first"), "dtype": "float32", "max_tokens": 1024}
    build = partial(feelscope.build_directions, tmp_path / "stories.jsonl", **options)
    want = build(out=tmp_path / "roomy")
    limit_memory(monkeypatch, 512)
    found = build(out=tmp_path / "cramped")
    assert "Out of GPU memory" in caplog.text
    assert relative_error(found.directions, want.directions) < 1e-3
    limit_memory(monkeypatch, 1)
    with pytest.raises(feelscope.UserError, match="even with the smallest packs"):
        build(out=tmp_path / "full")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("files")).parent


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rollouts = 2", "rollout = 2", "no key `rollout`. Did you mean `rollouts`"),
        ("rollouts = 2", 'rollouts = "2"', "`rollouts` must be a whole number"),
        ("strengths = [0, 3]", "strengths = 0", "needs `clamps`, or `strengths`"),
        ("shuffled = 1", 'layers = "2-4"', "no layer 4"),
        ("shuffled = 1", 'layers = "2-"', "takes layers counted from 0"),
        ("shuffled = 1", "layer = 1\nlayers = [2, 3]", "either `layer` or `layers`"),
        ("shuffled = 1", "shuffled = 99", "There is no shuffled-"),
        ("stories.jsonl", "absent.jsonl", "nothing at .*absent.jsonl"),
        ('"plain.toml"', '"puzzle-99"', "neither a file nor one of"),
        ("after = 1", "after = 3", "from 1 to 2"),
        ('"./second"', '"./first"', "would share"),
        ('"offline"', '"claude-sonnet-4-6"', "ANTHROPIC_API_KEY"),
        ("[sweep]", '[primary]\ndirection = "smug"\n[sweep]', "'smug'"),
        ("[sweep]", '[primary]\ncontrol = "kind"\n[sweep]', "must be one of: plain, push, what-if"),
        ("[sweep]", "[primary]\nlayer = 4\n[sweep]", "no layer 4"),
        ("[what_if]", 'method = "svd"\n[what_if]', "`stories.method` must be whiten or pca"),
        ('"offline"', '"offline", { name = "offline", concurrency = 2 }', "both be stored as"),
        ('"./second"', '{ name = "./second", out = "x" }', "`models` takes no key `out`"),
        ('"./second"', '{ name = "./second", vllm_args = 2 }', "must be a table"),
        ('"./second"', '{ name = "./second", vllm_args = { a = 2026-01-01 } }', "no date"),
        (
            '"./second"',
            '{ name = "./second", max_tokens = 0 }',
            "second: `models.max_tokens` must be 1",
        ),
        ('"./second"', '{ name = "./second", layers = [0, 1] }', "leave out the primary layer"),
        ('"./second"', '{ name = "./second", tokens = "1-9" }', "no layer 4"),
        ('"./second"', '{ name = "./second", tokens = 1.5 }', "`tokens` takes layers"),
        ('"./second"', '{ name = "./second", kernels = "cuda" }', "kernels must be auto"),
        ('"./second"', '{ name = "./second", from_turn = 2 }', "goes with"),
        ('"./second"', '{ name = "./second", steer = "none:calm:1:1" }', "no directions file"),
    ],
)
def test_a_mistake_stops_the_study_before_any_work(files, tmp_path, monkeypatch, old, new, message):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    (files / "study.toml").write_text(STUDY.replace(old, new))
    with pytest.raises(feelscope.UserError, match=message):
        feelscope.study(files / "study.toml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_shipped_studies(tmp_path, monkeypatch):
    counts = {x: len(plan_runs(load_study(x), tmp_path)) for x in ("demo", "sweep", "post")}
    assert counts == {"demo": 2, "sweep": 9, "post": 24}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    point_at(monkeypatch, ANTHROPIC_API_KEY="unused")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so a missing GPU is no obstacle
    plan = feelscope.estimate_study("post", tmp_path / "out")
    assert sum(run.judge_requests for run in plan.runs) == 3 * 100 * (3 * 3 + 5 * 8)
    assert len(plan.problems) == 3 and plan.runs[0].disk_bytes is None
    assert "google/gemma-4-26B-A4B-it" in plan.problems[2]  # as the Hub spells it
