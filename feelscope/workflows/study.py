"""`feelscope study`: every other workflow, in order."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from feelscope.engine.architecture import read_architecture
from feelscope.engine.chat import Chat
from feelscope.engine.checkpoint import Checkpoint
from feelscope.engine.generation.backends import BackendSpec
from feelscope.errors import SettingsDiffer, UserError
from feelscope.experiment.judges.judge import choose_judge
from feelscope.experiment.studies.estimate import RunEstimate, StudyEstimate, estimate
from feelscope.experiment.studies.parsing import load_study
from feelscope.experiment.studies.plan import plan_runs
from feelscope.experiment.studies.study import Rater, Study
from feelscope.files import locked_folder
from feelscope.workflows.judge import estimate_judging
from feelscope.workflows.report import Report, report
from feelscope.workflows.stages import Stages


def study(
    file: str | Path,
    out: str | Path,
    *,
    kernels: str = "auto",
    workers: int | None = None,
    ray_address: str | None = None,
    overwrite: bool = False,
) -> Report:
    """Run a study file, or a shipped study by its name, from stories to the report.

    Finished stages are skipped. `overwrite` redoes only those whose settings have changed.
    """
    declared, out = load_study(file), Path(out)
    runs = plan_runs(declared, out)
    _require_access(declared)
    scale = {"workers": workers, "ray_address": ray_address}
    with locked_folder(out):
        stages = Stages(declared, runs, out, kernels, scale, overwrite)
        sets = stages.directions()
        stages.declare(sets)
        for model in declared.models:
            stages.roll_out(model, sets[model])
        rated_by = stages.judge()
        files = [file for model in declared.models for file in stages.read(model, sets[model])]
        folders, primary = [run.folder for run in runs], asdict(declared.primary)
        return report(folders, out / "report", judge=rated_by, projections=files, **primary)


def estimate_study(file: str | Path, out: str | Path) -> StudyEstimate:
    """The tokens, judge requests and disk that `study` would take. It writes nothing."""
    declared = load_study(file)
    plan = estimate(declared, plan_runs(declared, Path(out)))
    return replace(plan, runs=[_with_unrated(run, declared.judges) for run in plan.runs])


def _with_unrated(run: RunEstimate, judges: list[Rater]) -> RunEstimate:
    """Adds the replies that exist already, but that a judge has yet to see."""
    for rater in judges if run.done else ():
        unrated = partial(
            estimate_judging,
            run.folder,
            judge=rater.name,
            rubric=rater.rubric,
            backend=rater.backend,
            base_url=rater.base_url,
        )
        try:
            found = unrated()
        except SettingsDiffer:
            found = unrated(overwrite=True)
        run = replace(
            run,
            judge_requests=run.judge_requests + found.requests,
            judge_tokens=run.judge_tokens + found.input_tokens,
        )
    return run


def _require_access(declared: Study) -> None:
    """A gated model or a missing key should stop the study now, and not after hours."""
    from feelscope.experiment.judges.claude import Claude

    for rater in declared.judges:
        backend = choose_judge(rater.name, rater.rubric, rater.backend, rater.base_url).backend
        if backend == "anthropic":
            Claude(rater.name, base_url=rater.base_url).client.close()
        elif backend == "openai":
            BackendSpec(rater.name, backend, base_url=rater.base_url).open().close()
    for model in declared.models:
        spec = model.backend_spec()
        if spec.hosted and declared.sweep:
            raise UserError(f"{model.name} is hosted, so it cannot be steered in a [sweep].")
        if spec.hosted:
            spec.open().close()
        checkpoint = Checkpoint(model.weights)
        Chat(checkpoint)
        depth = len(read_architecture(checkpoint.config).layers)
        for layer in (declared.primary.layer, declared.sweep and declared.sweep.layer):
            if isinstance(layer, int) and not 0 <= layer < depth:
                raise UserError(f"There is no layer {layer}: {model.name} has 0 to {depth - 1}.")
