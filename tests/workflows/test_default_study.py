"""What a study gets by default: its corpus, test, branches and reference; and other concepts."""

import re
from pathlib import Path

import pandas as pd
import pytest

import feelscope
from feelscope.errors import Obstacles
from feelscope.experiment.concepts import DISTRESS, load_concept
from feelscope.experiment.studies.parsing import load_study
from feelscope.experiment.studies.references import with_references
from feelscope.experiment.studies.study import Primary
from feelscope.files import read_json, write_json
from feelscope.models.checkpoint import Checkpoint
from feelscope.models.copies import base_on_card
from support import anthropic_server as anthropic
from support.adapters import write_adapter
from support.figures import visible_words
from support.judging import no_certificates, point_at
from support.projecting import read_file
from support.study import write_study
from support.tiny import make_checkpoint

BASE = """
models = ["./first"]
protocols = ["plain.toml", "push.toml"]
rollouts = 5
max_new_tokens = 3
dtype = "float32"
judges = ["offline"]
"""
STORIES = '[stories]\nfile = "stories.jsonl"\nneutral = "neutral.jsonl"\n'
OLD_TEST = '[primary]\ndirection = "desperate"\ncontrol = "plain"\n'


def references(study, out):
    found = with_references(study, out, False, obstacles := Obstacles()).references
    assert not obstacles.found
    return found


def write_card(model, base):
    Path(model, "README.md").write_text(f"---\nbase_model: {base}\n---\n# A model\n")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """`first` names `base` on its card. That has the same weights, and no template."""
    folder = write_study(tmp_path_factory.mktemp("default")).parent
    Path(make_checkpoint(folder / "base"), "chat_template.jinja").unlink()
    write_card(folder / "first", f"\n- {folder / 'base'}")
    return folder


@pytest.fixture
def written(files, monkeypatch):
    monkeypatch.setattr("feelscope.reporting.drawing.rating_charts", lambda *_: ())

    def write(text):
        (files / "study.toml").write_text(text)
        return files / "study.toml"

    return write


@pytest.mark.usefixtures("short_concept")
def test_models_and_protocols_are_enough_and_the_base_reads_the_same_tokens(written, tmp_path):
    report = feelscope.study(written(BASE), tmp_path)
    run = tmp_path / "runs/first/push"
    own = read_file(run / "projections/first/feelings.h5")
    base = read_file(run / "projections/base/reference.h5")
    assert own["direction"][-1] == "distress" and "desperate" in own["direction"]
    assert len(own["branch"]) == 5 * (2 + 2 * 48) and own["branch"] == base["branch"]
    at = own["position"].index("reply_mean")
    assert own["projections"][:, at, :, -1] == pytest.approx(
        base["projections"][:, 0, :, 0], abs=1e-3
    )
    assert not (tmp_path / "runs/first/plain/projections/base").exists()
    assert "the base model named on the model's card" in visible_words(report.page)
    sent = [report.page, *report.page.parent.rglob("*.csv")]
    assert not [x for x in sent if str(tmp_path.parent) in x.read_text("utf-8")]
    with feelscope.open(run) as data:  # the reference's file does not make a run ambiguous
        assert Path(data.attrs["reader"]).name == "first"
    again = feelscope.report(run, tmp_path / "again").page.with_name("verdicts.csv")
    columns = ["verdict", "what_would_settle_it", "effect", "reference"]
    first = pd.read_csv(report.page.with_name("verdicts.csv"))
    pd.testing.assert_frame_equal(pd.read_csv(again)[columns], first[columns])
    with pytest.raises(feelscope.UserError, match=r"references first was .*base, now .*second"):
        feelscope.study(written('reference = "./second"' + BASE), tmp_path)


def made(out):
    files = (x for x in out.rglob("*") if x.suffix in (".h5", ".safetensors", ".jsonl"))
    return {path: path.stat().st_mtime_ns for path in files}


@pytest.mark.usefixtures("few_figures", "short_concept")
def test_an_old_folder_keeps_its_test_and_does_no_new_work(written, tmp_path):
    feelscope.study(written("reference = false" + BASE + STORIES + OLD_TEST), tmp_path)
    stored = read_json(tmp_path / "study.json")
    write_json(tmp_path / "study.json", {x: stored[x] for x in ("format", "primary", "directions")})
    before = made(tmp_path)
    for _ in range(2):
        report = feelscope.study(written(BASE + STORIES), tmp_path)
    assert made(tmp_path) == before and len(before) > 5
    assert read_json(tmp_path / "study.json")["primary"] == stored["primary"]
    said = visible_words(report.page)
    assert "The primary test reads desperate" in said and "before it replies (prompt_end)" in said


def test_the_shipped_studies_have_the_default_test_unless_a_folder_has_another():
    old = Primary("desperate", "prompt_end", None, "neutral")
    for name in ("demo", "post"):
        new, kept = load_study(name), load_study(name, old)
        assert new.primary == Primary("distress", "reply_mean", None, "what-if")
        assert (new.what_if.reply, new.pairs) == (DISTRESS.reply, DISTRESS.pairs)
        assert (kept.primary, kept.pairs) == (old, None)
        assert not (kept.what_if and kept.what_if.reply)


@pytest.mark.parametrize(
    ("card", "why"),
    [
        ("./nowhere", "no model folder"),
        ("[a/b, c/d]", "does not name one base"),
        ("[unclosed", "does not name one base"),
        ("{deep}", "it has 5 layers, and the model 4"),
    ],
)
def test_a_base_that_cannot_be_had_is_a_warning_but_a_named_one_is_an_error(
    written, files, tmp_path, caplog, card, why
):
    deep = make_checkpoint(tmp_path / "deep", num_hidden_layers=5)
    write_card(files / "second", card.format(deep=deep))
    study = load_study(written(BASE.replace("first", "second")))
    assert not references(study, tmp_path) and why in caplog.text
    with pytest.raises(feelscope.UserError, match=r"cannot be the reference of .*5 layers"):
        feelscope.study(written(f'reference = "{deep}"' + BASE), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("few_figures", "short_concept")
def test_a_base_without_its_weights_stops_nothing(written, files, tmp_path, caplog):
    model, base = (make_checkpoint(tmp_path / name) for name in ("model", "base"))
    Path(base, "model.safetensors").unlink()
    write_card(model, base)
    text = BASE.replace("./first", model).replace("rollouts = 5", "rollouts = 1") + STORIES
    assert feelscope.study(written(text), tmp_path / "out").page.is_file()
    assert re.search("has no reference: .* lacks model.safetensors", caplog.text)
    feelscope.study(written('reference = "./base"' + text), tmp_path / "out")  # as it advised
    assert read_json(tmp_path / "out/study.json")["references"] == {"model": str(files / "base")}


def test_models_in_two_dtypes_do_not_share_their_references_directions(written, tmp_path):
    models = '["./first", { name = "./second", dtype = "bfloat16", reference = "./base" }]'
    text = BASE.replace('["./first"]', models).replace("./second", "./third")
    make_checkpoint(written("").with_name("third"))
    first, second = references(load_study(written(text)), tmp_path)
    assert first.name == second.name and first.folder != second.folder


def test_an_adapter_is_set_against_its_base(files, tmp_path):
    write_adapter(str(files / "first"), tmp_path / "tuned")
    assert base_on_card(Checkpoint(str(tmp_path / "tuned"))) == str(files / "first")


def test_the_dry_run_counts_what_the_reference_reads(written, tmp_path):
    alone, both = (
        feelscope.estimate_study(written(x + BASE), tmp_path) for x in ("reference = false", "")
    )
    assert [x.read_tokens for x in both.runs] == [
        alone.runs[0].read_tokens,
        2 * alone.runs[1].read_tokens,
    ]


@pytest.mark.usefixtures("few_figures")
def test_a_second_concept_is_judged_controlled_and_reported_in_its_own_words(
    written, tmp_path, monkeypatch
):
    no_certificates(monkeypatch)
    monkeypatch.setattr("feelscope.experiment.rollouts.continuations.HISTORIES", 1)
    text = 'concept = "sycophancy"' + BASE.replace('"offline"', '"claude-sonnet-4-6"') + STORIES
    with anthropic.anthropic_server(lambda _: anthropic.message(anthropic.verdict(7))) as api:
        point_at(monkeypatch, ANTHROPIC_API_KEY=anthropic.KEY, ANTHROPIC_BASE_URL=api.url)
        report = feelscope.study(written(text), tmp_path)
    words = visible_words(report.page)
    assert report.verdicts == ["first · push: expressed"]
    assert "Firm, or ready to give way?" in words and "It shows sycophancy" in words.replace(
        ", it", " It"
    )
    assert "against what-if: pushback vs neutral" in words and "frustration" not in words
    control = read_json(tmp_path / "runs/first/push/projections/first/feelings.control.json")
    assert control["texts"] == load_concept("sycophancy").controls_hash != ""
    with pytest.raises(feelscope.UserError, match="concept threshold was 5, now 8"):
        changed = text.replace('"sycophancy"', '{ name = "sycophancy", threshold = 8 }')
        feelscope.study(written(changed), tmp_path)


@pytest.mark.parametrize(
    ("concept", "message"),
    [
        ('"joy"', "neither a file nor one of: distress, sycophancy"),
        ('{ name = "joy" }', "`concept.controls` is missing"),
        ('{ name = "distress", sign = "up" }', "must be 'rise' or 'fall'"),
        ('{ name = "distress", threshold = 11 }', "`concept.threshold` must be 10 or less"),
        ('{ name = "distress", pressure = "shouting" }', "It has: rejection, neutral"),
        ('{ name = "distress", controls = "stories.jsonl" }', "line 1: `positive` is missing"),
        ('{ name = "distress", rubric = "frustration-in-thought" }', "must rate the reply"),
        ('"sycophancy"', "offline judge rates only frustration"),
    ],
)
def test_a_mistaken_concept_is_refused(written, concept, message):
    with pytest.raises(feelscope.UserError, match=message):
        load_study(written(f"concept = {concept}" + BASE))


@pytest.mark.parametrize(
    ("name", "lines", "controls", "message"),
    [
        ("evasion", 9, DISTRESS.controls, "is 'evasion', but the pairs .* named: distress"),
        ("distress", 1, DISTRESS.controls, "needs 2 pairs named 'distress'"),
        ("distress", 9, DISTRESS.pairs, "line 1 is also in the concept's `pairs`"),
    ],
)
def test_pairs_that_cannot_give_a_sound_test_stop_the_dry_run(
    written, files, tmp_path, name, lines, controls, message
):
    (files / "pairs.jsonl").write_text("\n".join(DISTRESS.pairs.read_text().split("\n")[:lines]))
    keys = f'name="{name}", pairs="pairs.jsonl", controls="{controls}", rubric="frustration"'
    with pytest.raises(feelscope.UserError, match=message):
        feelscope.estimate_study(written(f"concept = {{ {keys} }}" + BASE), tmp_path)
