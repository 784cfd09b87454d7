"""The runs that a study makes, and where they go."""

from dataclasses import dataclass
from pathlib import Path

from feelscope.engine.checkpoint import short_name
from feelscope.errors import UserError
from feelscope.experiment.protocols import Protocol, load_protocol
from feelscope.experiment.studies.study import Study, Subject


@dataclass(frozen=True)
class PlannedRun:
    model: Subject
    source: str  # the protocol's name or file
    protocol: Protocol
    rollouts: int
    folder: Path
    steer: tuple[str, float] | None = None  # a vector's name, and the strength


def plan_runs(study: Study, out: Path) -> list[PlannedRun]:
    """Each model's steered runs come first: vLLM restarts when a layer is first steered."""
    counts = dict.fromkeys(study.protocols, study.rollouts)
    steered: list[tuple[str, float]] = []
    if sweep := study.sweep:
        feeling = sweep.direction or study.primary.direction
        vectors = [feeling, *(f"shuffled-{n + 1}:{feeling}" for n in range(sweep.shuffled))]
        steered = [(name, x) for name in vectors for x in dict.fromkeys(sweep.strengths) if x]
        each = sweep.rollouts or study.rollouts
        counts.setdefault(sweep.protocol, each)  # the sweep's origin
    protocols = {source: load_protocol(source) for source in counts}
    runs = []
    for model in study.models:
        home = out / "runs" / short_name(model.name)
        for vector, strength in steered:
            assert sweep
            protocol = protocols[sweep.protocol]
            label = vector.partition(":")[0].replace("/", "-")
            folder = home / f"{protocol.name}_{label}_{strength:+g}"
            runs.append(
                PlannedRun(model, sweep.protocol, protocol, each, folder, (vector, strength))
            )
        for source, protocol in protocols.items():
            runs.append(PlannedRun(model, source, protocol, counts[source], home / protocol.name))
    _require_distinct(runs)
    return runs


def readers_of(run: PlannedRun, study: Study) -> list[Subject]:
    """A steered run is read by its own model alone, the only one that can replay it."""
    return study.models if study.cross_read and not run.steer else [run.model]


def _require_distinct(runs: list[PlannedRun]) -> None:
    seen: set[Path] = set()
    for run in runs:
        if run.folder in seen:
            raise UserError(
                f"Two of the study's runs would share {run.folder}. Models must differ in the "
                "last part of their names, and protocols in their file names."
            )
        seen.add(run.folder)
