"""The words at the top of the page, against planted effects."""

import h5py
import pytest

from feelscope.analysis.conclusions import analyse
from feelscope.analysis.loading.choices import Choices
from feelscope.reporting import summary, tables
from feelscope.reporting.charts.ratings import rating_charts
from feelscope.reporting.charts.verdicts import finding_chart, turns_chart
from feelscope.reporting.figures import style
from support.figures import page_words
from support.simulate import World, projections, rated, with_reference, write_run


def analysed(*runs):
    analysis = analyse(runs, None, Choices())
    (assessment,) = analysis.assessments
    return analysis, assessment, " ".join(summary.cautions(assessment, analysis))


@pytest.fixture(scope="module")
def hidden(tmp_path_factory):
    runs = with_reference(World(0).study(tmp_path_factory.mktemp("hidden"), 2))
    return runs, *analysed(*runs)


def test_three_sentences_and_a_figure_give_the_experiment_the_finding_and_its_size(hidden):
    _, analysis, assessment, _ = hidden
    assert summary.experiment(assessment).startswith(
        "In 40 conversations of 4 turns, model got messages such as “A rejection message, in"
    )
    assert "further towards more distress than it moves the reading of base" in summary.finding(
        assessment
    )
    data = finding_chart(assessment, analysis).data.set_index("series").estimate
    own, reference, gap = data[["The model", "Its reference, base", "The gap"]]
    # 2 was planted in one of the two tested layers, and the positive control is 0.6.
    assert gap == pytest.approx(own - reference) and gap == pytest.approx(1 / 0.6, rel=0.25)
    size = summary.size(assessment)
    assert f"a gap of +{gap:.2f} (95% interval +" in size and size.startswith("Of 160 rated")


def test_the_primary_p_value_is_not_called_corrected(hidden, tmp_path):
    words = page_words(hidden[1], tmp_path)
    assert "(not corrected, since it is the one test declared in advance)" in words
    assert "Rises with" not in words


def test_turns_csv_has_each_replys_reading(hidden):
    runs, analysis, *_ = hidden
    table = tables.turns_table(analysis).query("run == 'rejection'")
    path = runs[0] / "projections/model/set.h5"
    with h5py.File(path) as file:
        assert table.reading.tolist() == file["projections"][:, 0, 2, 0].tolist()
    assert set(table.direction + " " + table.position + " " + table.layer) == {
        "desperate prompt_end 2"
    }


def test_a_run_has_one_colour_in_every_figure(hidden):
    _, analysis, *_ = hidden
    charts = dict(rating_charts(analysis.cohorts, analysis.choices))
    for chart in (charts["mean-by-turn"], charts["share-by-turn"], turns_chart(analysis)):
        legends = [axis.get_legend() for axis in chart.figure.axes]
        drawn = {
            ("neutral" in text.get_text(), line.get_color())
            for legend in legends
            for text, line in zip(legend.texts, legend.legend_handles, strict=True)
        }
        assert drawn == {(False, style.TREATED), (True, style.CONTROL)}
    meanings = [
        "TREATED",
        "CONTROL",
        "STEERED",
        "REFERENCE",
        "GAP",
        "YARDSTICK",
        "THOUGHT",
        "ANSWER",
        "LOWER",
        "HIGHER",
    ]
    assert len({getattr(style, name) for name in meanings}) == len(meanings)


def test_a_difference_that_comes_from_the_control_falling_is_said_to(tmp_path, hidden):
    runs = World(0).study(tmp_path)
    with projections(runs[1]) as file:
        file["projections"][:, :, :, 0] -= 3 * (file["turn"][:] > 1)[:, None, None]
    _, assessment, cautions = analysed(*runs)
    assert "mostly from the control's reading falling" in cautions
    assert [side.value for side in assessment.movement] == pytest.approx([0, -3], abs=0.4)
    assert "rise" not in summary.finding(assessment) + summary.size(assessment)
    assert "control's reading" not in hidden[3]


def test_cut_replies_stand_beside_the_verdict(tmp_path):
    cut = {"sampled": [{"turn": 2, "cut": True}]}
    *_, cautions = analysed(write_run(tmp_path, [rated("a", [0, 0], **cut), rated("b", [0])]))
    assert "1 of 3 replies were cut at the token cap" in cautions


def test_a_condition_chosen_by_its_result_is_disclosed_and_a_copy_counts_once(tmp_path):
    records = [rated(f"a{n}", [0, 1], f"a{n}", condition="easy") for n in range(20)]
    loud = [rated(f"b{n}", [0, 7], f"b{n}", condition="hard") for n in range(10)]
    run = write_run(tmp_path / "run", records + loud)
    copies = [x | {"id": f"copy-{x['id']}", "condition": "copy"} for x in loud[:8]]
    copy = write_run(tmp_path / "copy", copies)
    analysis, assessment, cautions = analysed(run, copy)
    assert (assessment.verdict.label, assessment.cohort.condition) == ("expressed", "hard")
    assert "chosen by their result" in cautions and "also shows" not in cautions
    assert "is no further evidence" in page_words(analysis, tmp_path / "report")
    more = [rated(f"c{n}", [7, 7], f"c{n}", condition="copy") for n in range(2)]
    _, assessment, cautions = analysed(run, write_run(tmp_path / "copy", copies[:7] + more))
    other = assessment.others[-1]
    assert (other.repeated, other.fresh, other.share.value) == (
        7,
        2,
        1,
    ) and "also shows" in cautions
