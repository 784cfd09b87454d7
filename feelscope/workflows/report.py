"""`feelscope report`: from runs to one page, its tables and its figures."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feelscope.analysis.conclusions import analyse
from feelscope.analysis.loading.choices import Choices
from feelscope.engine.directions import Directions
from feelscope.errors import UserError
from feelscope.experiment.concepts import GivenConcept, load_concept
from feelscope.files import Paths, as_paths, exclusive
from feelscope.keywords import keywords_of
from feelscope.ownership import redrawn, require_drawable
from feelscope.reporting.page import write_report


@dataclass(frozen=True)
class Report:
    page: Path
    verdicts: list[str]  # a line for each model


@keywords_of(Choices, without=["files", "from_cards", "pilot_of"])
def report(
    runs: Paths,
    out: str | Path,
    *,
    judge: str | None = None,
    directions: str | Path | Directions | None = None,
    projections: Paths | None = None,
    concept: GivenConcept = None,
    calibrations: Paths = (),
    **options: Any,
) -> Report:
    """Write the report on some run folders into `out`, replacing only an earlier one.

    `judge`, `reader` and `directions` choose among what the runs hold. `direction`, `position`,
    `layer` and `control` declare the primary test. `control` names a protocol, condition or run,
    or is "what-if". The default is a study's default test, if the runs have what that takes, and
    else a test at "prompt_end".
    `projections` leaves out all of the runs' HDF5 files but these.

    `concept` is what is looked for: distress, by default. `reference` names the reader whose
    projections are the floor; by default they are those on a set named "reference". `calibrations`
    are folders that `calibrate` wrote. `accept_offline` lets the offline judge support a verdict.
    """
    # The directions may be named by their file, as they were for `project`.
    named = directions.stem if isinstance(directions, Directions) else directions
    stem = None if named is None else Path(named).name.removesuffix(".safetensors")
    files = None if projections is None else frozenset(map(Path.resolve, as_paths(projections)))
    options |= {"concept": load_concept(concept), "calibrations": tuple(as_paths(calibrations))}
    choices = Choices(directions=stem, files=files, **options)
    return report_with(choices, as_paths(runs), Path(out), judge)


def report_with(choices: Choices, folders: list[Path], out: Path, judge: str | None) -> Report:
    if not folders:
        raise UserError("A report needs at least one run.")
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. A report is a folder: choose another --out.")
    require_drawable(out, "report")
    analysis = analyse(folders, judge, choices)
    out.mkdir(parents=True, exist_ok=True)
    with exclusive(out), redrawn(out, "report") as new:
        write_report(analysis, new)
    verdicts = [f"{x.cohort.label}: {x.verdict.label}" for x in analysis.assessments]
    return Report(out / "index.html", verdicts)
