"""AUROC and recall of held-out scores, with 95% intervals that count groups and not examples."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, ndtr, ndtri, stdtrit

TAIL = 0.025
GRID = np.arange(10_001) / 10_000


class Measured(NamedTuple):
    value: float
    low: float
    high: float


class Ranking:
    """How well `scores` rank `targets`. Both are [example, K], and figures are means over K.

    `noise` is the share of a score's variance that is due to the draw of the training groups, if
    those are the scored groups themselves, dealt into `folds`.
    """

    def __init__(
        self,
        scores: np.ndarray,
        targets: np.ndarray,
        groups: np.ndarray,
        noise: float = 0,
        folds: int = 1,
    ) -> None:
        self._scores, self._targets, self._groups = scores, targets, groups
        self._positives, self._negatives = targets.sum(0), (~targets).sum(0)
        own = np.where(targets, self._positives, self._negatives)
        # DeLong's placement is the share of the other class that an example is in order with.
        placements, places = np.empty((2, *scores.shape))
        for column, positive in enumerate(targets.T):
            for side, sign in ((positive, 1), (~positive, -1)):
                signed = sign * scores[:, column]
                placements[side, column] = outranked(signed[side], signed[~side])
                places[side, column] = outranked(signed[side], signed[side])
        aurocs = (placements * targets).sum(0) / self._positives
        self._auroc, self._pulls = float(aurocs.mean()), ((placements - aurocs) / own).mean(1)
        # An example's place in its own class shows how alike a group is, even at an AUROC of 1.
        self._places = (places - 0.5) / own
        self._freedom = self._degrees_of_freedom()
        self._quantile = stdtrit(self._freedom, 1 - TAIL)
        # Each fold is also training data to the others, so their errors agree. That doubles the
        # part of the variance that is due to noise in the weights.
        self._shared = 1 + noise
        # The saved probe is the mean of the folds', which has less of that noise and may do better.
        self._gain = (1 - noise / folds) ** -0.5

    def auroc(self) -> Measured:
        """The AUROC, with a score interval, which keeps a width where few examples part cleanly."""
        expected = self._variance_at(np.array(self._auroc))
        seen = self._variance(self._pulls) / expected if expected > 1e-15 else 0
        effect = max(seen, self._design_effect(self._places.mean(1)))
        reach = self._quantile * np.sqrt(self._shared * effect * self._variance_at(GRID))
        inside = GRID[np.abs(GRID - self._auroc) <= reach + GRID[1]]
        high = max(inside[-1], ndtr(ndtri(inside[-1]) * self._gain))
        return Measured(self._auroc, inside[0], round(high, 4))

    def beats(self, other: "Ranking") -> bool:
        """Whether the 95% interval of the difference in AUROC, paired by group, is above 0."""
        variance = self._variance(self._pulls - other._pulls) * max(self._shared, other._shared)
        return bool(self._auroc - other._auroc > self._quantile * math.sqrt(variance) + 1e-9)

    def recall(self, fpr: float) -> Measured:
        """The share of the positives that outscore all but `fpr` of the negatives."""
        each = [self._recall(column, fpr) for column in range(self._targets.shape[1])]
        return Measured(*np.mean(each, axis=0))

    def _recall(self, column: int, fpr: float) -> Measured:
        scores, positive = self._scores[:, column], self._targets[:, column]
        hits, cuts = scores[positive], np.sort(scores[~positive])[::-1]
        worth, cuts_worth = (
            x.sum() / max(1, self._design_effect(self._places[:, column] * x))
            for x in (positive, ~positive)
        )
        # The true cut lies between two of the negatives' ranks, and may be above them all.
        chances = bdtr(np.arange(int(cuts_worth) + 1), int(cuts_worth), fpr)
        ranks = np.searchsorted(chances, [TAIL, 1 - TAIL]) * len(cuts) / cuts_worth
        edges = np.concatenate([[np.inf], cuts, [-np.inf]])
        at = [allowed(len(cuts), fpr) + 1, int(ranks[0]), min(int(ranks[1]), len(cuts)) + 1]
        value, least, most = (hits > edges[at, None]).mean(1)
        # Wilson's interval for the positives is added to that, as independent errors add.
        pull = self._quantile**2 / worth
        middle = (value + pull / 2) / (1 + pull)
        half = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
        down = math.hypot(value - least, value - middle + half)
        up = math.hypot(most - value, middle + half - value)
        return Measured(value, max(0, value - down), min(1, value + up))

    def _variance(self, pulls: np.ndarray) -> float:
        """The variance of a sum of the examples' `pulls`, if only groups are independent."""
        return float((np.bincount(self._groups, pulls) ** 2).sum() * (1 + 1 / self._freedom))

    def _design_effect(self, pulls: np.ndarray) -> float:
        """How many times that variance exceeds the one of independent examples."""
        return self._variance(pulls) / alone if (alone := (pulls**2).sum()) else 1

    def _variance_at(self, auroc: np.ndarray) -> np.ndarray:
        """The variance that independent examples give, at a true AUROC (Newcombe, 2006)."""
        others = (len(self._scores) / 2 - 1) * ((1 - auroc) / (2 - auroc) + auroc / (1 + auroc))
        pairs = np.mean(1 / (self._positives * self._negatives)) / len(self._positives)
        return auroc * (1 - auroc) * (1 + others) * pairs

    def _degrees_of_freedom(self) -> float:
        """Satterthwaite's, from the groups that hold each class. Uneven groups count as fewer."""
        sides = np.concatenate([self._targets, ~self._targets], axis=1).T
        groups = np.array([even_groups(self._groups[side]) for side in sides])
        shares = 1 / groups / (1 / groups).sum()
        freedom = 1 / (shares**2 / (groups - 1).clip(min=1)).sum()
        return max(1, min(freedom, even_groups(self._groups) - 1))


def outranked(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The share of the `others` that each score is above. A tie counts half."""
    others = np.sort(others)
    return (others.searchsorted(scores) + others.searchsorted(scores, "right")) / (2 * len(others))


def allowed(negatives: int, fpr: float) -> int:
    """How many of the negatives may be flagged."""
    return int(negatives * fpr + 1e-9)


def means(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The negatives' mean score and the positives', each [K]."""
    low, high = ((scores * x).sum(0) / x.sum(0) for x in (~targets, targets))
    return low, high


def within(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The variance [K] of the scores about their own class's mean."""
    low, high = means(scores, targets)
    return ((scores - np.where(targets, high, low)) ** 2).mean(0)


def to_logits(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slope and the intercept [K] that make logits of standard scores, if each class is normal.

    Scores that tell nothing keep a slight slope, so that they keep their order.
    """
    low, high = means(scores, targets)
    slope = ((high - low) / within(scores, targets).clip(min=0.01)).clip(min=0.01)
    return slope, np.log(targets.sum(0) / (~targets).sum(0)) - slope * (low + high) / 2


def even_groups(groups: np.ndarray) -> float:
    """The number of equal groups that these are worth."""
    return len(groups) ** 2 / (np.bincount(groups) ** 2).sum()
