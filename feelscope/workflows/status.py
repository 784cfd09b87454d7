"""What is done in a run, and what is left."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from feelscope.engine.store.hdf5 import is_current, open_projections, stored_settings
from feelscope.engine.store.layout import Layout
from feelscope.engine.store.shelf import Shelf
from feelscope.experiment.judges.judge import DEFAULT_JUDGE, IMPORTED
from feelscope.experiment.projecting.source import Source
from feelscope.experiment.ratings import Ratings, RatingStore, rating_stores, read_imported
from feelscope.experiment.run import Run
from feelscope.workflows.next_commands import command_line, project_command, rollout_command


@dataclass(frozen=True)
class Stage:
    name: str
    state: str
    next_command: str | None = None  # None once there is nothing left to do here


def status(run: str | Path) -> list[Stage]:
    """The run's stages, in order. It only reads, so it is safe beside any other command."""
    opened = Run(run)
    conversations = replies = cut = 0
    for conversation in opened.conversations():
        conversations += 1
        written = sum(message.role == "assistant" for message in conversation.messages)
        replies += written - (opened.from_turn - 1)
        cut += sum(sampled.cut for sampled in conversation.sampled.values())
    wanted = opened.settings.get("rollouts") or conversations
    stages = [
        Stage(
            "conversations",
            f"{conversations:,} of {wanted:,}, with {replies:,} replies ({cut:,} cut at the cap)",
            rollout_command(opened) if conversations < wanted else None,
        )
    ]
    if replies:
        stages += [*_judges(opened, replies), *_projections(opened)]
    return stages


def _judges(run: Run, replies: int) -> list[Stage]:
    stages = [_judge(store, replies) for store in rating_stores(run) if store.is_begun()]
    imported = read_imported(run)
    if imported.rated or imported.unparsed:
        stages.append(Stage(f"judge {IMPORTED}", _counts(imported, replies)))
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
    done = len(ratings.rated) + len(ratings.unparsed) == replies
    return Stage(f"judge {ratings.label}", state, None if done else command)


def _counts(ratings: Ratings, replies: int) -> str:
    left = replies - len(ratings.rated) - len(ratings.unparsed)
    return f"{ratings.counts}; {left:,} left"


def _projections(run: Run) -> Iterator[Stage]:
    layouts = [Layout(folder) for folder in sorted(run.projections_folder.glob("*/"))]
    sets = {(x, path.stem): None for x in layouts for path in sorted(x.folder.glob("*.h5"))} | {
        (layout, stem): shelf for layout in layouts for stem, shelf in layout.sets().items()
    }
    if not sets:
        # The name that a server or a transcript gives a model may not be one to load it by.
        loadable = run.settings.get("revision") or run.settings.get("reader")
        reader = [] if loadable else ["--model", "READER"]
        command = command_line("project", run.folder, *reader, "--directions", "DIRECTIONS_FILE")
        yield Stage("projections", "not begun", command)
        return
    source = Source(run.folder)
    for (layout, stem), shelf in sets.items():
        yield _projection(source, layout, stem, shelf)


def _projection(source: Source, layout: Layout, stem: str, shelf: Shelf | None) -> Stage:
    name, path = f"projections {layout.folder.name}/{stem}", layout.file(stem)
    settings = shelf.plan.settings if shelf else stored_settings(path)
    again = project_command(Run(source.path), layout, stem, settings)
    if shelf is None:  # The blocks have been cleared away, and only the file is left.
        with open_projections(path) as file:
            missing = len(set(source.fingerprints) - set(file["fingerprint"][:].tolist()))
        return (
            Stage(name, f"{missing:,} replies missing", again)
            if missing
            else Stage(name, "complete")
        )
    planned = shelf.plan.blocks == source.digests
    if planned and is_current(path, shelf.plan):
        return Stage(name, "complete")
    done, total = sum(map(shelf.has, source.digests)), len(source.digests)
    if planned and done == total:
        return Stage(name, "all blocks done, not merged", command_line("merge", layout.folder))
    return Stage(name, f"partial: {done:,} of {total:,} blocks", again)
