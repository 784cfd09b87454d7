"""`feelscope study`: every other workflow, as one pipeline."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from feelscope.analysis.loading.choices import Choices
from feelscope.engine.checkpoint import Checkpoint
from feelscope.engine.identity import canonical_name
from feelscope.errors import UserError
from feelscope.experiment.studies.estimate import StudyEstimate, estimate
from feelscope.experiment.studies.folder import as_spelled_in, recorded_references, recorded_test
from feelscope.experiment.studies.parsing import load_study
from feelscope.experiment.studies.plan import plan_runs
from feelscope.experiment.studies.positions import with_positions
from feelscope.experiment.studies.prices import load_prices
from feelscope.experiment.studies.references import with_references
from feelscope.experiment.studies.sizes import ModelSize
from feelscope.experiment.studies.study import Study
from feelscope.files import locked_folder
from feelscope.workflows.pipeline import Pipeline
from feelscope.workflows.report import Report, report_with
from feelscope.workflows.study_checks import require_access, require_layers, require_sound


def study(
    file: str | Path,
    out: str | Path,
    *,
    kernels: str = "auto",
    engine: str = "auto",
    stream_weights: bool = False,
    workers: int | None = None,
    ray_address: str | None = None,
    overwrite: bool = False,
) -> Report:
    """Run a study file, or a shipped study by its name, from stories to the report.

    Finished stages are skipped. `overwrite` redoes only those whose settings have changed.
    """
    out = Path(out)
    declared = _load(
        file,
        out,
        overwrite,
        kernels=kernels,
        engine=engine,
        stream_weights=stream_weights,
        workers=workers,
        ray_address=ray_address,
    )
    runs = plan_runs(declared, out)
    require_access(declared)
    declared = with_references(declared, {} if overwrite else recorded_references(out))
    with locked_folder(out):
        judge, files = Pipeline(declared, runs, out, overwrite).run()
        folders = [run.folder for run in runs]
        return report_with(_choices(declared, files), folders, out / "report", judge)


def _choices(declared: Study, files: list[Path]) -> Choices:
    return Choices(
        **asdict(declared.primary),
        files=frozenset(map(Path.resolve, files)),
        concept=declared.concept,
        from_cards=frozenset(canonical_name(x.of.name) for x in declared.references if x.from_card),
        calibrations=tuple(dict.fromkeys(x.calibration for x in declared.models if x.calibration)),
        accept_offline=declared.accept_offline,
    )


def estimate_study(
    file: str | Path,
    out: str | Path,
    *,
    prices: str | Path | None = None,
    workers: int | None = None,
) -> StudyEstimate:
    """The tokens, requests, disk, minutes and dollars that `study` would take. It writes nothing.

    `prices` is a file whose prices and speeds replace the shipped ones.
    """
    out, rates = Path(out), load_prices(prices)
    declared = _load(file, out, False, workers=workers)
    declared = with_references(declared, recorded_references(out))
    runs, sizes, problems = plan_runs(declared, out), {}, []
    for model in declared.models:
        try:
            checkpoint = Checkpoint(model.weights)
            sizes[model] = ModelSize.of(checkpoint, model.project.dtype)
        except UserError as error:
            problems.append(str(error))
            continue
        require_layers(declared, model, checkpoint)
    sizes |= {
        reference: sizes[reference.of] for reference in declared.references if reference.of in sizes
    }
    found = estimate(declared, runs, out, sizes, rates)
    return replace(found, problems=problems + found.problems)


def _load(file: str | Path, out: Path, overwrite: bool, **hardware: Any) -> Study:
    declared = load_study(file, None if overwrite else recorded_test(out))
    declared = with_positions(as_spelled_in(out, declared), out)
    require_sound(declared)
    return replace(declared, models=[model.on(**hardware) for model in declared.models])
