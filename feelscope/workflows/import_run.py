"""`feelscope import`."""

import logging
import shutil
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feelscope.errors import UserError
from feelscope.files import atomic_path, clear_partials, json_line, locked_folder
from feelscope.ownership import is_own, require_own
from feelscope.settings import require_same
from feelscope.store.migration import migrate
from feelscope.store.run import FORMAT, GIVEN_TURNS_FORMAT, Run, require_steering, run_holding
from feelscope.transcripts.conversations import Conversation, fingerprints
from feelscope.transcripts.formats.layouts import Map
from feelscope.transcripts.parsing import read_conversations, warn_of_left_out
from feelscope.transcripts.records import LeftOut
from feelscope.transcripts.sampled import sampled_records
from feelscope.transcripts.thoughts import without_label

GROWING = ("conversations", "rollouts")  # settings that change as a file grows

log = logging.getLogger(__name__)


@dataclass
class Contents:
    """What some conversations hold, in little memory."""

    compared: bool = True  # or else it needs no hashes, and takes no memory for each
    models: set[str | None] = field(default_factory=set)
    steered_by: set[str] = field(default_factory=set)
    has_given_turns: bool = False
    has_stopped: bool = False
    first_sampled: set[int] = field(default_factory=set)  # turns
    marks: array = field(default_factory=lambda: array("q"))  # of every message
    ends: array = field(default_factory=lambda: array("q"))  # of each last message
    labels: array = field(default_factory=lambda: array("q"))
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, conversation: Conversation) -> None:
        messages = conversation.messages
        self.models.add(conversation.model)
        self.steered_by.add(conversation.steered_by)
        self.first_sampled.add(min(conversation.sampled, default=1))
        self.has_stopped |= bool(conversation.stopped)
        if self.compared:
            self.marks.extend(fingerprints(conversation))
            self.ends.append(self.marks[-1])
            self.labels.extend(hash(repr((conversation.id, x))) for x in _labels(conversation))
        if conversation.given_turns:  # What branches share is counted once.
            self.has_given_turns = True
            starts = [n for n, x in enumerate(messages) if x.role == "assistant"]
            messages = messages[starts[conversation.given_turns] :]
        self.counts.update(
            conversations=1,
            replies=sum(x.role == "assistant" for x in messages),
            thoughts=sum(bool(x.thought) for x in messages),
            calls=sum(len(x.calls) for x in messages),
            results=sum(x.role == "tool" for x in messages),
            ratings=sum(x["rating"] is not None for x in conversation.scores),
            outcomes=len(conversation.outcomes),
        )


def _labels(conversation: Conversation) -> Iterator[object]:
    """Everything besides the messages that decides a reading or a finding."""
    named = {"model": conversation.model, "condition": conversation.condition}
    named |= {"redaction": conversation.redaction, "task": conversation.extra.get("task")}
    ratings = ((score["turn"], score["rating"]) for score in conversation.scores)
    yield from (label for label in (*named.items(), *ratings) if label[1] is not None)
    yield from conversation.outcomes.items()
    if "task_group" in conversation.extra:  # It is the task of a run that knew of no ids.
        yield "task", conversation.extra["task_group"]
    yield from sampled_records(conversation.sampled)


def import_run(
    file: str | Path,
    out: str | Path,
    *,
    map: Map = None,
    protocol: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Make a run of other people's transcripts. Their scores become the judge `imported`.
    `file` may be a folder of logs or trajectories. What was found and left out is logged.
    `map` says which field holds which part, as `"prompt=question,reply=answer"` or as a dict.

    Importing a file again after it has grown adds the new conversations. A run's own file brings
    that run's settings, steering and what-ifs along.
    """
    run, origin = Run(out), run_holding(Path(file))
    settings = _settings(run, origin, overwrite) | ({"protocol": protocol} if protocol else {})
    map = map or ("task=task|" if origin else None)  # A run has already chosen its tasks.
    in_place = origin is not None and origin.folder.resolve() == run.folder.resolve()
    beside = [] if in_place or not origin else [*filter(is_own, _beside(origin))]
    new = [] if run.settings_path.exists() else [run.conversations_path, *_beside(run)]
    require_own(run.settings_path, *new, *(run.folder / path.name for path in beside))
    with locked_folder(run.folder):
        stored = _stored(run, settings, overwrite)
        clear_partials(run.conversations_path)
        with atomic_path(run.conversations_path) as temporary:
            found = _copy(Path(file), temporary, map, stored, overwrite)
            require_steering(found.steered_by, settings, file)
            gone = _count_lacking(stored.ends, found.marks)
            changed = _count_lacking(stored.labels, found.labels)
            if (gone or changed) and not overwrite:
                what = f"{gone:,} conversations that are changed or gone in {file}"
                other = (
                    f"{changed:,} ratings or outcomes that are missing or different in {file}, "
                    "counting labels such as the model and the condition"
                )
                raise UserError(
                    f"{out} holds {what if gone else other}. Choose another --out, or pass "
                    "--overwrite to replace them."
                )
            if gone or (stored.ends and _steering(run.settings) != _steering(settings)):
                run.clear(only_derived=in_place)
            elif stored.ends:
                migrate(run)
            run.write_settings(_implied(found, settings))
            for path in beside:
                if overwrite or not (run.folder / path.name).exists():
                    with atomic_path(run.folder / path.name) as copy:
                        shutil.copyfile(path, copy)
    return run.folder


def _settings(run: Run, origin: Run | None, overwrite: bool) -> dict[str, Any]:
    plain: dict[str, Any] = {"backend": "imported", "protocol": "imported"}
    if origin is None:
        return plain
    own = {key: x for key, x in origin.settings.items() if key != "format"}
    begun = run.settings if run.settings_path.exists() and not overwrite else {}
    if begun.get("backend") == "imported" != own.get("backend") and not _steering(own):
        return plain  # It was begun without these settings, and is read rightly without them.
    return plain | own


def _implied(found: Contents, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, with what the records show. Replies before the first sampled were given."""
    shown: dict[str, Any] = {"model": found.models.pop() if len(found.models) == 1 else None}
    if found.has_given_turns:  # A release that lacks them would rate and read them as replies.
        shown["format"] = GIVEN_TURNS_FORMAT
    if found.has_stopped:
        shown["format"] = FORMAT
    if settings["backend"] != "imported":
        return shown | settings
    if (turn := min(found.first_sampled)) > 1:
        shown["from_turn"] = turn
    return settings | shown | {"conversations": found.counts["conversations"]}


def _steering(settings: dict[str, Any]) -> list[Any]:
    return settings.get("steering") or []


def _count_lacking(stored: array, found: array) -> int:
    """Count the stored values that were not found. `np.isin` would take far more memory."""
    ordered = np.asarray(found)
    ordered.sort()
    parts = np.array_split(np.asarray(stored), 64)
    return sum(int((~_holds(ordered, x)).sum()) for x in parts)


def _holds(ordered: np.ndarray, marks: ArrayLike) -> np.ndarray:
    return np.searchsorted(ordered, marks) < np.searchsorted(ordered, marks, "right")


def _beside(run: Run) -> list[Path]:
    return [run.steering_path, run.branches_path, run.loss_path]


def _stored(run: Run, settings: dict[str, Any], overwrite: bool) -> Contents:
    if not run.settings_path.exists():
        return Contents()
    if not overwrite:
        fixed = {key: x for key, x in settings.items() if key not in GROWING}
        unsteered: dict[str, Any] = {"steering": []}
        require_same(unsteered | run.settings, unsteered | fixed, run.folder)
    stored = Contents()
    try:
        for conversation in run.surviving():  # importing again mends a run that was cut short
            stored.add(conversation)
    except UserError:
        if not overwrite:
            raise
        stored.ends.append(-1)  # no file has this, so all that was made from the run is cleared
    return stored


def _as_stored(conversation: Conversation, ends: np.ndarray) -> Conversation:
    """A conversation as its run has it. Older runs took any model's opening "thought" for Gemma 4's
    label, and their ratings and readings are of that text."""
    bare = [without_label(x, "gemma-4") for x in conversation.messages]
    if bare == conversation.messages:
        return conversation
    earlier = replace(conversation, messages=bare)
    return earlier if _holds(ends, fingerprints(earlier)).any() else conversation


def _copy(source: Path, target: Path, layout: Map, stored: Contents, overwrite: bool) -> Contents:
    left_out, found = LeftOut(), Contents(bool(stored.ends))
    ends = np.sort(stored.ends)
    with target.open("wb") as lines:
        for conversation in read_conversations(source, left_out=left_out, layout=layout):
            kept = _as_stored(conversation, ends) if len(ends) and not overwrite else conversation
            lines.write(json_line(kept.to_record()))
            found.add(kept)
    warn_of_left_out(left_out, source)
    if not found.models:
        raise UserError(f"{source} holds no conversations.")
    log.info("Found %s.", ", ".join(f"{what}: {count:,}" for what, count in found.counts.items()))
    return found
