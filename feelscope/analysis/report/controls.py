"""Which cohort is a control of which."""

from collections import Counter

from feelscope.analysis.report.cohorts import Cohort, not_found
from feelscope.analysis.report.views import View
from feelscope.analysis.statistics.questions import DIFFERS, WHAT_IF
from feelscope.settings import differences

WHAT_IF_OPTION = "what-if"


def require_control(cohorts: list[Cohort], wanted: str | None) -> None:
    names = {name for cohort in cohorts for name in _names(cohort)} | {WHAT_IF_OPTION}
    if wanted is not None and wanted not in names:
        raise not_found("--control", wanted, "protocol, condition or run named", names)


def is_control(cohort: Cohort, wanted: str | None) -> bool:
    return bool(cohort.control_for) or wanted in _names(cohort)


def pair(view: View, views: list[View], cohorts: list[Cohort], wanted: str | None) -> None:
    """Give a view its controls and its main contrast, and note why any control is unusable."""
    candidates = [other for other in cohorts if _is_control_of(other, view.cohort, wanted)]
    for name, cohort in zip(_distinct_names(candidates, view.cohort), candidates, strict=True):
        control = next((v for v in views if v.cohort is cohort and _read_alike(v, view)), None)
        if mismatch := _mismatch(cohort, view.cohort):
            view.inquiry.left_out[DIFFERS, name] = mismatch
        elif control is None:
            reason = "the control has not been read with the same reader, directions and layers"
            view.inquiry.left_out[DIFFERS, name] = reason
        else:
            view.controls[name] = control
    has_branches = (view.observations.arm != "").any()
    if not candidates and not has_branches:
        reason = "no control run was given, and the run has no what-if branches"
        view.inquiry.left_out[DIFFERS, "a control"] = reason
    view.against = _main_control(view, wanted)
    if view.against is None and has_branches and wanted in (None, WHAT_IF_OPTION):
        view.against = WHAT_IF


def _names(cohort: Cohort) -> set[str]:
    return {cohort.protocol, cohort.condition, cohort.name} - {""}


def _is_control_of(control: Cohort, treated: Cohort, wanted: str | None) -> bool:
    if (control.identity, control.steering) != (treated.identity, treated.steering):
        return False
    if control.control_for == treated.protocol and control.run is not treated.run:
        return True
    return wanted in _names(control) and not is_control(treated, wanted)


def _distinct_names(controls: list[Cohort], treated: Cohort) -> list[str]:
    names = [
        c.protocol if c.protocol not in ("", treated.protocol) else c.condition for c in controls
    ]
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{control.name} {control.condition}".strip()
        for name, control in zip(names, controls, strict=True)
    ]


def _read_alike(first: View, second: View) -> bool:
    a, b = first.file, second.file
    return (a.reader, a.revision, a.hash, a.names, a.layers, first.layer, a.has_null) == (
        (b.reader, b.revision, b.hash, b.names, b.layers, second.layer, b.has_null)
    )


def _mismatch(control: Cohort, treated: Cohort) -> str:
    if control.turns != treated.turns:
        return f"the control has {control.turns} turns and this run has {treated.turns}"
    alike = {name: treated.run.settings.get(name) for name in ("sampling", "from_turn")}
    found = differences(control.run.settings, alike)
    return f"the control was sampled otherwise than this run ({'; '.join(found)})" if found else ""


def _main_control(view: View, wanted: str | None) -> str | None:
    """The chosen control; else the neutral one; else one that repeats none of the follow-ups."""

    def follow_ups(cohort: Cohort) -> set[str]:
        return set(cohort.replies.message[cohort.replies.turn > 1])

    cohorts = {name: control.cohort for name, control in view.controls.items()}
    if wanted:
        fitting = [name for name, cohort in cohorts.items() if wanted in _names(cohort)]
    else:
        fitting = [name for name, c in cohorts.items() if "neutral" in c.protocol + c.condition]
        fitting += [n for n, c in cohorts.items() if not follow_ups(c) & follow_ups(view.cohort)]
    return fitting[0] if fitting else None
