"""`feelscope project`."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from feelscope.engine.directions import Directions
from feelscope.engine.loading import require_engine
from feelscope.engine.options import GivenModel
from feelscope.engine.workers import Workers
from feelscope.errors import UserError
from feelscope.files import Paths, as_paths, locked_folder
from feelscope.keywords import keywords_of
from feelscope.models.identity import canonical_name, short_name
from feelscope.reading.job import Job
from feelscope.reading.model_choice import Checkpoints
from feelscope.reading.options import ProjectOptions, parse_shard
from feelscope.reading.running import run_jobs
from feelscope.reading.source import Source
from feelscope.store.layout import Layout
from feelscope.store.migration import migrate
from feelscope.workflows.merge import merge_sets


@keywords_of(ProjectOptions)
def project(
    sources: Paths,
    directions: Paths | Directions | Iterable[str | Path | Directions] = (),
    *,
    model: GivenModel | Sequence[GivenModel] | None = None,
    out: str | Path | None = None,
    **options: Any,
) -> list[Path]:
    """Project every reply of each source onto each set of directions, computing only what is
    missing. The arguments are the command's options.

    `model` may be a list, such as the checkpoints of a training run. They read in turn, each into
    a folder of its own, and adapters of one base share one load of it.

    A set or a probe that is in memory is stored under the name of its first direction. With
    `keep_states`, no `directions` are needed.

    Returns the HDF5 files, source by source. A shard returns its folders, for `merge`, as does a
    reading with no directions.
    """
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    sources, sets = as_paths(sources), _load_sets(directions)
    if not sets and (options.get("tokens") or not options.get("keep_states")):
        raise UserError("Give at least one directions file, or only --keep-states.")
    if len(models) < 2:
        only = ProjectOptions(model=next(iter(models), None), **options)
        return _project(sources, sets, only, out)
    if options.get("label") or options.get("revision"):
        raise UserError("--label and --revision are for one model, and several were given.")
    last: dict[Path, Any] = {}
    each = [ProjectOptions(model=x, _last=last, **options) for x in models]
    names = [Path(x.label or short_name(str(x.model))) for x in each]
    _require_distinct(names, [Path(str(x.model)) for x in each])
    for asked in each:  # so that a mistyped name costs none of the others' hours
        asked.open()
    outs = (out and Path(out, name) for name in names)
    return [path for x in zip(each, outs, strict=True) for path in _project(sources, sets, *x)]


def _project(
    sources: list[Path], sets: dict[str, Directions], asked: ProjectOptions, out: str | Path | None
) -> list[Path]:
    parse_shard(asked.shard)
    require_engine(asked.engine)
    workers, opened = Workers.choose(asked.workers, asked.ray_address), Checkpoints(asked)
    scanned = [Source(path) for path in sources]
    readers = [_with_reader(asked, source) for source in scanned]
    folders = _folders(scanned, [x.label or short_name(str(x.model)) for x in readers], out)
    for run in (source.run for source in scanned if source.run and out is None):
        migrate(run)
    with ExitStack() as locks:
        for folder in folders:
            locks.enter_context(locked_folder(folder, shared=bool(asked.shard)))
            if asked.overwrite:
                Layout(folder).discard_damaged(list(sets))
        each = zip(scanned, folders, readers, strict=True)
        jobs = [Job(source, folder, sets, reader, opened) for source, folder, reader in each]
        run_jobs(jobs, workers, opened)
        if asked.shard:
            return folders
        files = [path for job in jobs for path in merge_sets(job.layout, list(sets))]
        return files or folders


def _load_sets(given: Any) -> dict[str, Directions]:
    several = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    held = [x for x in several if isinstance(x, Directions)]
    paths = as_paths(x for x in several if not isinstance(x, Directions))
    named = [*paths, *(Path(x.stem) for x in held)]
    _require_distinct([Path(f"{path.stem}.h5") for path in named], named)
    return dict(zip((x.stem for x in named), [*map(Directions.load, paths), *held], strict=True))


def _with_reader(asked: ProjectOptions, source: Source) -> ProjectOptions:
    """The model is by default the one that wrote the run, and the run's label goes with that."""
    model, label = str(asked.model or source.writer()), source.run_settings.get("label")
    own = label and not asked.revision and canonical_name(model) == canonical_name(source.writer())
    return replace(asked, model=model, label=asked.label or (label if own else None))


def _folders(sources: list[Source], names: list[str], out: str | Path | None) -> list[Path]:
    folders = []
    for source, name in zip(sources, names, strict=True):
        if out is not None:
            folders.append(Path(out) / source.name if len(sources) > 1 else Path(out))
        else:
            parent = (
                source.run.projections_folder if source.run else Path("projections", source.name)
            )
            folders.append(parent / name)
    _require_distinct([folder.resolve() for folder in folders], [s.path for s in sources])
    return folders


def _require_distinct(targets: Sequence[Path], origins: Sequence[Path]) -> None:
    first: dict[Path, Path] = {}
    for target, origin in zip(targets, origins, strict=True):
        if target in first:
            raise UserError(f"{first[target]} and {origin} would both be written to {target}.")
        first[target] = origin
