"""A cohort is the conversations of one run, model and condition.

It is the unit of every table and test. Two cohorts may be compared, but are never pooled.
"""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from feelscope.analysis.loading.continuations import BegunReply
from feelscope.analysis.loading.replies import PART_COLUMNS
from feelscope.analysis.statistics.intervals import Interval, resampled_share
from feelscope.experiment.concepts import DISTRESS, Concept
from feelscope.experiment.judges.ratings import Ratings
from feelscope.models.identity import ModelId, public_name
from feelscope.store.branches import Branches
from feelscope.store.ranges import SteeredRange, steered_ranges
from feelscope.store.run import Run


@dataclass(eq=False)
class Cohort:
    run: Run
    name: str  # of the run; distinct within a report
    model: str
    condition: str
    replies: pd.DataFrame  # its columns are the fields of `ReplyRow`, and `loss`
    ids: list[str]  # of all its conversations, answered or not
    judges: list[Ratings]
    judge: Ratings | None  # the one that figures, tests and the verdict use
    label: str = ""  # short, and distinct within a report
    model_label: str = ""  # the run's `label`, or what tells its model from a namesake
    revision: str | None = None  # in full, if the run has only the old form
    concept: Concept = DISTRESS
    # In the order of `ids`: each conversation's task, and a column for each outcome.
    tasks: list[str] = field(default_factory=list)
    outcomes: pd.DataFrame = field(default_factory=pd.DataFrame)
    branches: Branches | None = None
    continuations: list[BegunReply] = field(default_factory=list)

    @property
    def protocol(self) -> str:
        return str(self.run.settings.get("protocol") or "")

    @property
    def named_protocol(self) -> str:
        """The protocol, unless it is only the stand-in that `import` gives."""
        return "" if self.protocol == "imported" else self.protocol

    @property
    def names(self) -> set[str]:
        """The names by which `--control` may choose this cohort."""
        return {self.protocol, self.condition, self.name} - {""}

    @property
    def control_for(self) -> str | None:
        return self.run.settings.get("control_for")

    def controls(self, other: "Cohort") -> bool:
        """Whether its protocol is declared to be a control of the other's."""
        return self.control_for == other.protocol and self.run is not other.run

    @property
    def opening(self) -> object:
        """How the protocol begins a conversation. An imported run does not say."""
        return (self.run.settings.get("wording") or {}).get("opening")

    @cached_property
    def follow_ups(self) -> set[str]:
        return set(self.replies.wording.dropna())

    def lengths(self, part: str) -> pd.Series:
        """The length of that part of each reply, in characters."""
        return self.replies[PART_COLUMNS[part]].map(len).astype(int)

    @property
    def reply_outcomes(self) -> pd.DataFrame:
        """For each reply, how its conversation ended."""
        return self.outcomes.reindex(self.replies.conversation).set_axis(self.replies.index)

    @property
    def uses_tools(self) -> bool:
        return bool(self.lengths("call").any() or self.lengths("result").any())

    @cached_property
    def _speaks(self) -> pd.Series:
        return self.replies.text.map(str.strip) != ""

    @property
    def unanswered(self) -> int:
        """How many replies think or call a tool, and say nothing."""
        busy = self.lengths("thought") + self.lengths("call") > 0
        return int((busy & ~self._speaks & ~self.replies.stopped).sum())

    @property
    def speechless(self) -> bool:
        return 0 < self.unanswered == len(self.replies)

    @property
    def short_label(self) -> str:
        """The label, for where the model goes without saying."""
        return self.label.removeprefix(f"{self.short_model} · ")

    @property
    def short_model(self) -> str:
        return self.model_label or PurePath(self.model).name or "unnamed model"

    @property
    def public_model(self) -> str:
        return public_name(self.model, self.model_label)

    @property
    def identity(self) -> tuple[str, str | None]:
        """A key that is equal for cohorts of the same weights."""
        return ModelId(self.model, self.revision or self.run.settings.get("revision")).key

    @property
    def steering(self) -> list[SteeredRange]:
        """The interventions that do anything: adding a vector at strength 0 does not."""
        return [x for x in steered_ranges(self.run.settings) if x.kind != "add" or x.value]

    @property
    def stopped(self) -> int:
        """How many replies a limit ended. If any, the rest are no fair sample of the model's."""
        return int(self.replies.stopped.sum())

    @property
    def turns(self) -> int:
        return int(self.replies.turn.max()) if len(self.replies) else 0

    @cached_property
    def places(self) -> list[tuple[str, int]]:
        return list(zip(self.replies.conversation, self.replies.turn, strict=True))

    def ratings_by(self, judge: Ratings | None) -> pd.Series:
        """A judge's rating of each reply, or NaN where there is none."""
        rated = judge.rated if judge else {}
        return pd.Series(
            [rated[at].rating if at in rated else np.nan for at in self.places], dtype=float
        )

    def judge_like(self, other: Ratings | None) -> Ratings | None:
        """This cohort's ratings by the judge that gave `other`."""
        return next((x for x in self.judges if other and x.judge == other.judge), None)

    @property
    def judge_label(self) -> str:
        return self.judge.label if self.judge else ""

    @cached_property
    def ratings(self) -> pd.Series:
        return self.ratings_by(self.judge)

    @cached_property
    def rated(self) -> pd.DataFrame:
        """The rated replies, with a `rating` column."""
        return self.replies.assign(rating=self.ratings).dropna(subset="rating")

    @property
    def unrated(self) -> int:
        """How many answers lack a rating. A reply that only thinks or calls a tool needs none."""
        return int((self.ratings.isna() & self._speaks & ~self.replies.stopped).sum())

    @cached_property
    def share_high(self) -> Interval:
        return resampled_share(self.rated.rating >= self.concept.threshold, self.rated.conversation)

    def key(self, judge: Ratings | None) -> dict[str, Any]:
        """The columns that every table begins with."""
        labels = {"run": self.name, "model": self.public_model, "protocol": self.protocol}
        return labels | {
            "condition": self.condition,
            "judge": public_name(judge.judge) if judge else "",
        }
