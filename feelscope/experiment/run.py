"""The run folder: where each part of a run lives."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feelscope.errors import UserError
from feelscope.experiment.conversations import Conversation
from feelscope.experiment.transcripts import read_conversations
from feelscope.files import exclusive, read_json, write_json
from feelscope.settings import require_format

if TYPE_CHECKING:
    from feelscope.engine.steering import Intervention

FORMAT = 1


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

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of run.json. Reading them checks that this is a run we can open."""
        if not self.settings_path.is_file():
            problem = "it has no run.json" if self.folder.is_dir() else "there is no such folder"
            raise UserError(
                f"{self.folder} is not a run: {problem}. "
                "Make one with `feelscope rollout` or `feelscope import`."
            )
        settings = read_json(self.settings_path)
        found = settings.get("format") if isinstance(settings, dict) else None
        require_format(found, FORMAT, self.settings_path)
        return settings

    @property
    def from_turn(self) -> int:
        """Replies before this turn were taken over from another run, and are not this model's."""
        return self.settings.get("from_turn") or 1

    def write_settings(self, settings: dict[str, Any]) -> None:
        self.settings = {"format": FORMAT} | settings
        write_json(self.settings_path, self.settings)

    def conversations(self) -> Iterator[Conversation]:
        """The finished conversations, streamed."""
        if self.settings and self.conversations_path.exists():
            yield from read_conversations(self.conversations_path, growing=True)

    def projections(self) -> list[Path]:
        """Every finished projections file: projections/READER/SET.h5."""
        return sorted(self.projections_folder.glob("*/*.h5"))

    def clear(self) -> None:
        """Remove the conversations, but first all that was made from them, in case of a kill."""
        folders = [self.ratings_folder, self.projections_folder]
        with ExitStack() as locks:
            for part in (part for folder in folders for part in folder.glob("*/")):
                locks.enter_context(exclusive(part))  # is it being judged or projected just now?
            for folder in folders:
                if folder.is_symlink():
                    folder.unlink()
                elif folder.exists():
                    shutil.rmtree(folder)
            for path in (self.loss_path, self.branches_path, self.conversations_path):
                path.unlink(missing_ok=True)
            self.steering_path.unlink(missing_ok=True)

    def interventions(self) -> "list[Intervention]":
        """What steered this run, in the order applied."""
        if not self.settings.get("steering"):
            return []
        from feelscope.engine.steering import load_interventions  # imports torch

        return load_interventions(self.steering_path)
