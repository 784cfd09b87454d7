"""Playing a protocol against a model. Each rollout follows from the run's seed and its number."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np

from feelscope.errors import UserError
from feelscope.experiment.rollouts.openings import Beginning
from feelscope.experiment.rollouts.protocols import Protocol
from feelscope.files import digest
from feelscope.generation.base import Dialogue, Failure, Request, Sampling, T
from feelscope.generation.replies import add_reply, history_of
from feelscope.transcripts.conversations import Conversation
from feelscope.transcripts.sampled import Sampled

ID_PREFIX = "rollout-"

OnReply = Callable[[Sampled], None]


class Played(NamedTuple):
    """A conversation as far as it got, and what stopped it if it is short of its turns."""

    conversation: Conversation
    readings: dict[int, np.ndarray]  # by turn, if it was watched
    failure: Failure | None = None
    awaits_result: bool = False  # it called a tool, and a rollout runs none


@dataclass(frozen=True)
class Script:
    """All that decides a run's conversations, apart from the back end.

    With `beginnings`, each rollout takes one over, and the model writes from `from_turn` on.
    """

    protocol: Protocol
    model: str
    sampling: Sampling
    seed: int
    beginnings: tuple[Beginning, ...] = ()
    from_turn: int = 1

    def __post_init__(self) -> None:
        protocol = self.protocol
        if not (protocol.opening or protocol.puzzles or self.beginnings):
            raise UserError(
                f"{protocol.name} has no opening. Pass --prompts FILE, "
                "or give it an `opening`, `prompts` or `puzzles`."
            )
        if self.from_turn > protocol.turns:
            raise UserError(
                f"--from-turn {self.from_turn} is past the {protocol.turns} turns of "
                f"{protocol.name}. Choose a longer protocol."
            )

    def settings(self) -> dict[str, Any]:
        return {
            "protocol": self.protocol.name,
            "condition": self.protocol.condition,
            "control_for": self.protocol.control_for,
            "turns": self.protocol.turns,
            "seed": self.seed,
            "sampling": self.sampling.to_record(),
            "wording": self.protocol.wording(),
            "continues": digest([beginning.identity() for beginning in self.beginnings])
            if self.beginnings
            else None,
            "from_turn": self.from_turn,
        }

    def starter(
        self, number: int, on_reply: OnReply | None = None
    ) -> Callable[[], Dialogue[Played]]:
        """What starts rollout `number`, counted from 1. It is small enough to send to a worker."""
        protocol = replace(self.protocol, opening=_in_turn(self.protocol.opening, number))
        own = replace(self, protocol=protocol, beginnings=_in_turn(self.beginnings, number))
        return partial(own._dialogue, number, on_reply)

    def _dialogue(self, number: int, on_reply: OnReply | None) -> Dialogue[Played]:
        conversation = self._begin(number)
        messages, opening = conversation.messages, "".join(x.opening for x in self.beginnings)
        readings: dict[int, np.ndarray] = {}
        for turn in range(self.from_turn, self.protocol.turns + 1):
            said = []
            if messages[-1].role == "assistant":
                said = [self.protocol.follow_up(messages, self._random(number, turn, "words"))]
            outcome = yield Request(
                history_of(replace(conversation, messages=messages + said)),
                self.sampling,
                self._random(number, turn, "tokens").getrandbits(31),
                opening or self.protocol.prefill,
                conversation.tools,
            )
            if isinstance(outcome, Failure):
                failure = replace(outcome, reason=f"turn {turn}: {outcome.reason}")
                return Played(conversation, readings, failure)
            messages += said
            sampled = add_reply(conversation, outcome, self.model)
            if outcome.server:  # A run may be resumed on another.
                conversation.extra["server"] = outcome.server
            if outcome.readings is not None:
                readings[turn] = outcome.readings
            if on_reply:
                on_reply(sampled)
            if outcome.stopped:
                break
            if messages[-1].calls and turn < self.protocol.turns:
                return Played(conversation, readings, awaits_result=True)
        return Played(conversation, readings)

    def _begin(self, number: int) -> Conversation:
        if self.beginnings:
            [beginning] = self.beginnings
            messages, tools = list(beginning.messages), list(beginning.tools)
            extra = {"continues": beginning.id}
        else:
            messages, tools, extra = self.protocol.start(self._random(number, 1, "words")), [], {}
        return Conversation(
            f"{ID_PREFIX}{number}",
            messages,
            model=self.model,
            condition=self.protocol.condition,
            redaction=self.protocol.redaction,
            extra=extra,
            tools=tools,
        )

    def _random(self, number: int, turn: int, purpose: str) -> Random:
        return Random(f"{self.seed}/{number}/{turn}/{purpose}")


def _in_turn(pool: tuple[T, ...], number: int) -> tuple[T, ...]:
    """A pool's member for this rollout. They are taken in order, so that all are used evenly."""
    return (pool[(number - 1) % len(pool)],) if pool else ()
