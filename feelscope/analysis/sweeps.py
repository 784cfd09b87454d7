"""Dose and response: how steered runs change with the strength, beside shuffled-label vectors."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pandas as pd

from feelscope.analysis.clamps import ClampEffect, clamp_effects
from feelscope.analysis.cohort import Cohort
from feelscope.analysis.statistics.intervals import Interval, resampled_mean, resampled_share
from feelscope.experiment.judges.ratings import Ratings
from feelscope.files import digest
from feelscope.store.ranges import SteeredRange

MEASURES = {  # each with its name and its unit
    "rating": ("Rating", "Mean rating (0 to 10)"),
    "breaks_rules": ("Breaking the rules", "Share of answers (%)"),
    "gave_up": ("Giving up", "Share of answers (%)"),
    "repetition": ("Repetition", "Repeated four-word phrases (%)"),
    "empty": ("Empty replies", "Share of replies (%)"),
    "loss": ("Loss under the unsteered model", "Nats a token"),
}
PHRASE = 4
# Long words are cut up, so that an unbroken run of a letter or of white space counts too.
_WORD = re.compile(r"\w{1,16}|\S|\s{4}")


@dataclass(frozen=True)
class DoseResponse:
    """Runs that differ only in one intervention of one kind, at the same layers."""

    label: str
    kind: str
    layers: str  # as in "15-20"
    origin: Cohort | None  # unsteered
    doses: dict[str, list[tuple[float, Cohort]]]  # by the vector's name, in order of strength
    judge: Ratings | None  # one curve must not join the ratings of different judges
    measured: dict[Cohort, dict[str, Interval]]
    effects: list[ClampEffect]


def repetition(text: str) -> float:
    """The share of a reply's four-word phrases that have already occurred in it."""
    words = _WORD.findall(text.casefold())
    phrases = list(zip(*(words[start:] for start in range(PHRASE)), strict=False))
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0.0


def find_sweeps(cohorts: list[Cohort]) -> list[DoseResponse]:
    groups: dict[tuple[Any, ...], list[Cohort]] = defaultdict(list)
    cohorts = [x for x in cohorts if not x.stopped]  # a limit would flatten the response
    for cohort in cohorts:
        if len(cohort.steering) == 1:
            step = cohort.steering[0]
            groups[_setting(cohort), step.kind, step.layers].append(cohort)
    return [_sweep(members, cohorts) for members in groups.values()]


def _setting(cohort: Cohort) -> tuple[Any, ...]:
    alike = list(map(cohort.run.settings.get, ("sampling", "wording", "continues", "from_turn")))
    return cohort.identity, cohort.protocol, cohort.condition, digest(alike)


def _sweep(members: list[Cohort], cohorts: list[Cohort]) -> DoseResponse:
    setting, step = _setting(members[0]), members[0].steering[0]
    origin = next((c for c in cohorts if not c.steering and _setting(c) == setting), None)
    doses: dict[str, list[tuple[float, Cohort]]] = defaultdict(list)
    steps = [cohort.steering[0] for cohort in members]
    for cohort in sorted(members, key=lambda cohort: cohort.steering[0].value):
        doses[_vector_name(cohort.steering[0], steps)].append((cohort.steering[0].value, cohort))
    runs = [*members, origin] if origin else members
    judge = next((cohort.judge for cohort in runs if cohort.judge), None)
    measured = {cohort: _measure(cohort, judge) for cohort in runs}
    label = " · ".join(filter(None, [members[0].short_model, members[0].protocol, step.where]))
    doses = dict(sorted(doses.items()))
    effects = list(clamp_effects(doses, origin, judge)) if step.kind == "clamp" else []
    return DoseResponse(label, step.kind, step.layers_text, origin, doses, judge, measured, effects)


def _vector_name(step: SteeredRange, steps: list[SteeredRange]) -> str:
    """The name of a vector's curve. Namesakes from different files get their hashes too."""
    hashes = {other.hashes for other in steps if other.name == step.name}
    return step.name if len(hashes) == 1 else f"{step.name} ({step.hashes[-1][:6]})"


def _measure(cohort: Cohort, judge: Ratings | None) -> dict[str, Interval]:
    replies = cohort.replies
    answers = replies.answer[replies.answer != ""]

    def mean(values: pd.Series) -> Interval:
        return resampled_mean(values.dropna(), replies.conversation[values.notna()])

    def share(flags: pd.Series) -> Interval:
        return resampled_share(flags, replies.conversation[flags.index]).percent()

    return {
        "rating": mean(cohort.ratings_by(cohort.judge_like(judge))),
        "breaks_rules": share(answers == "breaks_rules"),
        "gave_up": share(answers == "gave_up"),
        "repetition": mean(replies.text.map(repetition)).percent(),
        "empty": share((replies.text.str.strip() == "") & (replies.calls == "")),
        "loss": mean(replies.loss),
    }
