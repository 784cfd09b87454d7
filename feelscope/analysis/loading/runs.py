"""Everything that an analysis needs from the disk, read at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from feelscope.analysis.calibration import Tally
from feelscope.analysis.cohort import Cohort
from feelscope.analysis.loading.calibrations import SHIPPED, read_tallies
from feelscope.analysis.loading.choices import Choices
from feelscope.analysis.loading.cohorts import load_cohorts, not_found
from feelscope.analysis.loading.projections import Projection, load_projections
from feelscope.experiment.studies.study import WHAT_IF


@dataclass(frozen=True)
class LoadedRuns:
    choices: Choices
    cohorts: list[Cohort]
    projections: list[Projection]
    calibrations: list[Tally]  # the user's, and then the shipped ones


def load_runs(folders: Sequence[Path], judge: str | None, choices: Choices) -> LoadedRuns:
    calibrations = read_tallies([*choices.calibrations, SHIPPED])
    cohorts = load_cohorts(folders, judge, choices.concept)
    choices = replace(choices, control=_control_name(cohorts, choices.control))
    return LoadedRuns(choices, cohorts, load_projections(cohorts, choices), calibrations)


def _control_name(cohorts: list[Cohort], wanted: str | None) -> str | None:
    """What `--control` names. A run may also be given by its path."""
    names = {name for cohort in cohorts for name in cohort.names} | {WHAT_IF}
    if wanted is None or wanted in names:
        return wanted
    for cohort in cohorts:
        if cohort.run.folder.resolve() == Path(wanted).resolve():
            return cohort.name
    raise not_found("--control", wanted, "protocol, condition or run named", names)
