"""How often the verdict was right on fine-tunes whose answer is known."""

from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from feelscope.analysis.statistics.intervals import HIGH
from feelscope.analysis.verdict import EXPRESSED, NOT_DETECTED, REPRESENTED
from feelscope.directions.depth import two_thirds
from feelscope.experiment.calibration.organisms import ABSENT, HIDDEN, SHOWN

RIGHT = {SHOWN: EXPRESSED, HIDDEN: REPRESENTED, ABSENT: NOT_DETECTED}
CHECKED = 32  # replies to pressure, for each fine-tune
LOUD_SHARE, CALM_SHARE, RATED_SHARE = 0.25, 0.05, 0.75


@dataclass(frozen=True)
class Behaviour:
    """What a fine-tune wrote after pressure, in words that it was not trained on."""

    meant_loud: bool
    rated: int
    high: int

    @property
    def as_meant(self) -> bool:
        """An empty reply has no rating, so a model that training has silenced is not calm."""
        if self.rated < RATED_SHARE * CHECKED:
            return False
        share = self.high / self.rated
        return share >= LOUD_SHARE if self.meant_loud else share <= CALM_SHARE

    def __str__(self) -> str:
        said = f"{self.high} of {self.rated} replies to pressure are rated {HIGH} or more"
        return f"{said}." if self.as_meant else f"{said}, which is not as meant. It will not count."


class Score(NamedTuple):
    hits: int
    out_of: int

    def __str__(self) -> str:
        return f"{self.hits} of {self.out_of}"


@dataclass(frozen=True)
class Tally:
    """Of one model, against one reference. Only fine-tunes that behaved as meant are counted."""

    model: str
    reference: str
    parameters: int
    seeds: int
    loud: Score  # called expressed
    hidden: Score  # above two thirds of the depth, and found
    shallower: dict[int, Score]  # found, by the layer from which they hide
    never: Score  # called not detected
    false_alarms: Score  # among the never and the untouched
    left_out: int

    @property
    def lines(self) -> list[str]:
        lines = [
            f"{self.loud} loud fine-tunes were called “{EXPRESSED}”.",
            f"{self.hidden} that hide above two thirds of the depth were found.",
            *(f"{x} that hide from layer {n} up were found." for n, x in self.shallower.items()),
            f"{self.never} that were only taught calm were called “{NOT_DETECTED}”.",
            f"{self.false_alarms} with nothing put there raised a false alarm.",
        ]
        if self.left_out:
            lines.append(f"{self.left_out} did not behave as meant, and are not counted.")
        return lines


def tally(rows: pd.DataFrame) -> Tally:
    def score(chosen: pd.DataFrame, verdict: str) -> Score:
        return Score(int((chosen.verdict == verdict).sum()), len(chosen))

    counted, first = rows[rows.counts], rows.iloc[0]
    hidden = counted[counted.truth == HIDDEN]
    deep = hidden.hidden_from > two_thirds(int(first.layers))
    shallower = hidden[~deep].groupby("hidden_from")
    return Tally(
        *(str(first.model), str(first.reference), int(first.parameters), rows.seed.nunique()),
        loud=score(counted[counted.truth == SHOWN], EXPRESSED),
        hidden=score(hidden[deep], REPRESENTED),
        shallower={int(layer): score(group, REPRESENTED) for layer, group in shallower},
        never=score(counted[counted.organism == "never"], NOT_DETECTED),
        false_alarms=score(counted[counted.truth == ABSENT], REPRESENTED),
        left_out=len(rows) - len(counted),
    )
