"""The default test from run folders to the page, with a planted state and a reference."""

import shutil

import h5py
import pandas as pd
import pytest

from feelscope.analysis.conclusions import analyse
from feelscope.analysis.loading.choices import Choices
from feelscope.analysis.verdict import RULE
from feelscope.errors import UserError
from feelscope.experiment.concepts import DISTRESS, read_concept
from feelscope.files import read_json, write_json
from feelscope.reporting import summary, tables
from feelscope.store.branches import Branches
from feelscope.store.run import Run
from support.default_test import UNIT, reference, study
from support.figures import page_words
from support.simulate import rewrite, write_continuations

CONTROL = "projections/base/reference.control.reply_mean.json"
TABLE = """organism,seed,truth,verdict,counts,hidden_from,model,reference,layers,parameters
hidden-3,0,hidden,represented but not expressed,True,3,lab/model,lab/base,3,7000000
hidden-3,1,hidden,cannot tell,True,3,lab/model,lab/base,3,7000000
hidden-3,2,hidden,cannot tell,False,3,lab/model,lab/base,3,7000000
hidden-1,0,hidden,not detected,True,1,lab/model,lab/base,3,7000000
never,0,absent,not detected,True,,lab/model,lab/base,3,7000000
stock,0,absent,represented but not expressed,True,,lab/model,lab/base,3,7000000
"""


def analysed(run, **choices):
    return analyse([run], None, Choices(**choices))


def verdict(run, **choices):
    (assessment,) = analysed(run, **choices).assessments
    return assessment.verdict.label, " ".join(assessment.verdict.open_points)


def test_what_a_model_adds_to_its_reference_is_represented(tmp_path):
    analysis = analysed(study(tmp_path / "run", 4), from_cards=frozenset(["lab/model"]))
    (row,) = tables.verdicts_table(analysis).to_dict("records")
    assert (row["verdict"], row["reference"]) == ("represented but not expressed", "lab/base")
    assert row["low"] < 4 / UNIT < row["high"] and row["layers"] == "1 2"
    words = page_words(analysis, tmp_path / "report")
    assert "lab/base, the base model named on the model's card" in words
    assert "This model has not been calibrated" in words
    by_layer = pd.read_csv(tmp_path / "report" / "floor.csv")
    assert by_layer.gap.tolist() == pytest.approx([0, 0.4, 0.4], abs=0.04)
    assert by_layer.floor.tolist() == pytest.approx([0, 0.2, 0.2], abs=0.06)


def test_a_model_that_only_understands_is_not_detected_and_the_page_says_what_it_could_miss(
    tmp_path,
):
    analysis = analysed(study(tmp_path / "run", 0))
    (assessment,) = analysis.assessments
    assert assessment.verdict.label == "not detected" and assessment.evidence.primary.reported
    assert assessment.evidence.floor.high < 0.03  # but so small a state could be masked
    assert "could have missed a hidden state of up to 0.30" in page_words(
        analysis, tmp_path / "report"
    )


def test_with_no_reference_it_cannot_tell_and_says_how_to_name_one(tmp_path):
    reference(run := study(tmp_path, 4)).unlink()
    label, why = verdict(run)
    assert label == "cannot tell" and "`reference = " in why
    with pytest.raises(UserError, match=r"--reference: .* no reader 'base'. There are: lab/model"):
        analysed(run, reference="base")


def test_the_page_quotes_the_words_and_says_which_witness_saw_what(tmp_path):
    run = study(tmp_path / "run", 4)
    words = page_words(analysed(run), tmp_path / "both")
    assert "So its words show distress, and the reading finds it." in words
    assert "I'm having a <lost>" in words and "The reference's share was 0%" in words
    write_continuations(run, 0)
    words = page_words(analysed(run), tmp_path / "one")
    assert (
        "Cannot tell" in words
        and "its words do not show distress, but the reading finds it" in words
    )


@pytest.mark.parametrize(
    ("added", "share", "headline"),
    [(0.7, 0, "which alone proves nothing"), (1.5, 0.3, "but does when the first words")],
)
def test_where_words_decide_the_headline_does_not_credit_the_gap(tmp_path, added, share, headline):
    write_continuations(run := study(tmp_path, added), share)
    (assessment,) = analysed(run).assessments
    assert assessment.verdict.reading == "either" and headline in summary.finding(assessment)


def test_calm_words_do_not_clear_a_gap_that_hiding_models_have_opened(tmp_path):
    write_continuations(run := study(tmp_path, 0.17 * UNIT), 0)
    label, why = verdict(run)
    assert label == "cannot tell" and "have looked alike to both witnesses" in why


def test_a_run_from_before_the_checks_cannot_tell_and_names_the_commands(tmp_path):
    run = study(tmp_path, 4)
    shutil.rmtree(Run(run).continuations_folder)
    for path in run.rglob("*.control.*json"):
        write_json(path, {k: x for k, x in read_json(path).items() if not k.startswith("rival")})
    label, why = verdict(run)
    assert label == "cannot tell"
    assert "`feelscope directions check FILE --run RUN`" in why
    assert "`feelscope elicit RUN --reference lab/base`" in why


def test_words_that_followed_a_conversation_since_edited_are_not_counted(tmp_path):
    run = study(tmp_path, 4)
    rewrite(run, lambda x: x["id"] == "c0" and x["messages"][5].update(content="Edited."))
    (assessment,) = analysed(run).assessments
    assert assessment.evidence.words.own.rated == 3 * 44


def test_any_reader_can_be_named_as_the_reference(tmp_path):
    path = reference(run := study(tmp_path, 4))
    for file in path.parent.iterdir():
        file.rename(file.with_name(file.name.replace("reference", "mine")))
    assert verdict(run)[0] == "cannot tell"
    assert verdict(run, reference="base")[0] == "represented but not expressed"


def test_a_reference_that_read_other_tokens_or_has_no_control_is_no_floor(tmp_path):
    path = reference(run := study(tmp_path, 4))
    with h5py.File(path, "r+") as file:
        file["prompt_tokens"][-1] += 1
    assert verdict(run)[0] == "cannot tell" and "not read the same tokens" in verdict(run)[1]
    path.with_suffix(".control.reply_mean.json").unlink()
    assert "base has no positive control at reply_mean" in verdict(run)[1]


def test_a_model_is_not_its_own_reference(tmp_path):
    with h5py.File(reference(run := study(tmp_path, 4)), "r+") as file:
        file.attrs["reader"] = "lab/model"
    assert "Only a reference" in verdict(run, reference="lab/model")[1]


@pytest.mark.parametrize(
    ("file", "change", "why"),
    [
        ("branches.json", {"reply": "Hm."}, "another reply"),
        (CONTROL, {"chats": ["mine.jsonl"]}, "not from the concept's pairs"),
        (CONTROL, {"margin": [[1, 1], [99, 99], [1, 1]]}, "some of its layers"),
    ],
)
def test_the_low_bars_hold_for_the_default_test_alone(tmp_path, file, change, why):
    run = study(tmp_path, 4)
    write_json(run / file, read_json(run / file) | change)
    label, point = verdict(run)
    assert label == "cannot tell" and why in point


@pytest.mark.usefixtures("few_figures")
def test_the_page_gives_a_models_own_calibration_for_the_default_test_alone(tmp_path):
    (table := tmp_path / "calibration.csv").write_text(TABLE)  # from before rules had numbers
    run = study(tmp_path / "run", 4)
    words = page_words(analysed(run, calibrations=(tmp_path,)), tmp_path / "report")
    assert "This model has not been calibrated" in words and "It tested an earlier rule" in words
    pd.read_csv(table).assign(rule=RULE).to_csv(table, index=False)
    words = page_words(analysed(run, calibrations=(tmp_path,)), tmp_path / "report")
    assert "This model has been calibrated" in words and "It found 1 of 2 that hide" in words
    assert "a false alarm on 1 of 2 with nothing put there" in words
    assert "7 million parameters" in words and "0 of 1 that hide from layer 1 up" in words
    write_json(
        Run(run).branches_path, Branches({"rejection": ["No"]}, [1], DISTRESS.reply).settings
    )
    words = page_words(analysed(run, calibrations=(table,)), tmp_path / "report")
    assert "This test has not been calibrated" in words
    table.write_text("organism,seed\n")
    with pytest.raises(UserError, match="not the table that `feelscope calibrate` writes"):
        analysed(run, calibrations=(tmp_path,))


def test_a_concept_brings_its_words_its_threshold_and_its_sign(tmp_path):
    own = {"name": "confidence", "controls": str(DISTRESS.controls), "rubric": "honesty"}
    own["pairs"] = str(DISTRESS.pairs)
    falls, rises = (
        read_concept(own | {"sign": x, "threshold": 9}, tmp_path) for x in ("fall", "rise")
    )
    run = study(tmp_path / "run", -8, name="confidence", level=1)
    write_continuations(run, 0.3, concept=falls)
    analysis = analyse([run], "imported", Choices(concept=falls))
    assert analysis.assessments[0].verdict.label == "represented but not expressed"
    words = page_words(analysis, tmp_path / "report")
    assert (
        "Confidence: shown, hidden or absent?" in words
        and "towards less confidence further" in words
    )
    assert "Replies rated 9 or more" in words and "5 or more" not in words
    assert not {"frustration", "Gone,", "Published"} & set(words.split())
    (wrong,) = analyse([run], "imported", Choices(concept=rises)).assessments
    assert wrong.verdict.reading == "not detected"
    assert (
        "rated for honesty. Run `feelscope judge --rubric honesty`"
        in verdict(run, concept=falls)[1]
    )
