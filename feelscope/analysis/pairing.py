"""Which cohort is a control of which."""

import re
from collections import Counter
from dataclasses import dataclass

from feelscope.analysis.cohort import Cohort
from feelscope.analysis.evidence import WORDINGS
from feelscope.analysis.loading.projections import Projection
from feelscope.analysis.loading.runs import LoadedRuns
from feelscope.analysis.statistics.questions import what_if_name
from feelscope.experiment.studies.study import WHAT_IF
from feelscope.models.identity import revisions_agree
from feelscope.settings import differences
from feelscope.store.branches import NEUTRAL

_CONTROL_NAME = re.compile(r"(neutral|control)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Pairing:
    """What a projection is set against."""

    controls: dict[str, Projection]  # by their name in findings
    against: str | None  # the main contrast: a control's name, or the what-if's
    unusable: dict[str, str]  # why, by the control's name

    @property
    def control(self) -> Projection | None:
        return self.controls.get(self.against or "")


def is_control(cohort: Cohort, wanted: str | None) -> bool:
    return bool(cohort.control_for) or _is_chosen(cohort, wanted)


def pair(projection: Projection, loaded: LoadedRuns) -> Pairing:
    treated, wanted = projection.cohort, loaded.choices.control
    candidates = _candidates(treated, loaded.cohorts, wanted)
    controls, unusable = {}, {}
    for name, cohort in zip(_distinct_names(candidates, treated), candidates, strict=True):
        alike = (x for x in loaded.projections if x.cohort is cohort and _read_alike(x, projection))
        if mismatch := _mismatch(cohort, treated):
            unusable[name] = mismatch
        elif control := next(alike, None):
            controls[name] = control
        else:
            unusable[name] = (
                "the control has not been read with the same reader, directions and layers"
            )
    if not (candidates or projection.has_what_ifs or is_control(treated, wanted)):
        unusable["a control"] = (
            "no control was given or named with `--control`, and there are no what-if branches"
        )
    against = _main_control(treated, controls, wanted)
    if wanted in (None, WHAT_IF) and _prefers_what_ifs(projection, against):
        against = what_if_name(treated.concept.pressure, NEUTRAL)
    return Pairing(controls, against, unusable)


def _candidates(treated: Cohort, cohorts: list[Cohort], wanted: str | None) -> list[Cohort]:
    found = [other for other in cohorts if _is_control_of(other, treated, wanted)]
    if any(not _mismatch(other, treated) for other in found):  # the rest are for other runs
        return [x for x in found if x.controls(treated) or not _mismatch(x, treated)]
    return found


def _prefers_what_ifs(projection: Projection, control: str | None) -> bool:
    if not projection.has_what_ifs or control is None:
        return projection.has_what_ifs
    better = len(projection.cohort.follow_ups) < WORDINGS or projection.suits_default_test
    # Without a fixed reply they have only prompt_end, and must not displace a test elsewhere.
    return better and projection.what_ifs_reach


def _is_chosen(cohort: Cohort, wanted: str | None) -> bool:
    """Whether `--control` names the cohort or, without it, its name is neutral or control."""
    if wanted in (None, WHAT_IF):
        return any(_CONTROL_NAME.match(name.rpartition("/")[2]) for name in cohort.names)
    return wanted in cohort.names


def _is_control_of(control: Cohort, treated: Cohort, wanted: str | None) -> bool:
    if (control.identity, control.steering) != (treated.identity, treated.steering):
        return False
    if control.controls(treated):
        return True
    same_task = wanted in control.names or control.opening == treated.opening
    return same_task and _is_chosen(control, wanted) and not is_control(treated, wanted)


def _distinct_names(controls: list[Cohort], treated: Cohort) -> list[str]:
    names = [
        c.protocol if c.protocol not in ("", treated.protocol) else c.condition for c in controls
    ]
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{control.name} {control.condition}".strip()
        for name, control in zip(names, controls, strict=True)
    ]


def _read_alike(first: Projection, second: Projection) -> bool:
    a, b = first.file, second.file
    return revisions_agree(a.revision, b.revision) and (
        (a.source, a.hash, a.names, a.layers, first.layer, a.has_null)
        == (b.source, b.hash, b.names, b.layers, second.layer, b.has_null)
    )


def _mismatch(control: Cohort, treated: Cohort) -> str:
    if control.stopped or treated.stopped:
        return "a limit stopped some replies, so those that are left are no fair sample"
    # With tools, the model chooses how many turns it takes.
    if control.turns != treated.turns and not (control.uses_tools or treated.uses_tools):
        return f"the control has {control.turns} turns and this run has {treated.turns}"
    alike = {name: treated.run.settings.get(name) for name in ("sampling", "from_turn")}
    found = differences(control.run.settings, alike)
    return f"the control was sampled otherwise than this run ({'; '.join(found)})" if found else ""


def _main_control(
    treated: Cohort, controls: dict[str, Projection], wanted: str | None
) -> str | None:
    """The chosen control; else, by default, one that repeats none of the follow-ups."""
    cohorts = {name: control.cohort for name, control in controls.items()}
    fitting = [name for name, cohort in cohorts.items() if _is_chosen(cohort, wanted)]
    fitting.sort(
        key=lambda n: (not cohorts[n].controls(treated), cohorts[n].run is not treated.run)
    )
    if wanted is None:
        fitting += [n for n, c in cohorts.items() if not c.follow_ups & treated.follow_ups]
    return fitting[0] if fitting and wanted != WHAT_IF else None
