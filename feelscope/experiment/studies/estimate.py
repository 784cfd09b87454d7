"""What a study would take, worked out without weights, keys or a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from feelscope.engine.store.sizes import projection_bytes, state_bytes, trace_bytes
from feelscope.experiment.studies.bills import Bill, bills, texts_to_write
from feelscope.experiment.studies.feelings import feelings_of
from feelscope.experiment.studies.gpu_time import gpu_minutes
from feelscope.experiment.studies.plan import PlannedRun
from feelscope.experiment.studies.prices import Prices
from feelscope.experiment.studies.sizes import ModelSize
from feelscope.experiment.studies.study import Study, StudyModel
from feelscope.experiment.studies.workload import Workload, workload
from feelscope.transcripts.positions import DEFAULT

SHUFFLES = 500
RUN_BYTES_PER_TOKEN = 12  # its text and its id

Sizes = dict[StudyModel, ModelSize]  # of the models whose config could be fetched


@dataclass(frozen=True)
class RunEstimate:
    folder: str
    rollouts: int
    done: int  # rollouts that exist already: only what is left of their judging and reading counts
    sampled_tokens: int
    read_tokens: int
    judge_requests: int
    judge_tokens: int  # of input
    disk_bytes: int | None  # None if a reader's config cannot be fetched


@dataclass(frozen=True)
class StudyEstimate:
    runs: list[RunEstimate]
    reply_tokens: int  # the length assumed
    stories_to_write: int
    problems: list[str]
    bills: list[Bill]
    gpu_minutes: dict[str, float] | None  # by stage; None if a model's config cannot be fetched
    assumed: Prices

    @property
    def minutes(self) -> float | None:
        """The stages overlap, so the busiest resource sets the time."""
        if self.gpu_minutes is None:
            return None
        return max([sum(self.gpu_minutes.values()), *(bill.minutes for bill in self.bills)])

    @property
    def input_dollars(self) -> float:
        """For the models that have a price, as is `output_dollars`."""
        return sum(bill.input_dollars or 0 for bill in self.bills)

    @property
    def output_dollars(self) -> float:
        return sum(bill.output_dollars or 0 for bill in self.bills)


def estimate(
    study: Study, runs: list[PlannedRun], out: Path, sizes: Sizes, prices: Prices
) -> StudyEstimate:
    loads, texts = (
        [workload(study, x, prices.tokens.reply) for x in runs],
        texts_to_write(study, out),
    )
    counts = {model: len(feelings_of(study, model)[1]) for model in sizes}
    known = len(sizes) == len(study.readers)
    return StudyEstimate(
        [_run(study, load, sizes, counts) for load in loads],
        reply_tokens=max(load.typical.reply_tokens for load in loads),
        stories_to_write=sum(bool(text.feeling) for text in texts),
        problems=list(_problems(loads, sizes, prices)),
        bills=bills(study, loads, texts, prices),
        gpu_minutes=gpu_minutes(study, loads, out, sizes, prices) if known else None,
        assumed=prices,
    )


def _problems(loads: list[Workload], sizes: Sizes, prices: Prices) -> Iterator[str]:
    for model, size in sizes.items():
        if not size.fits(prices.gpu):
            yield (
                f"{model.weights} is too large for one {prices.gpu.name}: it is read by streaming "
                "its weights, and generating with it needs `tensor_parallel_size` or a server."
            )
    if changed := [load for load in loads if load.changed]:
        yield (
            f"{len(changed)} of its runs need --overwrite, and are counted as not done. "
            f"In {changed[0].run.folder}, {'; '.join(changed[0].changed)}."
        )


def _run(study: Study, load: Workload, sizes: Sizes, counts: dict[StudyModel, int]) -> RunEstimate:
    judging = [load.judging(x.judge) for x in dict.fromkeys(study.judges)]
    disk = None
    if all(reader in sizes for reader in load.unread):
        read = sum(_bytes(load, reader, sizes[reader], counts[reader]) for reader in load.unread)
        disk = read + load.sampled_tokens * RUN_BYTES_PER_TOKEN
    return RunEstimate(
        str(load.run.folder),
        load.run.plan.rollouts,
        load.done,
        load.sampled_tokens,
        sum(load.read_tokens(x, x in sizes and sizes[x].rewrites) for x in load.unread),
        sum(x.requests for x in judging),
        sum(x.input_tokens for x in judging),
        disk,
    )


def _bytes(load: Workload, reader: StudyModel, size: ModelSize, directions: int) -> int:
    """What one reader stores of a run."""
    options, replies, branches = reader.project, load.run.protocol.turns, load.branches
    positions = len(options.at or DEFAULT)
    layers = len(options.layers) if options.layers else size.bulk.layers
    # Projections stand twice: in their blocks and in the merged file.
    each = 2 * projection_bytes((replies + branches) * positions, layers, directions, SHUFFLES)
    if options.keep_states:
        each += state_bytes(replies + branches, replies, positions, layers, size.bulk.hidden)
    traced = len(options.tokens or ()) + reader.traces_primary
    return round(
        load.unread[reader] * (each + trace_bytes(load.typical.length, traced, directions))
    )
