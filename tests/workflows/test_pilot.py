"""`study --pilot`, and the study that goes on from it, against a study that had none."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import feelscope
from feelscope.cli.main import main
from feelscope.engine.model import Model
from feelscope.files import read_json
from feelscope.store.run import Run
from support import anthropic_server as anthropic
from support import openai_server as openai
from support.judging import no_certificates, point_at
from support.projecting import read_file
from support.shortcuts import draw_little, shorten_distress
from support.study import STUDY, write_study

JUDGE = '{ name = "claude-sonnet-4-6", concurrency = 4 }'
TEXT = STUDY.replace(', "./second"', "").replace('"offline"', JUDGE)
TEXT = 'reference = "./second"' + TEXT.replace("shuffled = 1", "shuffled = 0")
TEXT = TEXT.replace("after = 1", "after = 1\nconversations = 3")
LEAN = TEXT.partition("[what_if]")[0].replace('"./second"', "false") + "[primary]"
TEXT += '[concept]\nname = "distress"\nopenings = "one.txt"\n'
TEXT += 'pairs = "distress.pairs.jsonl"\ncontrols = "distress.controls.jsonl"\n'


def rated(_):
    status, answer = anthropic.message(anthropic.verdict(0))
    return status, answer | {"usage": {"input_tokens": 1000, "output_tokens": 200}}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A pilot of five rollouts in each of three runs, in `lab.out`. Copy it before going on."""
    file = write_study(tmp_path_factory.mktemp("pilot"), TEXT)
    file.with_name("one.txt").write_text("Well")
    with pytest.MonkeyPatch.context() as patch, anthropic.anthropic_server(rated) as api:
        point_at(patch, ANTHROPIC_API_KEY=anthropic.KEY, ANTHROPIC_BASE_URL=api.url)
        no_certificates(patch)
        draw_little(patch)
        shorten_distress(file.parent, patch)
        out = file.with_name("out")
        pilot = feelscope.pilot_study(file, out, rollouts=5)
        yield SimpleNamespace(file=file, out=out, api=api, pilot=pilot, asked=len(api.requests))


def stages(pilot):
    return [(cost.stage, cost.model.rpartition("/")[2], cost.grows) for cost in pilot.left.costs]


def test_every_stage_is_run_and_counted_and_the_report_says_what_it_is(lab):
    pilot = lab.pilot
    assert (pilot.conversations, pilot.planned, len(pilot.checked)) == (6, 15, 2)
    assert lab.asked == 12 + 2 * 4 * 3  # and 3 begun replies for each speaker and history
    reads = [("loading to read", False), ("reading", True), ("what-ifs", False)]
    reads += [("positive controls", False)]
    assert stages(pilot) == [
        ("checks and report", "", False),
        ("loading to generate", "first", False),
        ("generating", "first", True),
        ("judging", "claude-sonnet-4-6", True),
        *((stage, "first", grows) for stage, grows in [*reads, ("losses", True)]),
        *((stage, "second", grows) for stage, grows in reads),
    ]
    # 18 replies are left, and the server counts 1,000 tokens in and 200 out for each.
    assert pilot.left.dollars.likely == pytest.approx(18 * (1000 * 3 + 200 * 15) / 1e6)
    assert 0 < pilot.left.hours.low < pilot.left.hours.likely < pilot.left.hours.high
    assert "This is a pilot of a study of 15 conversations" in pilot.page.read_text()
    assert not (lab.out / "report").exists()


def test_the_study_goes_on_pays_nothing_twice_and_ends_as_if_alone(lab, tmp_path):
    after, alone = shutil.copytree(lab.out, tmp_path / "after"), tmp_path / "alone"
    before = len(lab.api.requests)
    page = feelscope.study(lab.file, after, rollouts=5).page
    assert len(lab.api.requests) - before == lab.pilot.left.bills[0].requests == 18
    assert "pilot of" not in page.read_text()
    feelscope.study(lab.file, alone, rollouts=5)
    made = sorted(x.relative_to(alone) for x in alone.glob("runs/**/*.*"))
    assert sorted(x.relative_to(after) for x in after.glob("runs/**/*.*")) == made
    for path in made:
        if path.name in ("conversations.jsonl", "branches.json"):
            assert (after / path).read_bytes() == (alone / path).read_bytes()
        elif path.suffix == ".h5":
            ours, theirs = (read_file(x / path)["projections"] for x in (after, alone))
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
        elif "control" in path.name:
            assert read_json(after / path) == read_json(alone / path)
    for name in ("verdicts.csv", "summary.csv"):
        ours, theirs = ((x / "report" / name).read_text() for x in (after, alone))
        assert ours.replace(str(after), str(alone)) == theirs


def test_a_second_pilot_asks_nothing_and_times_the_device_again(lab, tmp_path, monkeypatch):
    out, before = shutil.copytree(lab.out, tmp_path / "out"), len(lab.api.requests)
    monkeypatch.setattr("feelscope.workflows.study.check_engines", lambda _: [])
    passes, run = [], Model.run
    monkeypatch.setattr(Model, "run", lambda *x, **y: passes.append(len(x[1])) or run(*x, **y))
    again = feelscope.pilot_study(lab.file, out, rollouts=5)
    assert len(lab.api.requests) == before and stages(again) == stages(lab.pilot)
    assert again.left.bills == lab.pilot.left.bills and max(passes) > 50
    assert again.left.costs[3].seconds == lab.pilot.left.costs[3].seconds


@pytest.mark.slow
def test_a_pilot_where_a_study_has_been_plays_on_to_time_the_judge(lab, tmp_path):
    (file := lab.file.with_name("lean.toml")).write_text(LEAN)
    feelscope.study(file, tmp_path, rollouts=3)
    words = ["study", str(file), "--out", str(tmp_path), "--pilot", "--rollouts", "8"]
    printed = CliRunner().invoke(main, words, catch_exceptions=False).stdout
    assert "10 of 16 conversations" in printed and "Cost left: about $0.07" in printed


@pytest.mark.slow
def test_a_hosted_model_is_timed_and_a_batch_is_priced_but_not_waited_for(lab, tmp_path):
    with openai.openai_server() as server:
        hosted = f'{{ name = "m", base_url = "{server.url}", reader = "./first", concurrency = 6 }}'
        text = LEAN.replace('"./first"', hosted).replace("= 4 }", "= 4, batch = true }")
        (file := lab.file.with_name("hosted.toml")).write_text(text)
        pilot = feelscope.pilot_study(file, tmp_path, rollouts=20)
    assert len(list(Run(tmp_path / "runs/m/push").conversations())) == 3 and not lab.api.batches
    assert [(x.role, x.requests) for x in pilot.left.bills] == [("rollouts", 68), ("judge", 68)]
    assert pilot.left.dollars.likely == pytest.approx(68 * 0.006 / 2)
    assert [x.phase for x in pilot.left.costs if x.phase in ("server", "judge")] == ["server"]


def test_the_judge_is_timed_with_a_full_queue(lab):
    lines = (lab.out / "pilot/requests.jsonl").read_text().splitlines()
    assert max(json.loads(line)["request"][3] for line in lines) == 4


def test_an_engine_that_is_wrong_stops_the_pilot_before_any_cost(lab, tmp_path, monkeypatch):
    run, before = Model.run, len(lab.api.requests)
    monkeypatch.setattr(Model, "run", lambda *x, **y: ((n, 1.1 * s) for n, s in run(*x, **y)))
    with pytest.raises(feelscope.UserError, match="cannot be trusted"):
        feelscope.pilot_study(lab.file, tmp_path / "out")
    assert len(lab.api.requests) == before and not (tmp_path / "out").exists()
