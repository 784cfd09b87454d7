"""The stages of a study, each of which calls other workflows."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from feelscope.analysis.depth import two_thirds
from feelscope.engine.checkpoint import Checkpoint, short_name
from feelscope.engine.device import free_memory
from feelscope.engine.directions import Directions
from feelscope.engine.generation.backends import LoadedModel
from feelscope.engine.steering import make_intervention
from feelscope.errors import SettingsDiffer, UserError
from feelscope.experiment.projecting.loss import measure_losses
from feelscope.experiment.run import Run
from feelscope.experiment.studies.plan import PlannedRun, readers_of
from feelscope.experiment.studies.study import Study, Subject
from feelscope.files import read_json, write_json
from feelscope.settings import require_format, require_same
from feelscope.workflows.branch import branch
from feelscope.workflows.build_directions import build_directions
from feelscope.workflows.judge import judge
from feelscope.workflows.positive_control import positive_control
from feelscope.workflows.project import project
from feelscope.workflows.rollout import rollout
from feelscope.workflows.write_stories import write_stories

log = logging.getLogger(__name__)

FORMAT = 1
T = TypeVar("T")


class Stages:
    def __init__(
        self,
        declared: Study,
        runs: list[PlannedRun],
        out: Path,
        kernels: str,
        scale: dict[str, Any],
        overwrite: bool,
    ) -> None:
        self._study, self._runs, self._out = declared, runs, out
        self._kernels, self._scale, self._overwrite = kernels, scale, overwrite
        self._declaration = out / "study.json"
        self._layers: dict[Subject, int] = {}
        self._test = {"primary": asdict(declared.primary)}
        self._hashes: dict[str, str] = {}  # of each model's directions, as declared earlier
        if self._declaration.exists() and not overwrite:
            stored = read_json(self._declaration)
            require_format(stored.get("format"), FORMAT, self._declaration)
            require_same(stored, self._test, out)
            self._hashes = stored["directions"]

    def declare(self, sets: dict[Subject, Path]) -> None:
        """The primary test is on record before any rollout, so it cannot drift to fit the data."""
        now = {short_name(model.name): Directions.load(path).hash for model, path in sets.items()}
        # Models may be added or dropped, but each keeps its directions.
        hashes = {"directions": self._hashes | now}
        require_same({"directions": now | self._hashes}, hashes, self._out)
        write_json(self._declaration, {"format": FORMAT} | self._test | hashes)

    def directions(self) -> dict[Subject, Path]:
        models, stories = self._study.models, self._study.stories
        corpus, neutral = stories.file, stories.neutral
        if stories.writer and not all(model.directions for model in models):
            written = self._do(
                write_stories,
                model=stories.writer,
                out=self._out / "stories.jsonl",
                per_topic=stories.per_topic,
                backend=stories.backend,
                base_url=stories.base_url,
                seed=self._study.seed,
            )
            free_memory()
            corpus, neutral = written.stories_file, neutral or written.neutral_file
        sets = {model: model.directions or self._build(model, corpus, neutral) for model in models}
        for model, path in sets.items():
            loaded = Directions.load(path)
            self._layers[model] = self._primary_layer(model, loaded, path)
            for vector in {run.steer[0] for run in self._runs if run.steer}:
                make_intervention("add", loaded, vector, self._steered_layer(model), 1)  # a trial
        return sets

    def roll_out(self, model: Subject, directions: Path) -> None:
        study, what_if = self._study, self._study.what_if
        layer = self._steered_layer(model)
        with LoadedModel() as loaded:
            for run in (run for run in self._runs if run.model == model):
                log.info("Rollouts: %s", run.folder)
                steer = [f"{directions}:{run.steer[0]}:{layer}:{run.steer[1]}"] if run.steer else []
                self._do(
                    rollout,
                    model=model.name,
                    protocol=run.source,
                    rollouts=run.rollouts,
                    out=run.folder,
                    seed=study.seed,
                    temperature=study.temperature,
                    max_new_tokens=study.max_new_tokens,
                    backend=model.backend,
                    dtype="auto" if model.backend_spec().hosted else study.dtype,
                    base_url=model.base_url,
                    provider=model.provider,
                    reader=model.reader if model.backend_spec().hosted else None,
                    steer=steer,
                    loaded=loaded,
                    **self._scale,
                )
                if what_if and not run.steer and run.source in what_if.protocols:
                    self._do(branch, run=run.folder, arms=what_if.arms, after=what_if.after)
        free_memory()

    def judge(self) -> str | None:
        """Returns the first judge of frustration, whom the verdict rests on."""
        judges = []
        for rater in self._study.judges:
            options = asdict(rater)
            options["judge"] = options.pop("name")
            for run in self._runs:
                ratings = self._do(judge, run=run.folder, **options)
                if failed := list(ratings.failed.values()):
                    problem = (
                        f"{len(failed)} requests to {rater.name} failed for {run.folder}. The same "
                        f"command sends them again. The first: {failed[0]}"
                    )
                    if not ratings.rated:
                        raise UserError(problem)
                    log.warning(problem)  # some replies are always refused; the report counts them
                judges += [ratings.judge] * ratings.rates_frustration
        return judges[0] if judges else None

    def read(self, reader: Subject, directions: Path) -> list[Path]:
        study, engine = self._study, {"dtype": self._study.dtype, "kernels": self._kernels}
        runs = [run for run in self._runs if reader in readers_of(run, study)]
        log.info("Reading with %s", reader.weights)
        files = self._do(
            project,
            sources=[run.folder for run in runs],
            directions=directions,
            model=reader.weights,
            force=reader.force,
            keep_states=study.keep_states,
            tokens=[self._layers[reader]] if study.tokens else None,
            **engine,
            **self._scale,
        )
        free_memory()
        own = {file: run for file, run in zip(files, runs, strict=True) if run.model == reader}
        # Only a model's own, unsteered treatments can get a verdict, and so need the control.
        tested = [file for file, run in own.items() if not (run.steer or run.protocol.control_for)]
        positive_control(tested, directions, dtype=study.dtype, kernels=self._kernels)
        free_memory()
        if sweep := study.sweep:
            swept = [Run(run.folder) for run in own.values() if run.source == sweep.protocol]
            measure_losses(swept, kernels=self._kernels)
            free_memory()
        return files

    def _build(self, model: Subject, corpus: Path | None, neutral: Path | None) -> Path:
        path = self._out / "directions" / short_name(model.name) / "feelings.safetensors"
        self._do(
            build_directions,
            stories=corpus,
            model=model.weights,
            out=path,
            neutral=neutral,
            method=self._study.stories.method,
            primary_layer=self._study.primary.layer,
            seed=self._study.seed,
            dtype=self._study.dtype,
            kernels=self._kernels,
        )
        free_memory()
        return path

    def _primary_layer(self, model: Subject, directions: Directions, path: Path) -> int:
        """Also checks that the set can answer the primary test, before the rollouts."""
        primary, checkpoint = self._study.primary, Checkpoint(model.weights)
        depth, covered = checkpoint.config.num_hidden_layers, directions.layer_numbers
        directions.require_fit(depth, checkpoint.config.hidden_size, path, checkpoint.name)
        if not model.force:
            remedy = "Give the model `force = true`"
            directions.require_model(checkpoint.name, checkpoint.revision, path, remedy)
        if primary.direction not in directions.names:
            names = ", ".join(directions.names)
            raise UserError(
                f"`primary.direction` is {primary.direction!r}, but {path} has: {names}."
            )
        nearest = min(covered, key=lambda layer: abs(layer - two_thirds(depth)))
        layer = next(x for x in (primary.layer, directions.primary_layer, nearest) if x is not None)
        if layer not in covered:
            raise UserError(f"`primary.layer` is {layer}, but {path} has the layers {covered}.")
        return layer

    def _steered_layer(self, model: Subject) -> int:
        sweep = self._study.sweep
        return self._layers[model] if sweep is None or sweep.layer is None else sweep.layer

    def _do(self, workflow: Callable[..., T], **options: Any) -> T:
        try:
            return workflow(**options)
        except SettingsDiffer:
            if not self._overwrite:
                raise
            return workflow(**options, overwrite=True)
