"""The labelled examples that a probe is fitted to, and the ways in which they are held out."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold

from feelscope.errors import UserError

FOLDS = 5
FEWEST_GROUPS = 3  # one to fit on, one to choose on, and one to test on

Values: TypeAlias = Sequence[Any] | np.ndarray | pd.Series


class Context(NamedTuple):
    """What came before a reply. Its state has seen all of that, so the baselines may too."""

    prompt: str  # the system prompt, and the user's latest message
    earlier: str = ""  # each word of all the messages once, if there are more than those
    length: int = 0  # in characters


class Examples:
    """Each example's label, group, text, length in tokens and source. Making them checks them.

    Two classes give one direction, which is called `name` if the labels are true and false, and
    otherwise after the later class. More classes give one direction each.
    """

    def __init__(
        self,
        labels: Values,
        groups: Values | None,
        texts: Values,
        lengths: Values,
        sources: Values | None = None,
        name: str = "label",
        contexts: Values | None = None,
    ) -> None:
        given = {"groups": groups, "texts": texts, "lengths": lengths, "sources": sources}
        for what, values in (given | {"contexts": contexts}).items():
            if values is not None and len(values) != len(labels):
                raise UserError(f"There are {len(labels):,} labels, but {len(values):,} {what}.")
        if not len(labels):
            raise UserError(f"No example has a value of {name!r}, so there is nothing to fit.")
        self.classes, values = numbered(labels, "label")
        self.groups = numbered(range(len(labels)) if groups is None else groups, "group")[0]
        self.sources, sources = numbered(
            [""] * len(labels) if sources is None else sources, "source"
        )
        self.source_names = [str(x) for x in sources]
        self.texts, self.lengths = list(texts), np.asarray(lengths)
        self.contexts: list[Context] = [] if contexts is None else list(contexts)
        self.targets = self.classes[:, None] == np.arange(len(values))  # [example, K]
        self.fewest_groups = self._count_groups(values, name)
        self.names = [str(x) for x in values]
        if len(values) == 2:
            self.targets = self.targets[:, 1:]
            self.names = [name] if values == [0, 1] else self.names[1:]

    def __len__(self) -> int:
        return len(self.classes)

    def _count_groups(self, values: list[Any], name: str) -> int:
        """The number of groups that hold the rarest class, which must be enough to fold."""
        if len(values) == 1:
            raise UserError(
                f"{name!r} is {values[0]!r} in all {len(self):,} examples. A probe needs two "
                "classes: choose another label, or another cut."
            )
        why = "one to fit on, one to choose the layer on and one to test on"
        if (groups := int(self.groups.max()) + 1) < FEWEST_GROUPS:
            raise UserError(
                f"The examples are in only {groups} group{'s' * (groups > 1)}. A probe needs "
                f"{FEWEST_GROUPS} or more: {why}. Add examples, or group them by something finer."
            )
        counts = np.bincount(np.unique([self.classes, self.groups], axis=1)[0])
        if (fewest := int(counts.min())) < FEWEST_GROUPS:
            merge = (
                "merge the classes, as with a cut" if len(values) > 2 else "group them otherwise"
            )
            raise UserError(
                f"{name!r} is {values[counts.argmin()]!r} in only {fewest} of the {groups:,} "
                f"groups. Each class must be in {FEWEST_GROUPS} or more: {why}. Add examples, or "
                f"{merge}."
            )
        return fewest


class Splits:
    """The parts that are held out in turn: each fold, and then each source if there are several.

    While a part is held out, each example is scored by the fit that saw neither that part nor the
    example's own fold. Scores outside the part choose, and those inside it judge the choice. Two
    folds share the fit that saw neither, so 5 folds need 15 fits.
    """

    def __init__(self, examples: Examples, seed: int) -> None:
        dealer = StratifiedGroupKFold(
            min(FOLDS, examples.fewest_groups), shuffle=True, random_state=seed % 2**32
        )
        dealt = dealer.split(examples.classes, examples.classes, examples.groups)
        folds = np.array([np.isin(np.arange(len(examples)), x) for _, x in dealt if len(x)])
        self.folds, self.fold = len(folds), folds.argmax(0)
        # A source can be left out if both it and the rest hold every class.
        sources = examples.sources == np.arange(len(examples.source_names))[:, None]
        counts = sources.astype(int) @ np.eye(examples.classes.max() + 1)[examples.classes]
        whole = ((counts > 0) & (counts < counts.sum(0))).all(1)
        self.sources = [x for x, kept in zip(examples.source_names, whole, strict=True) if kept]
        self.parts = np.concatenate([folds, sources[whole]])  # [part, example]
        unseen = (self.parts[:, None] | folds).reshape(-1, len(examples))
        distinct: dict[bytes, int] = {}
        fit = [distinct.setdefault(row.tobytes(), len(distinct)) for row in unseen]
        self.seen = ~unseen[np.unique(fit, return_index=True)[1]]  # [fit, example]
        self.fit = np.reshape(fit, (len(self.parts), self.folds))  # [part, fold]


def numbered(values: Values, what: str) -> tuple[np.ndarray, list[Any]]:
    """Each value's number, and the distinct values in order."""
    numbers, distinct = pd.factorize(pd.Series(list(values)), sort=True)
    if missing := int((numbers < 0).sum()):
        raise UserError(f"{missing:,} of the {len(numbers):,} examples have no {what}.")
    return numbers, distinct.tolist()
