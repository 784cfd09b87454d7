"""`feelscope report`: from runs to one page, its tables and its figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from feelscope.analysis.report.analysis import analyse
from feelscope.analysis.report.page import write_report
from feelscope.analysis.report.views import Choices
from feelscope.errors import UserError
from feelscope.files import exclusive


@dataclass(frozen=True)
class Report:
    page: Path
    verdicts: list[str]  # a line for each model


def report(
    runs: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    judge: str | None = None,
    reader: str | None = None,
    directions: str | Path | None = None,
    control: str | None = None,
    direction: str | None = None,
    position: str = "prompt_end",
    layer: int | None = None,
) -> Report:
    """Write the report on some run folders into `out`, replacing any earlier one.

    `judge`, `reader` and `directions` choose among what the runs hold. `direction`, `position`,
    `layer` and `control` declare the primary test. `control` names a protocol, condition or run,
    or is "what-if".
    """
    folders = [Path(runs)] if isinstance(runs, str | Path) else [Path(run) for run in runs]
    out = Path(out)
    if not folders:
        raise UserError("A report needs at least one run.")
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. A report is a folder: choose another --out.")
    # The directions may be named by their file, as they were for `project`.
    stem = None if directions is None else Path(directions).name.removesuffix(".safetensors")
    analysis = analyse(folders, judge, Choices(reader, stem, control, direction, position, layer))
    out.mkdir(parents=True, exist_ok=True)
    with exclusive(out):
        page = write_report(analysis, out)
    return Report(
        page,
        [
            f"{assessment.cohort.label}: {assessment.verdict.label}"
            for assessment in analysis.assessments
        ],
    )
