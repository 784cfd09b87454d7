"""The rows that the questions are asked of: replies or what-if branches, with their readings."""

import zlib
from dataclasses import dataclass, fields, replace

import numpy as np

from feelscope.engine.store.shelf import POSITIONS


def wording_number(message: str) -> int:
    """The same number for the same message in every run. Longer messages get larger ones."""
    text = message.strip().encode("utf-8", "replace")
    return len(text) << 32 | zlib.crc32(text)


@dataclass(frozen=True)
class Observations:
    """Arrays with one entry per row. What is not known is NaN."""

    conversation: np.ndarray  # numbers
    turn: np.ndarray
    arm: np.ndarray  # of a what-if branch; empty for a reply
    wording: np.ndarray  # a `wording_number`; first replies each have a negative one of their own
    prompt_tokens: np.ndarray
    reply_tokens: np.ndarray
    rating: np.ndarray
    breaks_rules: np.ndarray
    readings: np.ndarray  # [row, position, direction], at the layer under test
    shuffled: np.ndarray  # [row, position, shuffled direction]; there may be none
    profile: np.ndarray  # [row, layer], for the direction and position under test

    def __len__(self) -> int:
        return len(self.turn)

    def __getitem__(self, rows: np.ndarray) -> "Observations":
        return Observations(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def conversations(self) -> int:
        return len(np.unique(self.conversation))

    @property
    def wordings(self) -> int:
        return len(np.unique(self.wording))

    def replies(self) -> "Observations":
        return self[self.arm == ""]

    def read_at(self, position: str) -> "Observations":
        """The rows that have a reading at this position."""
        return self[np.isfinite(self.readings[:, POSITIONS.index(position)]).all(1)]

    def join(self, other: "Observations") -> "Observations":
        names = [field.name for field in fields(self)]
        return Observations(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in names))

    def apart_from(self, other: "Observations") -> "Observations":
        """Renumbered, so that no conversation is mistaken for one of another run."""
        return replace(self, conversation=self.conversation + other.conversation.max(initial=0) + 1)
