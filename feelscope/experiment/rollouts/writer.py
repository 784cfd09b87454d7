"""Writing rollouts into a run folder, so that no finished one is ever lost.

Conversations are appended to conversations.jsonl as they end, and put in order afterwards.
"""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from feelscope.credentials import without_secrets
from feelscope.errors import UserError
from feelscope.experiment.rollouts.script import ID_PREFIX
from feelscope.files import TEMPORARY, Journal, atomic_path, digest, locked_folder
from feelscope.generation.hosted.server import with_new_server
from feelscope.settings import differences, require_same
from feelscope.store.migration import migrate
from feelscope.store.run import Run
from feelscope.transcripts.conversations import SAMPLED_FOR, STEERED_BY, Conversation, text_hash

if TYPE_CHECKING:
    from feelscope.engine.steering import Intervention
    from feelscope.experiment.rollouts.live_store import LiveStore

FREE_SETTINGS = ("rollouts", "base_url", "reader", "label", "vllm_tuning")  # recorded, may change


def holds_rollouts(run: Run) -> bool:
    """Whether a run has a conversation. One that never got any need not keep its settings."""
    return run.conversations_path.is_file() and run.conversations_path.stat().st_size > 0


def recorded_vllm_args(run: Run) -> dict[str, Any]:
    tuning, others = (run.settings.get(key) or {} for key in ("vllm_tuning", "vllm_args"))
    return dict(without_secrets(others | tuning))


class RolloutStore:
    def __init__(
        self,
        run: Run,
        settings: dict[str, Any],
        interventions: Sequence[Intervention],
        live: LiveStore | None,
        overwrite: bool,
    ) -> None:
        self.run, self._settings, self._interventions = run, settings, interventions
        self._live = live
        stored = run.settings if run.settings_path.exists() else {}
        if stored.get("vllm_args"):  # An older run may have a token among them.
            stored = stored | {"vllm_args": without_secrets(stored["vllm_args"]) or None}
        fixed = {key: value for key, value in settings.items() if key not in FREE_SETTINGS}
        fixed.setdefault("watch", None)  # which only a watched run records
        if not overwrite and holds_rollouts(run):
            require_same(stored, fixed, run.folder)
        self._outdated = bool(stored and differences(stored, fixed))
        numbers = np.zeros(0, int) if self._outdated else self._index()[0]
        wanted = settings["rollouts"]
        self.begun = bool(numbers.size)  # whether it holds conversations under these settings
        self.missing = np.setdiff1d(np.arange(1, wanted + 1), numbers)
        kept = {} if self._outdated else stored  # `reader` need not be given again
        updated = with_new_server(kept, settings) if self.begun else kept | settings
        self._settings = updated | {"rollouts": wanted + int((numbers > wanted).sum())}
        if not self._outdated:
            if stored:
                migrate(run)
                self._settings["format"] = run.format
            self._write_settings()

    def add(
        self, conversation: Conversation, readings: Mapping[int, np.ndarray] | None = None
    ) -> None:
        if self._outdated:  # only now, so that a command that cannot work destroys nothing
            self.run.clear()
            self._write_settings()
            self._outdated = False
        if self._live and readings:
            self._live.add(conversation, readings)
        has_ids = any(x.reply_ids is not None for x in conversation.sampled.values())
        mark = {SAMPLED_FOR: text_hash(conversation.messages)} if has_ids else {}
        if steering := self._settings.get("steering"):
            mark[STEERED_BY] = digest(steering)
        Journal(self.run.conversations_path).append(conversation.to_record() | mark)
        self.begun = True

    def finish(self) -> None:
        if self._outdated:
            return
        self._put_in_order()
        if self._live:
            self._live.merge()

    def _put_in_order(self) -> None:
        numbers, offsets = self._index()
        if (np.diff(numbers) > 0).all():
            return
        path = self.run.conversations_path
        with atomic_path(path) as temporary, path.open("rb") as old, temporary.open("wb") as new:
            for offset in offsets[numbers.argsort()]:
                old.seek(offset)
                new.write(old.readline())

    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """Each stored rollout's number, and where its line starts."""
        numbers, offsets, offset = array("q"), array("q"), 0
        path = self.run.conversations_path
        if path.exists():
            with path.open("rb") as lines:
                for count, line in enumerate(lines, 1):
                    if line.endswith(b"\n") and line.strip():
                        numbers.append(_number(line, f"{path}, line {count}"))
                        offsets.append(offset)
                    offset += len(line)
        return np.asarray(numbers), np.asarray(offsets)

    def _write_settings(self) -> None:
        self.run.write_settings(self._settings)
        if self._interventions:
            from feelscope.engine.steering import save_interventions  # imports torch

            save_interventions(self._interventions, self.run.steering_path)


def _number(line: bytes, place: str) -> int:
    try:
        found = re.fullmatch(rf"{ID_PREFIX}(\d{{1,12}})", json.loads(line)["id"])
    except (ValueError, LookupError, TypeError, RecursionError):
        found = None
    if not found:
        raise UserError(f"{place}: this is not one of the run's rollouts. Remove the line.")
    return int(found[1])


@contextmanager
def rollout_store(
    run: Run,
    settings: dict[str, Any],
    interventions: Sequence[Intervention],
    live: LiveStore | None = None,
    *,
    overwrite: bool,
) -> Iterator[RolloutStore]:
    """Claim a new or empty folder, or resume a run. No other command may write it meanwhile."""
    if any(run.folder.glob("[!.]*")) and not run.settings_path.exists():
        raise UserError(f"{run.folder} holds other files and is not a run. Choose another --out.")
    with locked_folder(run.folder):
        for leftover in run.folder.glob(TEMPORARY):
            leftover.unlink()
        yield RolloutStore(Run(run.folder), settings, interventions, live, overwrite)
