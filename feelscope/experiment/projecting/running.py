"""Carrying out checked jobs."""

import logging
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from rich.filesize import decimal

from feelscope.engine.chat import Chat
from feelscope.engine.directions import Directions
from feelscope.engine.loading import load_model
from feelscope.engine.taps import Probe
from feelscope.engine.workers import Workers
from feelscope.errors import UserError
from feelscope.experiment.projecting.job import Job, Kind
from feelscope.experiment.projecting.projector import Projector, Task, reproject
from feelscope.experiment.projecting.reader import Reader
from feelscope.experiment.projecting.stream import store, stream
from feelscope.experiment.projecting.tokenising import check_template
from feelscope.kernels.registry import load_kernels
from feelscope.progress import progress

log = logging.getLogger(__name__)

Passes = list[tuple[Job, list[int]]]  # the blocks of each job that take a forward pass


@dataclass(frozen=True)
class Hardware:
    """The options of `project` that leave the result as it is, to within rounding."""

    kernels: str
    max_tokens: int | None
    workers: Workers


def run_jobs(jobs: list[Job], sets: dict[str, Directions], hardware: Hardware) -> None:
    """Compute every missing block, loading each reader once, and only if it is needed."""
    _require_disk(jobs)
    groups: dict[Reader, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.reader, []).append(job)
    passes = {reader: _passes(group) for reader, group in groups.items()}
    for reader, group in passes.items():
        _check_templates(reader, group)
    for reader, group in passes.items():
        if any(numbers for _, numbers in group):
            _run_passes(reader, group, sets, hardware)
        else:
            _begin(group, sets)


def _passes(jobs: list[Job]) -> Passes:
    return [(job, [number for number in job.missing if job.needs_model(number)]) for job in jobs]


def _require_disk(jobs: list[Job]) -> None:
    if states := sum(job.bytes_to_write("states") for job in jobs):
        log.info("The kept states will take %s.", decimal(states))
    needed: dict[int, int] = {}
    for job in jobs:
        folder = job.layout.folder
        disk = folder.stat().st_dev
        # Projections stand twice: in their blocks and in the merged file.
        kinds: list[Kind] = ["projections", "projections", "states", "tokens"]
        needed[disk] = needed.get(disk, 0) + sum(map(job.bytes_to_write, kinds))
        if needed[disk] > (free := shutil.disk_usage(folder).free):
            raise UserError(
                f"This needs {decimal(needed[disk])} of disk; {folder} has {decimal(free)} free."
            )


def _check_templates(reader: Reader, passes: Passes) -> None:
    if any(numbers for _, numbers in passes):
        chat = Chat(reader.open())
        for job, numbers in passes:
            for _, block in job.source.blocks(numbers):
                check_template(block, chat)


def _begin(passes: Passes, sets: dict[str, Directions]) -> None:
    """Store the plans, and do the blocks that kept states cover."""
    probes: dict[str, Probe] = {}
    for job, numbers in passes:
        job.begin()
        for number in sorted(set(job.missing) - set(numbers)):
            assert job.kept
            digest = job.source.digests[number]
            for output in job.missing[number]:
                if output.stem not in probes:
                    on_cpu = load_kernels("torch"), torch.device("cpu")
                    probes[output.stem] = Probe(sets[output.stem], *on_cpu)
                result = reproject(job.kept, digest, probes[output.stem], output.layers)
                output.shelf.write(digest, result)


def _run_passes(
    reader: Reader, passes: Passes, sets: dict[str, Directions], hardware: Hardware
) -> None:
    layers = (x.layers for job, numbers in passes for n in numbers for x in job.missing[n])
    depth = 1 + max(map(max, layers))
    load = partial(_load, reader, depth, sets, hardware.kernels, hardware.max_tokens)
    total = sum(job.source.sizes[n].characters for job, numbers in passes for n in numbers)
    if hardware.workers.uses_ray:
        reader.open().weight_files()  # download once, and not once for each worker
        _run_on_ray(load, passes, sets, hardware.workers, total)
        return
    projector = load()  # before `_begin`: a model that does not load must overwrite nothing
    _begin(passes, sets)
    with progress("Projecting", total) as advance:
        stream(projector, tasks(passes), advance)


def _run_on_ray(
    load: Callable[[], Projector],
    passes: Passes,
    sets: dict[str, Directions],
    workers: Workers,
    total: int,
) -> None:
    with workers.start(load, threads=2) as pool:
        _begin(passes, sets)
        with progress("Projecting", total) as advance:
            for task, done in pool.map(tasks(passes)):
                store(task, done)
                advance(task.characters, done.tokens)


def _load(
    reader: Reader, depth: int, sets: dict[str, Directions], kernels: str, max_tokens: int | None
) -> Projector:
    checkpoint = reader.open()
    model = load_model(checkpoint, dtype=reader.dtype, kernels=kernels, depth=depth)
    return Projector(model, Chat(checkpoint), checkpoint.context, sets, max_tokens)


def tasks(passes: Passes) -> Iterator[Task]:
    for job, numbers in passes:
        source = job.source
        own = {model for model in source.models if job.reader.wrote(source, model)}
        for n, block in source.blocks(numbers):
            size = source.sizes[n].characters
            yield Task(source.digests[n], block, size, job.missing[n], own, job.interventions)
