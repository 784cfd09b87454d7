"""What a study would take, worked out without weights, keys or a GPU."""

from dataclasses import dataclass

from feelscope.engine.architecture import read_architecture
from feelscope.engine.checkpoint import Checkpoint
from feelscope.engine.directions import Directions
from feelscope.engine.store.shelf import POSITIONS
from feelscope.errors import UserError
from feelscope.experiment.branches import DEFAULT_ARMS, read_arms
from feelscope.experiment.judges.estimate import estimate_planned
from feelscope.experiment.run import Run
from feelscope.experiment.stories import Corpus
from feelscope.experiment.story_writer import read_list
from feelscope.experiment.studies.plan import PlannedRun, readers_of
from feelscope.experiment.studies.study import Study, Subject
from feelscope.resources import DATA

TYPICAL_REPLY = 1000  # tokens; the cap is used where that is lower
OPENING, FOLLOW_UP = 130, 20  # tokens, with the template's
SHUFFLES = 500
RUN_BYTES_PER_TOKEN = 12  # its text and its id


@dataclass(frozen=True)
class RunEstimate:
    folder: str
    rollouts: int
    done: int  # rollouts that exist already, which only the judges' figures count
    sampled_tokens: int
    read_tokens: int
    judge_requests: int
    judge_tokens: int
    disk_bytes: int | None  # None if a reader's config cannot be fetched


@dataclass(frozen=True)
class StudyEstimate:
    runs: list[RunEstimate]
    reply_tokens: int  # the length assumed
    stories_to_write: int
    problems: list[str]


def estimate(study: Study, runs: list[PlannedRun]) -> StudyEstimate:
    shapes, problems = {}, []
    for model in study.models:
        try:
            architecture = read_architecture(Checkpoint(model.weights).config)
        except UserError as error:
            problems.append(str(error))
            continue
        shapes[model] = len(architecture.layers), architecture.hidden, _feelings(study, model)
    length, stories = min(TYPICAL_REPLY, study.max_new_tokens), study.stories
    written = _listed("feelings") * _listed("topics") * stories.per_topic if stories.writer else 0
    return StudyEstimate([_run(study, x, length, shapes) for x in runs], length, written, problems)


def _run(
    study: Study, run: PlannedRun, length: int, shapes: dict[Subject, tuple[int, int, int]]
) -> RunEstimate:
    stored = Run(run.folder)
    done = sum(1 for _ in stored.conversations()) if stored.settings_path.exists() else 0
    left, readers = max(0, run.rollouts - done), readers_of(run, study)
    replies, branches = left * run.protocol.turns, left * _branches(study, run)
    sampled = replies * length
    read = left * OPENING + sampled + (replies + branches) * FOLLOW_UP
    judging = [
        estimate_planned(replies, length, judge=x.name, rubric=x.rubric) for x in study.judges
    ]
    disk = None
    if all(reader in shapes for reader in readers):
        floats = 0
        for layers, hidden, count in map(shapes.__getitem__, readers):
            # Projections stand twice: in their blocks and in the merged file.
            floats += 2 * (replies + branches) * len(POSITIONS) * (layers * (count + 1) + SHUFFLES)
            floats += study.keep_states * (replies * len(POSITIONS) + branches) * layers * hidden
            floats += study.tokens * sampled * count
        disk = 4 * floats + sampled * RUN_BYTES_PER_TOKEN
    requests, tokens = sum(x.requests for x in judging), sum(x.input_tokens for x in judging)
    return RunEstimate(
        str(run.folder), run.rollouts, done, sampled, read * len(readers), requests, tokens, disk
    )


def _branches(study: Study, run: PlannedRun) -> int:
    """What-if rows for each conversation."""
    what_if = study.what_if
    if not what_if or run.steer or run.source not in what_if.protocols:
        return 0
    wordings = sum(map(len, read_arms(what_if.arms or DEFAULT_ARMS).values()))
    return wordings * (len(set(what_if.after or ())) or run.protocol.turns)


def _feelings(study: Study, model: Subject) -> int:
    if model.directions:
        return len(Directions.load(model.directions).names)
    return len(Corpus(study.stories.file).names) if study.stories.file else _listed("feelings")


def _listed(what: str) -> int:
    return len(read_list(DATA / "stories" / f"{what}.txt", what))
