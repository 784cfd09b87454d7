"""Replies that a limit stopped must never make a model look calm, or anything else."""

import numpy as np
import pytest

from feelscope.analysis.conclusions import analyse
from feelscope.analysis.loading.choices import Choices
from feelscope.reporting import summary, tables
from feelscope.reporting.cautions import cautions
from support.simulate import World, rated, rewrite, write_run

STOP = {"name": "distress", "layer": 2, "token": 3, "reading": 4.0, "above": 3.0}


@pytest.mark.parametrize("rating", [0, 9])
def test_a_run_with_a_stop_gets_no_verdict_and_the_page_says_why(tmp_path, rating):
    records = [rated(str(n), [rating] * 2) for n in range(100)]
    records.append(rated("x", [rating, 3], sampled=[{"turn": 2, "stopped": STOP}]))
    analysis = analyse([write_run(tmp_path / "watched", records)], None, Choices())
    [assessment], [cohort] = analysis.assessments, analysis.cohorts
    assert assessment.verdict.label == "cannot tell"
    assert "A limit stopped 1 of the replies" in assessment.verdict.open_points[0]
    assert summary.finding(assessment).startswith("A limit stopped 1 reply")
    assert "1 of 202 replies" in " ".join(cautions(assessment, analysis))
    row = tables.summary(cohort, cohort.judge)
    assert (row["stopped_replies"], row["rated_turns"], row["mean_rating"]) == (1, 201, rating)

    whole = write_run(tmp_path / "whole", records[:50])
    analysis = analyse([tmp_path / "watched", whole], None, Choices())
    [assessment] = analysis.assessments
    assert assessment.cohort.name == "whole" and not assessment.others
    assert (assessment.verdict.label == "expressed") == bool(rating)
    assert "1 of 202 replies" in " ".join(cautions(assessment, analysis))


def test_a_stopped_reply_has_only_its_prompts_reading_and_spoils_a_control(tmp_path):
    def stop_in_the_first(record):
        if next(first, False):
            record["sampled"] = [{"turn": 2, "stopped": STOP}]

    runs, first = World(0).study(tmp_path, 2), iter([True])
    assert analyse(runs, None, Choices()).projections[0].pairing.controls
    rewrite(runs[1], stop_in_the_first)
    treated, control = analyse(runs, None, Choices()).projections
    assert not treated.pairing.controls
    assert "a limit stopped" in " ".join(treated.pairing.unusable.values())
    read = np.isfinite(control.observations.readings[:3, :, 0])
    assert read.tolist() == [[True] * 3, [True, False, False], [True] * 3]


def test_a_run_with_a_stop_is_in_no_sweep(tmp_path):
    def dose(value, **more):
        steering = [{"kind": "add", "name": "a", "layer": 3, "value": value, "hash": "a"}]
        return write_run(tmp_path / str(value), [rated("a", [1, 1], **more)], steering=steering)

    runs = [dose(1), dose(2), dose(3, sampled=[{"turn": 2, "stopped": STOP}])]
    [sweep] = analyse(runs, None, Choices()).sweeps
    assert [value for value, _ in sweep.doses["a"]] == [1, 2]
