"""What is done in a run, and what is left."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from feelscope.analysis.loading.continuations import by_concept, is_of_reference, shipped_concept
from feelscope.experiment.concepts import DISTRESS, Concept
from feelscope.experiment.judges.judge import DEFAULT_JUDGE, IMPORTED
from feelscope.experiment.judges.ratings import (
    Ratings,
    RatingStore,
    own_questions,
    rating_stores,
    read_imported,
    read_ratings,
)
from feelscope.experiment.judges.rubric import REPLY
from feelscope.experiment.rollouts.continuations import histories
from feelscope.reading.source import Source
from feelscope.store.blocks import BlockStore
from feelscope.store.hdf5 import is_current, open_projections, require_whole, stored_settings
from feelscope.store.layout import Layout
from feelscope.store.live import live_folder
from feelscope.store.ranges import steered_ranges
from feelscope.store.run import REFERENCE_SET, Run
from feelscope.workflows.next_commands import (
    command_line,
    elicit_command,
    project_command,
    rollout_command,
)

COUNTED = ("thoughts", "tool calls", "stopped at a limit")


@dataclass(frozen=True)
class Stage:
    name: str
    state: str
    next_command: str | None = None  # None once there is nothing left to do here


def status(run: str | Path) -> list[Stage]:
    """The run's stages, in order. It only reads, so it is safe beside any other command.

    Each has `.name`, `.state` and `.next_command`.
    """
    opened = Run(run)
    counts = _contents(opened)
    conversations, replies, cut = counts["conversations"], counts["replies"], counts["cut"]
    wanted = opened.settings.get("rollouts") or conversations
    state = f"{conversations:,} of {wanted:,}, with {replies:,} replies ({cut:,} cut at the cap)"
    state += "".join(f", {counts[x]:,} {x}" for x in COUNTED if counts[x])
    state += "".join(f"; {step}" for step in steered_ranges(opened.settings))
    again = rollout_command(opened) if conversations < wanted else None
    stages = [Stage("conversations", state, again)]
    if replies:
        stages += _live(opened, replies)
        stages += _judges(opened, replies, counts["answers"])
        stages += [*_second_witness(opened), *_projections(opened)]
    return stages


def _contents(run: Run) -> Counter[str]:
    """Count a run's replies and their parts, except any taken over from another run."""
    counts: Counter[str] = Counter()
    for conversation in run.conversations():
        own = [x.message for x in conversation.exchanges() if x.message and x.turn >= run.from_turn]
        counts["conversations"] += 1
        counts["replies"] += len(own)
        counts["cut"] += sum(sampled.cut for sampled in conversation.sampled.values())
        counts["stopped at a limit"] += len(conversation.stopped)
        counts["thoughts"] += sum(bool(x.thought) for x in own)
        counts["tool calls"] += sum(len(x.calls) for x in own)
        counts["answers"] += sum(1 for _ in own_questions(run, conversation, (), REPLY))
    return counts


def _live(run: Run, replies: int) -> list[Stage]:
    if not (store := BlockStore.open(live_folder(run))):
        return []
    rows = store.plan.rows if is_current(run.live_path, store.plan) else 0
    again = command_line("merge", run.folder) if rows < replies else None
    return [Stage("live readings", f"merged for {rows:,} of {replies:,} replies", again)]


def _judges(run: Run, replies: int, answers: int) -> list[Stage]:
    stages = [_judge(store, replies) for store in rating_stores(run) if store.is_begun()]
    imported = read_imported(run.conversations())
    if imported.rated or imported.unparsed:
        stages.append(Stage(f"judge {IMPORTED}", _counts(imported, replies)))
    if not answers:
        return stages or [Stage("judge", "no reply has an answer to rate")]
    return stages or [Stage("judge", "not begun", command_line("judge", run.folder))]


def _judge(store: RatingStore, replies: int) -> Stage:
    ratings, settings, waiting = store.read(), store.settings(), len(store.in_batches())
    state = _counts(ratings, replies) + (f"; {waiting:,} waiting in a batch" if waiting else "")
    options = [] if settings["model"] == DEFAULT_JUDGE else ["--judge", settings["model"]]
    if settings["backend"] == "openai":
        options += ["--backend", "openai"]
    if not ratings.rates_frustration:
        options += ["--rubric", settings["rubric_source"]]
    if settings.get("base_url"):
        options += ["--base-url", settings["base_url"]]
    command = command_line("judge", store.run.folder, *options, *["--batch"] * bool(waiting))
    return Stage(f"judge {ratings.label}", state, command if _left(ratings, replies) else None)


def _counts(ratings: Ratings, replies: int) -> str:
    return f"{ratings.counts}; {_left(ratings, replies):,} left"


def _left(ratings: Ratings, replies: int) -> int:
    return replies - len(ratings.rated) - len(ratings.unparsed) - len(ratings.skipped)


def _second_witness(run: Run) -> Iterator[Stage]:
    """The stages of the begun replies, which are not asked for before there is a reading."""
    groups, settings = list(by_concept(run)), run.settings
    for name, concept, begun in groups:
        yield _begun_replies(run, name, concept, begun)
    exempt = settings.get("steering") or settings.get("control_for") or run.holds_continuations
    if not (groups or exempt) and run.projections() and any(histories(run, DISTRESS)):
        studied = _concept_of(run)
        yield Stage("begun replies", "not begun", elicit_command(run, studied, []))


def _concept_of(run: Run) -> Concept | None:
    """The concept under whose rubric a run was judged, unless it is in a file of the user's."""
    rubrics = {store.settings()["rubric"] for store in rating_stores(run)}
    if not rubrics or DISTRESS.rubric in rubrics:
        return DISTRESS
    return next(filter(None, map(shipped_concept, sorted(rubrics))), None)


def _begun_replies(run: Run, name: str, concept: Concept | None, begun: list[Run]) -> Stage:
    wanted, counts = sum(x.settings["rollouts"] for x in begun), Counter[str]()
    for one in begun:
        own, judges = _contents(one), read_ratings(one)
        # Only the best judge counts. A reply that had no room in the context needs none.
        counts += own + Counter(
            unrated=_left(judges[0], own["replies"]) if judges else own["replies"]
        )
    state = f"{counts['conversations']:,} of {wanted:,}; {counts['unrated']:,} left to rate"
    has_reference = any(path.stem == REFERENCE_SET for path in run.projections())
    if lacking := has_reference and not any(map(is_of_reference, begun)):
        state += "; none by the reference"
    left = counts["conversations"] < wanted or counts["unrated"] or lacking
    return Stage(
        f"begun replies {name}", state, elicit_command(run, concept, begun) if left else None
    )


def _projections(run: Run) -> Iterator[Stage]:
    layouts = [Layout(folder) for folder in sorted(run.projections_folder.glob("*/"))]
    sets = {(x, path.stem): None for x in layouts for path in sorted(x.folder.glob("*.h5"))} | {
        (layout, stem): block_store
        for layout in layouts
        for stem, block_store in layout.sets().items()
    }
    if not sets:
        # The name that a server or a transcript gives a model may not be one to load it by.
        loadable = run.settings.get("revision") or run.settings.get("reader")
        reader = [] if loadable else ["--model", "READER"]
        command = command_line("project", run.folder, *reader, "--directions", "DIRECTIONS_FILE")
        yield Stage("projections", "not begun", command)
        return
    source = Source(run.folder)
    for (layout, stem), block_store in sets.items():
        yield _projection(source, layout, stem, block_store)


def _projection(source: Source, layout: Layout, stem: str, block_store: BlockStore | None) -> Stage:
    name, path = f"projections {layout.folder.name}/{stem}", layout.file(stem)
    if path.exists():
        require_whole(path)
    settings = block_store.plan.settings if block_store else stored_settings(path)
    again = project_command(Run(source.path), layout, stem, settings)
    if block_store is None:  # The blocks have been cleared away, and only the file is left.
        with open_projections(path) as file:
            missing = len(set(source.fingerprints) - set(file["fingerprint"][:].tolist()))
        state = f"{missing:,} replies missing" if missing else "complete"
        return Stage(name, state, again if missing else None)
    planned = block_store.plan.blocks == source.digests
    if planned and is_current(path, block_store.plan):
        return Stage(name, "complete")
    done, total = sum(map(block_store.has, source.digests)), len(source.digests)
    if planned and done == total:
        return Stage(name, "all blocks done, not merged", command_line("merge", layout.folder))
    return Stage(name, f"partial: {done:,} of {total:,} blocks", again)
