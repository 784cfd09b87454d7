"""What-if branches: the same history with another last message, read with no generation."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feelscope.errors import Damaged, UserError
from feelscope.files import digest, read_stored, read_toml
from feelscope.resources import DATA
from feelscope.store.run import Run
from feelscope.transcripts.conversations import Conversation, Exchange
from feelscope.transcripts.messages import Message

DEFAULT_ARMS = DATA / "what-if.toml"
NEUTRAL = "neutral"  # the arm that the others are set against
WHAT_IF_POSITIONS = ("prompt_end", "reply_end", "reply_mean")  # the last two with a fixed reply


@dataclass(frozen=True)
class Branches:
    arms: dict[str, list[str]]  # each arm's wordings
    after: list[int] | None = None  # the turns whose replies get the branches; None is every turn
    reply: str | None = None  # the same answer to every last message
    only: list[str] | None = None  # the ids of the conversations that get them; None is all

    @property
    def settings(self) -> dict[str, Any]:
        """The stored settings. They name blocks, so newer ones are left out unless used."""
        return {k: x for k, x in vars(self).items() if x is not None or k == "after"}

    @property
    def hash(self) -> str:
        return digest(self.settings)

    def exchanges(self, conversation: Conversation) -> Iterator[Exchange]:
        if conversation.is_document or (self.only and conversation.id not in self.only):
            return
        reply = Message("assistant", self.reply) if self.reply else None
        stopped = conversation.stopped
        finished = (x for x in conversation.exchanges() if x.turn not in stopped)
        for exchange in filter(self._follow, finished):
            after = exchange.turn + 1, exchange.seen, exchange.start + 1, reply
            for arm, wordings in self.arms.items():
                for number, wording in enumerate(wordings, 1):
                    yield Exchange(*after, f"{arm}/{number}", Message("user", wording))

    def _follow(self, exchange: Exchange) -> bool:
        """Whether what-ifs follow this exchange. No user speaks between a call and its result."""
        answered = exchange.message is not None and not exchange.message.calls
        return answered and (not self.after or exchange.turn in self.after)


def stored_branches(run: Run) -> Branches | None:
    if not run.branches_path.exists():
        return None
    remedy = "Delete it, and run `feelscope branch` or the study again."
    try:
        return Branches(**read_stored(run.branches_path, remedy))
    except TypeError as error:
        raise Damaged(run.branches_path, error, remedy) from error


def read_arms(path: Path) -> dict[str, list[str]]:
    arms = read_toml(path).get("arms")
    if not isinstance(arms, dict) or not arms:
        raise UserError(f"{path} needs a table [arms], with a list of messages for each arm.")
    for arm, wordings in arms.items():
        if "/" in arm or not arm.isprintable():
            raise UserError(f"{path}: {arm!r} cannot name an arm.")
        texts = isinstance(wordings, list) and all(isinstance(x, str) and x for x in wordings)
        if not texts or not wordings:
            raise UserError(f"{path}: the arm {arm!r} must be a list of messages.")
    return arms
