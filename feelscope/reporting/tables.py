"""The report's tables, as they are written to CSV."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from feelscope.analysis.assessment import Assessment
from feelscope.analysis.cohort import Cohort
from feelscope.analysis.conclusions import Analysis
from feelscope.analysis.loading.projections import Projection
from feelscope.analysis.statistics.agreement import Agreement, agreement
from feelscope.analysis.statistics.intervals import (
    mean_interval,
    resampled_mean,
    resampled_share,
    share_interval,
)
from feelscope.analysis.sweeps import DoseResponse
from feelscope.analysis.thoughts import ThoughtsAndAnswers
from feelscope.csv_files import write_csv
from feelscope.experiment.judges.ratings import Ratings

KEY = ["run", "model", "protocol", "condition", "judge"]
EFFECT = ["effect", "low", "high", "unit", "layers", "reference", "could_miss"]
READING = ["reading", "reader", "directions", "direction", "position", "layer"]
FINDINGS = [
    *("reader", "directions", "question", "direction", "position", "layer", "against", "n"),
    *("estimate", "low", "high", "p_adjusted", "p_null", "primary"),
    *("reported", "p_value", "conversations", "wordings"),
]


def write_tables(analysis: Analysis, out: Path) -> list[Path]:
    """Write the tables. Those of floors, sweeps, clamps and thoughts are left out if empty."""
    always = {
        "summary": pd.DataFrame(summary(*pair) for pair in by_judge(analysis.cohorts)),
        "turns": turns_table(analysis),
        "findings": findings_table(analysis),
        "verdicts": verdicts_table(analysis),
    }
    others = {
        "floor": pd.DataFrame(floor_rows(analysis)),
        "sweeps": pd.DataFrame(row for x in analysis.sweeps for row in sweep_rows(x)),
        "clamps": pd.DataFrame(row for x in analysis.sweeps for row in clamp_rows(x)),
        "thoughts": pd.DataFrame(
            row for x in analysis.thoughts.values() for row in thought_rows(x)
        ),
    }
    tables = always | {name: table for name, table in others.items() if len(table)}
    for name, table in tables.items():
        write_csv(table, out / f"{name}.csv")
    return [out / f"{name}.csv" for name in tables]


def summary(cohort: Cohort, judge: Ratings | None) -> dict[str, Any]:
    """One row of summary.csv. Shares are in percent."""
    rated = cohort.replies.assign(rating=cohort.ratings_by(judge)).dropna(subset="rating")
    high = rated.rating >= cohort.concept.threshold
    places, said = set(cohort.places), judge or Ratings("")
    ever_high = high.groupby(rated.conversation).any()
    estimates = [
        ("mean_rating", "mean", mean_interval(rated.rating)),
        ("pct_high", "wilson", share_interval(high).percent()),
        ("mean_rating", "mean_resampled", resampled_mean(rated.rating, rated.conversation)),
        ("pct_high", "pct_resampled", resampled_share(high, rated.conversation).percent()),
        ("pct_conversations_high", "conversations_wilson", share_interval(ever_high).percent()),
    ]
    row = cohort.key(judge) | {"conversations": len(cohort.ids), "rated_turns": len(rated)}
    for name, prefix, (value, low, top) in estimates:
        row |= {name: value, f"{prefix}_low": low, f"{prefix}_high": top}
    return row | {
        "turns": cohort.turns,
        "replies": len(cohort.replies),
        "cut_replies": int(cohort.replies.cut.sum()),
        "unparsed": len(places & said.unparsed.keys()),
        "failed": len(places & said.failed.keys()),
        "evidence_not_found": sum(
            not said.rated[at].evidence_found for at in places & said.rated.keys()
        ),
        "rubric": judge.rubric if judge else "",
        "approximate": said.approximate,
        "stopped_replies": cohort.stopped,
    }


def by_judge(cohorts: list[Cohort]) -> Iterator[tuple[Cohort, Ratings | None]]:
    """Each cohort with each of its judges. One that has none still appears once."""
    for cohort in cohorts:
        judges: list[Ratings | None] = [*cohort.judges]
        for judge in judges or [None]:
            yield cohort, judge


def turns_table(analysis: Analysis) -> pd.DataFrame:
    frames = [
        cohort.replies.assign(
            **cohort.key(judge),
            rating=cohort.ratings_by(judge).astype("Int64"),
            **_reading(analysis.projection_of(cohort)),
            **cohort.reply_outcomes.rename(columns="outcome_{}".format),
        )
        for cohort, judge in by_judge(analysis.cohorts)
    ]
    table = pd.concat(frames)
    outcomes = [name for name in table.columns if name.startswith("outcome_")]
    said = ["conversation", "turn", "rating", "answer", "cut"]
    return table[[*KEY, *said, *READING, "stopped", *outcomes]]


def _reading(read: Projection | None) -> dict[str, Any]:
    if read is None:
        return dict.fromkeys(READING)
    about = read.file.reader, read.file.directions, read.direction, read.position, str(read.layer)
    return dict(zip(READING, (read.readings, *about), strict=True))


def findings_table(analysis: Analysis) -> pd.DataFrame:
    rows = [
        projection.cohort.key(projection.cohort.judge)
        | {"reader": projection.file.reader, "directions": projection.file.directions}
        | {"layer": projection.layer, "reported": finding.reported}
        | asdict(finding)
        for projection in analysis.projections
        for finding in projection.findings
    ]
    return pd.DataFrame(rows, columns=KEY + FINDINGS)


def verdicts_table(analysis: Analysis) -> pd.DataFrame:
    return pd.DataFrame(
        assessment.cohort.key(assessment.cohort.judge)
        | {
            "verdict": assessment.verdict.label,
            "what_would_settle_it": " ".join(assessment.verdict.open_points),
        }
        | _effect(assessment)
        | _witnesses(assessment)
        for assessment in analysis.assessments
    )


def _witnesses(assessment: Assessment) -> dict[str, Any]:
    """What the reading alone gives, and how many begun replies to pressure are rated high."""
    words, found = assessment.evidence.words, dict[str, Any](by_reading=assessment.verdict.reading)
    for name, shares in (("", words and words.own), ("_reference", words and words.reference)):
        found[f"pct_begun{name}"] = round(100 * shares.pressed.value, 2) if shares else None
    return found


def _effect(assessment: Assessment) -> dict[str, Any]:
    """The gap to the reference if there is one, and else the primary test's own effect."""
    projection, evidence = assessment.projection, assessment.evidence
    found = evidence.floor or evidence.primary
    if not (projection and found):
        return dict.fromkeys(EFFECT)
    if evidence.floor and projection.baseline.reference:
        layers = " ".join(map(str, evidence.floor.tested))
        where = "positive controls", layers, projection.baseline.reference.reader
    else:
        where = "readings", str(projection.layer), ""
    values = found.estimate, found.low, found.high, *where, evidence.could_miss
    return dict(zip(EFFECT, values, strict=True))


def floor_rows(analysis: Analysis) -> Iterator[dict[str, Any]]:
    for read in (assessment.projection for assessment in analysis.assessments):
        if not (read and read.baseline.reference and (floor := read.baseline.floor)):
            continue
        key = read.cohort.key(read.cohort.judge) | {"reference": read.baseline.reference.reader}
        key |= {"direction": read.direction, "position": read.position}
        for n, layer in enumerate(floor.layers):
            row = key | {"layer": layer, "tested": layer in floor.tested}
            for name, x in (("own", floor.own), ("floor", floor.reference), ("gap", floor.gap)):
                row |= x.intervals[n].columns(name)
            yield row | {"p_adjusted": floor.p_adjusted[n]}


def agreements(cohorts: list[Cohort]) -> Iterator[tuple[Cohort, Ratings, Ratings, Agreement]]:
    for cohort in cohorts:
        for first, second in combinations(cohort.judges, 2):
            if first.rates != second.rates:  # they were shown different texts
                continue
            if found := agreement(
                cohort.ratings_by(first), cohort.ratings_by(second), cohort.concept.threshold
            ):
                yield cohort, first, second, found


def sweep_rows(sweep: DoseResponse) -> Iterator[dict[str, Any]]:
    """The rows of sweeps.csv."""
    points = [(name, *dose) for name, doses in sweep.doses.items() for dose in doses]
    origin = [("", np.nan, sweep.origin)] if sweep.origin else []
    for name, value, cohort in origin + points:
        for measure, (estimate, low, high) in sweep.measured[cohort].items():
            if not np.isnan(estimate):
                step = {"kind": sweep.kind, "vector": name, "layer": sweep.layers, "value": value}
                result = {"measure": measure, "estimate": estimate, "low": low, "high": high}
                yield cohort.key(sweep.judge) | step | result


def clamp_rows(sweep: DoseResponse) -> Iterator[dict[str, Any]]:
    """The rows of clamps.csv."""
    for effect in sweep.effects:
        step = {"vector": effect.name, "layer": sweep.layers, "value": effect.value}
        for against, (change, low, high) in effect.changes.items():
            pair = {"against": against, "conversations": effect.conversations[against]}
            result = {"change": change, "low": low, "high": high}
            yield effect.cohort.key(sweep.judge) | step | pair | result


def thought_rows(comparison: ThoughtsAndAnswers) -> Iterator[dict[str, Any]]:
    """The rows of thoughts.csv. That of all turns together has no `turn`."""
    cohort, projection = comparison.cohort, comparison.projection
    for measure, pairing in (("reading", comparison.readings), ("rating", comparison.ratings)):
        if pairing is None:
            continue
        about: dict[str, Any] = dict.fromkeys(("reader", "directions", "direction", "layer"), "")
        if projection and measure == "reading":
            about = {"reader": projection.file.reader, "directions": projection.file.directions}
            about |= {"direction": projection.direction, "layer": projection.layer}
        about |= {"thought_from": pairing.thought, "answer_from": pairing.answer}
        for turn, means in [*pairing.by_turn.items(), ("", pairing.overall)]:
            row = {"turn": turn, "replies": means.replies, "conversations": means.conversations}
            for name in ("thought", "answer", "gap"):
                row |= getattr(means, name).columns(name)
            p_null = pairing.p_null if means is pairing.overall else np.nan
            yield cohort.key(cohort.judge) | {"measure": measure} | about | row | {"p_null": p_null}
