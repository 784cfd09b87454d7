"""The run folder: where each part of a run lives."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feelscope.errors import Damaged, UserError
from feelscope.files import digest, exclusive, read_stored, write_json
from feelscope.ownership import is_own, remove_own, require_own
from feelscope.settings import require_format
from feelscope.store.migration import as_format_1
from feelscope.transcripts.conversations import STEERED_BY, Conversation
from feelscope.transcripts.parsing import read_conversations
from feelscope.transcripts.sources import transcript_files

if TYPE_CHECKING:
    from feelscope.engine.steering import Intervention

# A run has the oldest format that can hold it. Format 3 adds replies that are only history,
# and format 4 those that were watched, which an older release would take for finished.
FORMAT, GIVEN_TURNS_FORMAT, USUAL_FORMAT = 4, 3, 2
LIVE = "live"  # the folder of a watched run's readings, and the name of their set
CONTINUATIONS = "continuations"  # the folder of the runs inside a run, and their protocol
REFERENCE_SET = "reference"  # projections on a set of this name are the floor of the others

log = logging.getLogger(__name__)


def is_run(path: Path) -> bool:
    """Whether a folder is a run, not one of transcripts. An empty one counts as a missing run."""
    own = Run(path).settings_path, Run(path).conversations_path
    return path.is_dir() and (any(map(Path.exists, own)) or not transcript_files(path))


def run_holding(file: Path) -> "Run | None":
    """The run whose own conversations.jsonl this is. Without its settings, it would be misread."""
    file = file.resolve() if file.is_symlink() else file
    run = Run(file.parent)
    if file != run.conversations_path or not is_own(run.settings_path):
        return None
    with suppress(Damaged):
        return run if run.settings else None
    run.settings = {"format": USUAL_FORMAT, "backend": "imported"}
    if is_own(run.steering_path):
        from feelscope.engine.steering import load_interventions  # imports torch

        run.settings["steering"] = [x.describe() for x in load_interventions(run.steering_path)]
    return run


def require_steering(marks: set[str], settings: dict[str, Any], where: object) -> None:
    """Refuse records whose `steered_by` marks are not of the steering in these run settings."""
    if marks - {"", digest(settings.get("steering"))}:
        raise UserError(
            f"{where} holds rollouts that were steered, and their vectors are not with them. Give "
            "the conversations.jsonl in their own run's folder. To take them as unsteered, remove "
            f"the key `{STEERED_BY}` from each."
        )


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.settings_path = self.folder / "run.json"
        self.conversations_path = self.folder / "conversations.jsonl"
        self.steering_path = self.folder / "steering.safetensors"
        self.branches_path = self.folder / "branches.json"
        self.loss_path = self.folder / "loss.jsonl"
        self.ratings_folder = self.folder / "ratings"
        self.projections_folder = self.folder / "projections"
        self.continuations_folder = self.folder / CONTINUATIONS
        self.live_path = self.folder / LIVE / f"{LIVE}.h5"
        self._warned = False

    def __fspath__(self) -> str:
        return str(self.folder)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of run.json. Reading them checks that this is a run we can open."""
        if not self.settings_path.is_file():
            problem = "it has no run.json" if self.folder.is_dir() else "there is no such folder"
            raise UserError(
                f"{self.folder} is not a run: {problem}. "
                "Make one with `feelscope rollout` or `feelscope import`."
            )
        remedy = (
            "Restore it, or delete its folder and make the run again. To keep the conversations, "
            "first `feelscope import` the run's conversations.jsonl into a new run."
        )
        settings = read_stored(self.settings_path, remedy)
        require_format(settings.get("format"), FORMAT, self.settings_path)
        return settings

    @property
    def from_turn(self) -> int:
        """The first turn that is this model's. Earlier replies came from another run."""
        return self.settings.get("from_turn") or 1

    @property
    def holds_continuations(self) -> bool:
        return self.folder.parent.parent.name == self.settings.get("protocol") == CONTINUATIONS

    @property
    def format(self) -> int:
        """The format number as it is now, since another command may have migrated the run."""
        return int(Run(self.folder).settings["format"])

    def write_settings(self, settings: dict[str, Any]) -> None:
        require_own(self.settings_path, *[self.steering_path] * bool(settings.get("steering")))
        self.settings = {"format": FORMAT if settings.get("watch") else USUAL_FORMAT} | settings
        write_json(self.settings_path, self.settings)

    def conversations(self, *, migrated: bool = False) -> Iterator[Conversation]:
        """The finished conversations, streamed. An imported run knows how many it should have.

        Those of format 1 come as their stored ratings and readings saw them, unless `migrated`.
        """
        count, imported = 0, Run(self.folder).settings.get("conversations", 0)  # as it is now
        found = self.surviving() if migrated or self.format > 1 else self._as_format_1()
        for count, conversation in enumerate(found, 1):  # noqa: B007
            yield conversation
        if count < imported:
            why = f"it holds {count:,} of the {imported:,} conversations that were imported"
            raise Damaged(self.conversations_path, why, "Import them again.")

    def surviving(self) -> Iterator[Conversation]:
        """The conversations that the file holds, even if it has lost some."""
        if self.settings and self.conversations_path.exists():
            yield from read_conversations(self.conversations_path, growing=True)

    def _as_format_1(self) -> Iterator[Conversation]:
        path = self.conversations_path
        for conversation, changed in as_format_1(path) if path.exists() else ():
            if changed and not self._warned:
                self._warned = True
                log.warning(
                    "%s is in format 1, so what is stored for it took thoughts for speech and "
                    "left out tools, as in %r. `feelscope judge` and `project` make it anew.",
                    *(self.folder, conversation.id),
                )
            yield conversation

    def projections(self) -> list[Path]:
        """Every finished projections file: projections/READER/SET.h5."""
        return sorted(self.projections_folder.glob("*/*.h5"))

    def live(self) -> list[Path]:
        """The projections file of what was read as the model wrote, if the run has one."""
        if self.live_path.exists():
            return [self.live_path]
        if self.settings_path.exists() and self.live_path.parent.exists():
            log.warning("The live readings open after `feelscope merge %s`.", self.folder)
        return []

    def clear(self, *, only_derived: bool = False) -> None:
        """Remove the conversations, but first all that was made from them, in case of a kill.

        `only_derived` leaves them, with their steering, branches and live readings.
        """
        folders = [self.ratings_folder, self.projections_folder, self.continuations_folder]
        with ExitStack() as locks:
            for part in (part for folder in folders for part in folder.glob("*/")):
                locks.enter_context(exclusive(part))  # is it being judged or projected just now?
            for folder in folders if only_derived else [*folders, self.live_path.parent]:
                remove_own(folder)
            own = [self.branches_path, self.conversations_path, self.steering_path]
            for path in filter(is_own, [self.loss_path, *([] if only_derived else own)]):
                path.unlink(missing_ok=True)

    def interventions(self) -> "list[Intervention]":
        """What steered this run, in the order applied."""
        if not self.settings.get("steering"):
            return []
        from feelscope.engine.steering import RESTORE_STEERING, load_interventions  # imports torch

        found = load_interventions(self.steering_path)
        recorded = [step.get("hash") for step in self.settings["steering"]]
        if [x.describe()["hash"] for x in found] != recorded:
            raise Damaged(self.steering_path, "it is not what steered the run", RESTORE_STEERING)
        return found
