"""`feelscope project`."""

import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from feelscope.engine.checkpoint import short_name
from feelscope.engine.directions import Directions
from feelscope.engine.workers import Workers
from feelscope.errors import UserError
from feelscope.experiment.projecting.job import Job, Request
from feelscope.experiment.projecting.merging import merge_sets
from feelscope.experiment.projecting.running import Hardware, run_jobs
from feelscope.experiment.projecting.source import Source
from feelscope.files import Paths, as_paths, locked_folder

Layers = str | int | Iterable[int] | None


def project(
    sources: Paths,
    directions: Paths,
    *,
    model: str | Path | None = None,
    out: str | Path | None = None,
    dtype: str = "auto",
    kernels: str = "auto",
    max_tokens: int | None = None,
    layers: Layers = None,
    keep_states: bool = False,
    tokens: Layers = None,
    shard: str | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    overwrite: bool = False,
    force: bool = False,
) -> list[Path]:
    """Project every reply of each source onto each set of directions, computing only what is
    missing. The arguments are the command's options.

    Returns the HDF5 files, source by source. A shard returns its folders, for `merge`.
    """
    request = Request(
        dtype=dtype,
        layers=_parse_layers(layers, "--layers"),
        keep_states=keep_states,
        token_layers=_parse_layers(tokens, "--tokens"),
        shard=_parse_shard(shard),
        overwrite=overwrite,
        force=force,
        sets=_load_sets(as_paths(directions)),
    )
    hardware = Hardware(kernels, max_tokens, Workers.choose(workers, ray_address))
    scanned = [Source(path) for path in as_paths(sources)]
    readers = [str(model or source.writer()) for source in scanned]
    folders = _folders(scanned, readers, out)
    with ExitStack() as locks:
        for folder in folders:
            locks.enter_context(locked_folder(folder, shared=bool(shard)))
        jobs = [Job(*parts, request) for parts in zip(scanned, readers, folders, strict=True)]
        run_jobs(jobs, request.sets, hardware)
        if shard:
            return folders
        return [path for job in jobs for path in merge_sets(job.layout, list(request.sets))]


def _load_sets(paths: list[Path]) -> dict[str, Directions]:
    if not paths:
        raise UserError("Give at least one directions file.")
    _require_distinct([Path(f"{path.stem}.h5") for path in paths], paths)
    return {path.stem: Directions.load(path) for path in paths}


def _folders(sources: list[Source], readers: list[str], out: str | Path | None) -> list[Path]:
    folders = []
    for source, reader in zip(sources, readers, strict=True):
        if out is not None:
            folders.append(Path(out) / source.name if len(sources) > 1 else Path(out))
        else:
            parent = (
                source.run.projections_folder if source.run else Path("projections", source.name)
            )
            folders.append(parent / short_name(reader))
    _require_distinct([folder.resolve() for folder in folders], [s.path for s in sources])
    return folders


def _require_distinct(targets: Sequence[Path], origins: Sequence[Path]) -> None:
    first: dict[Path, Path] = {}
    for target, origin in zip(targets, origins, strict=True):
        if target in first:
            raise UserError(f"{first[target]} and {origin} would both be written to {target}.")
        first[target] = origin


def _parse_layers(layers: Layers, flag: str) -> list[int] | None:
    if layers is None:
        return None
    text = str(layers) if isinstance(layers, str | int) else ",".join(map(str, layers))
    found: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})(?:\s*-\s*(\d{1,4}))?\s*", part)
        chosen = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not chosen:
            raise UserError(f"{flag} takes layers counted from 0, as in 10,20-30, not {text!r}.")
        found.update(chosen)
    return sorted(found)


def _parse_shard(shard: str | None) -> tuple[int, int] | None:
    if shard is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--shard takes I/N with I from 0 to N - 1, as in 0/8, not {shard!r}.")
    return int(match[1]), int(match[2])
