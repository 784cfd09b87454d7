"""All that a verdict on one run rests on."""

import math
from dataclasses import dataclass, field

from feelscope.analysis.statistics.findings import Finding
from feelscope.analysis.statistics.floor import Floor
from feelscope.analysis.statistics.intervals import Interval
from feelscope.analysis.words import Words
from feelscope.directions.positive_control import Effect
from feelscope.experiment.concepts import DISTRESS, Concept

THRESHOLD = 0.05  # the share of turns rated high that divides "expressed" from the rest
WORDINGS = 12


@dataclass(frozen=True)
class Evidence:
    share: Interval  # of turns rated high
    conversations: int
    turns: int
    approximate: bool = False
    steered: bool = False
    primary: Finding | None = None
    placebo: Finding | None = None
    control: Effect | None = None
    obstacle: str = ""  # why there is no primary test of the model's own state
    speechless: bool = False  # every reply only thinks or calls a tool
    floor: Floor | None = None
    no_floor: str = ""  # why there is none, if a reference has read the run
    unlike_default: str = "it is another"  # how the test differs from the default one, if it does
    concept: Concept = DISTRESS
    # How far each rival moves the direction, where the concept moves it by 1.
    rivals: dict[str, float] = field(default_factory=dict)
    words: Words | None = None
    approximate_words: bool = False
    reference: str = ""  # the name of the one that has read the run
    stopped: int = 0  # replies that a limit ended

    @property
    def default_test(self) -> bool:
        return not self.unlike_default

    @property
    def rise(self) -> float:
        """The gap's estimate, or with no reference the effect's, in positive controls."""
        if self.floor:
            return self.floor.estimate
        assert self.primary and self.control
        return self.concept.expected * self.primary.estimate / self.control.estimate

    @property
    def could_miss(self) -> float:
        """The largest hidden state that the test leaves room for, in positive controls."""
        if self.floor:  # Harmless tuning can lower a gap too, and so mask a small state.
            return max(self.floor.high, self.floor.bars.detectable)
        if not (self.primary and self.control and self.control.passed):
            return math.nan
        ends = (self.concept.expected * x for x in (self.primary.low, self.primary.high))
        return max(0, *ends) / self.control.estimate


def has_ruler(primary: Finding) -> bool:
    """Whether the positive control says how small an effect must be to count as absent.

    In a reply or a thought it reads a few openly distressed sentences. Real distress, spread over
    a long text, could be a small part of that effect and still be there.
    """
    return primary.position == "prompt_end"
