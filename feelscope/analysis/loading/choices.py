"""The options of a report."""

from dataclasses import dataclass
from pathlib import Path

from feelscope.experiment.concepts import DISTRESS, Concept
from feelscope.experiment.studies.study import STORY_DIRECTION


@dataclass(frozen=True)
class Choices:
    """What the user chose. None leaves it to the report."""

    reader: str | None = None
    directions: str | None = None
    control: str | None = None
    direction: str | None = None
    position: str | None = None
    layer: int | None = None
    files: frozenset[Path] | None = None  # of projections, resolved
    concept: Concept = DISTRESS
    reference: str | None = None  # its reader's name
    from_cards: frozenset[str] = frozenset()  # the models whose reference is the one on their card
    calibrations: tuple[Path, ...] = ()
    accept_offline: bool = False
    pilot_of: int | None = None  # the conversations of the study that these runs are a pilot of

    @property
    def primary_names(self) -> list[str]:
        """The directions that the primary test may be of, the first choice first."""
        if self.direction:
            return [self.direction]
        return [self.concept.direction, *[STORY_DIRECTION] * (self.concept.name == DISTRESS.name)]
