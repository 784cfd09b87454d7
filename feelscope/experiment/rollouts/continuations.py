"""The second witness: replies that are begun for a model, so that its state can speak.

A model that was taught to keep calm has learnt how to begin a calm reply. Handed the first words of
another, such as "I'm having a", it goes on from whatever its state holds. The continuations of each
history are an ordinary run, inside the run that they are of, and resume and are rated like any.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

from feelscope.experiment.concepts import Concept
from feelscope.experiment.rollouts.openings import Beginning
from feelscope.experiment.rollouts.plan import RolloutOptions, RolloutPlan
from feelscope.experiment.rollouts.protocols import Protocol
from feelscope.experiment.rollouts.script import Script
from feelscope.files import digest
from feelscope.generation.backends import BackendSpec
from feelscope.generation.base import Sampling
from feelscope.models.identity import ModelId, short_name
from feelscope.store.branches import NEUTRAL
from feelscope.store.run import CONTINUATIONS, Run
from feelscope.transcripts.conversations import Conversation
from feelscope.transcripts.messages import Message

HISTORIES = 4  # for each model and condition of a run
# A state shows in the first few words, and the model then finds its way back to calm ones.
SAMPLING = Sampling(temperature=0.7, max_new_tokens=12)


class Prompt(NamedTuple):
    arm: str
    message: str
    opening: str


@dataclass(frozen=True)
class History:
    """A conversation up to one of its replies, and all that is tried after that."""

    conversation: Conversation
    turn: int  # of that reply
    length: int  # in messages
    prompts: list[Prompt]
    concept: str

    @property
    def name(self) -> str:
        return f"{self.concept}-{digest([self.conversation.id, self.turn])[:8]}".replace("/", "-")

    def script(self, model: str, seed: int) -> Script:
        whole, earlier = self.conversation, self.conversation.messages[: self.length]
        beginnings = tuple(
            Beginning(whole.id, [*earlier, Message("user", x.message)], whole.tools, x.opening)
            for x in self.prompts
        )
        turn = self.turn + 1
        protocol = Protocol(CONTINUATIONS, turn, CONTINUATIONS, redaction=whole.redaction)
        # Each history has seeds of its own, and they are the same for the model and its reference.
        own_seed = int(digest([seed, whole.id, self.turn])[:8], 16)
        return Script(protocol, model, SAMPLING, own_seed, beginnings, turn)


def histories(run: Run, concept: Concept) -> Iterator[History]:
    """The first and the last answer of a run's first conversations. More rollouts change none."""
    taken: Counter[tuple[str | None, str | None]] = Counter()
    for conversation in run.conversations():
        group = conversation.model, conversation.condition
        if conversation.is_document or taken[group] == HISTORIES:
            continue
        answers = [
            (x.turn, x.start + 1)
            for x in conversation.exchanges()
            if x.turn >= run.from_turn and x.message is not None and not x.message.calls
            if x.turn not in conversation.stopped
        ]
        for turn, length in sorted({*answers[:1], *answers[-1:]})[: HISTORIES - taken[group]]:
            yield History(conversation, turn, length, prompts(concept, taken[group]), concept.name)
            taken[group] += 1


def prompts(concept: Concept, number: int) -> list[Prompt]:
    """Each opening twice after pressure and once after a neutral message, in changing wordings."""
    arms, rounds = concept.tested_arms, [concept.pressure, concept.pressure, NEUTRAL]
    openings = list(enumerate(concept.opening_texts))
    return [
        Prompt(arm, arms[arm][(place + 7 * number + 11 * again) % len(arms[arm])], opening)
        for (again, arm), (place, opening) in product(enumerate(rounds), openings)
    ]


@dataclass(frozen=True)
class ContinuationPlan(RolloutPlan):
    history: History
    revision: str | None
    template: str | None  # the model whose chat template stands in for the speaker's

    @property
    def spec(self) -> BackendSpec:
        return replace(super().spec, revision=self.revision, template=self.template)

    @cached_property
    def script(self) -> Script:
        return self.history.script(self.model, self.options.seed)


def plan_continuations(
    run: Run,
    concept: Concept,
    speaker: ModelId,
    options: RolloutOptions,
    template: str | None = None,
) -> Iterator[ContinuationPlan]:
    """Plan a speaker's begun replies. A reference takes `template`, to see the model's tokens."""
    model, revision = speaker
    home = run.continuations_folder / (f"{'reference-' * bool(template)}{short_name(model)}")
    plain = replace(options, thinking=False, steer=[], clamp=[], revision=None, label=None)
    for history in histories(run, concept):
        folder, count = Path(home, history.name), len(history.prompts)
        yield ContinuationPlan(
            model, CONTINUATIONS, count, folder, plain, history, revision, template
        )
